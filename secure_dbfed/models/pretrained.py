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
        raise InputError(
            f"Cannot fetch {name!r} from huggingface.co ({type(error).__name__}). Check the name, "
            "or download its model.safetensors elsewhere and pass that file to --pretrained."
        ) from error
