"""Pretrained weights, from the model hub or a file. Only safetensors: no pickle, and no code."""

import sys
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from secure_dbfed.data.examples import digest
from secure_dbfed.errors import InputError
from secure_dbfed.models.spec import HUB_NAMES, is_hub_name

WEIGHTS = "model.safetensors"


class _AbsentError(InputError):
    """The hub has the model, but not that file."""


def load_backbone(
    body: nn.Module, network: str, source: str, classifier: str | tuple[str, ...] = "fc"
) -> str | None:
    """Fill a network of timm's, and return the weights' revision.

    timm's own loader lets a missing weight pass once the `classifier` is cut off.
    """
    stored = read_weights(path := file_of(source, WEIGHTS))
    convert = getattr(sys.modules[type(body).__module__], "checkpoint_filter_fn", None)
    try:
        found = body.load_state_dict(convert(stored, body) if convert else stored, strict=False)
    except (RuntimeError, KeyError, ValueError, AssertionError) as error:
        raise unfit(source, network) from error
    own = {name.partition(".")[0] for name in body.state_dict()}
    strays = [name for name in found.unexpected_keys if not name.startswith(classifier)]
    if found.missing_keys or any(name.partition(".")[0] in own for name in strays):
        raise unfit(source, network)
    return revision_of(path)


def weights_digest(backbone: nn.Module) -> str:
    return digest(tensor.flatten() for tensor in backbone.state_dict().values())


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read weights from {path}: {error}. They must be a .safetensors file; "
            "safetensors.torch.save_file writes one from a state dict."
        ) from error


def unfit(source: str, network: str) -> InputError:
    return InputError(
        f"The weights in {source} are not those of a {network} as its library lays it out. "
        "Choose the matching --model."
    )


def file_of(source: str, name: str) -> Path:
    """In a hub repository or a folder. A `source` that is a file is itself the weights."""
    if is_hub_name(source):
        return _download(source, name)
    path = Path(source)
    return path / name if path.is_dir() else path if name == WEIGHTS else path.with_name(name)


def file_if_any(source: str, name: str) -> Path | None:
    try:
        path = file_of(source, name)
    except _AbsentError:
        return None
    return path if path.is_file() else None


def revision_of(path: Path) -> str | None:
    """The hub's cache keeps the files of a commit in a folder of that name."""
    return path.parent.name if path.parent.parent.name == "snapshots" else None


def pinned(source: str, file: Path) -> str:
    """At the commit of one of its files, so that the others are not of a later one."""
    revision = is_hub_name(source) and revision_of(file)
    return f"{source.partition('@')[0]}@{revision}" if revision else source


def _download(source: str, file: str) -> Path:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    name, _, revision = source.partition("@")
    try:
        cached = try_to_load_from_cache(name, file, revision=revision or None)
        if isinstance(cached, str):  # so a second run is offline
            return Path(cached)
        if cached is not None:  # the cache also notes what a commit lacks
            raise errors.EntryNotFoundError(file)
        return Path(hf_hub_download(name, file, revision=revision or None))
    except Exception as error:  # the hub's client raises its own and its HTTP library's kinds
        cause, remedy = _diagnosis(name, file, error)
        is_offline = isinstance(error, errors.LocalEntryNotFoundError)
        is_absent = isinstance(error, errors.EntryNotFoundError) and not is_offline
        raise (_AbsentError if is_absent else InputError)(
            f"Cannot fetch {source!r} from huggingface.co: {cause}. {remedy}, or download its "
            "files elsewhere and pass their folder to --pretrained."
        ) from error


def _diagnosis(name: str, file: str, error: Exception) -> tuple[str, str]:
    """Why a download failed, and what to do. Only a name that the user typed can be wrong."""
    from huggingface_hub import constants, errors

    if constants.HF_HUB_OFFLINE and isinstance(error, errors.LocalEntryNotFoundError):
        return "it is not in the cache, and HF_HUB_OFFLINE is set", "Unset that variable"
    if isinstance(error, errors.LocalEntryNotFoundError | ConnectionError | TimeoutError):
        return "the hub cannot be reached from this machine", "Check the connection and any proxy"
    if isinstance(error, errors.GatedRepoError):
        return "its owner restricts access", "Ask for access on the hub and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision", "Check the commit, tag or branch after the @"
    if isinstance(error, OSError) and error.errno:
        return f"{error.strerror} in {constants.HF_HUB_CACHE}", "Set HF_HOME to another folder"
    unknown = errors.RepositoryNotFoundError | errors.EntryNotFoundError | errors.HFValidationError
    if isinstance(error, unknown) and name not in HUB_NAMES.values():
        return f"it has no such model with a {file}", "Check the name"
    return f"the download failed ({type(error).__name__})", "Try again later"
