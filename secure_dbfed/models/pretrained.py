"""Pretrained ResNet weights, from the model hub or a file. Only safetensors: no pickle."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from secure_dbfed.data.examples import digest
from secure_dbfed.errors import InputError

HUB_NAMES = {"resnet18": "timm/resnet18.a1_in1k", "resnet34": "timm/resnet34.a1_in1k"}


def is_hub_name(source: str) -> bool:
    path = Path(source)
    has_file_suffix = path.suffix in {".safetensors", ".pt", ".pth", ".bin", ".ckpt"}
    return not (has_file_suffix or path.is_absolute() or path.exists())


def load_backbone(backbone: nn.Module, network: str, source: str) -> str:
    """Fill `backbone`, and return a digest of its weights."""
    path = _download(source) if is_hub_name(source) else Path(source)
    try:
        stored = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read weights from {path}: {error}. They must be a .safetensors file; "
            "safetensors.torch.save_file writes one from a state dict."
        ) from error
    try:
        backbone.load_state_dict({n: t for n, t in stored.items() if not n.startswith("fc.")})
    except RuntimeError as error:
        raise InputError(
            f"The weights in {source} are not those of a {network} as torchvision or timm lay it "
            "out. Choose the matching --model."
        ) from error
    return digest(*(tensor.flatten() for tensor in backbone.state_dict().values()))


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, "model.safetensors")  # so a second run is offline
        return Path(
            cached if isinstance(cached, str) else hf_hub_download(name, "model.safetensors")
        )
    except Exception as error:  # the hub's client raises its own and its HTTP library's kinds
        cause, remedy = _diagnosis(name, error)
        raise InputError(
            f"Cannot fetch {name!r} from huggingface.co: {cause}. {remedy}, or download its "
            "model.safetensors elsewhere and pass that file to --pretrained."
        ) from error


def _diagnosis(name: str, error: Exception) -> tuple[str, str]:
    """Why a download failed, and what to do. Only a name that the user typed can be wrong."""
    from huggingface_hub import constants, errors

    if constants.HF_HUB_OFFLINE and isinstance(error, errors.LocalEntryNotFoundError):
        return "it is not in the cache, and HF_HUB_OFFLINE is set", "Unset that variable"
    if isinstance(error, errors.LocalEntryNotFoundError | ConnectionError | TimeoutError):
        return "the hub cannot be reached from this machine", "Check the connection and any proxy"
    if isinstance(error, errors.GatedRepoError):
        return "its owner restricts access", "Ask for access on the hub and set HF_TOKEN"
    if isinstance(error, OSError) and error.errno:
        return f"{error.strerror} in {constants.HF_HUB_CACHE}", "Set HF_HOME to another folder"
    unknown = errors.RepositoryNotFoundError | errors.EntryNotFoundError | errors.HFValidationError
    if isinstance(error, unknown) and name not in HUB_NAMES.values():
        return "it has no such model with a model.safetensors", "Check the name"
    return f"the download failed ({type(error).__name__})", "Try again later"
