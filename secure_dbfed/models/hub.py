"""From a model's name to its backbone: the architecture, the preprocessing and the weights."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from secure_dbfed.errors import InputError
from secure_dbfed.models import pretrained
from secure_dbfed.models.backbone import (
    Backbone,
    harmless,
    import_transformers,
    transformers_config,
    vision_part,
)
from secure_dbfed.models.preprocessing import preprocessing_of
from secure_dbfed.models.pretrained import WEIGHTS, file_of
from secure_dbfed.models.spec import HUB_NAMES, BackboneSpec, is_hub_name
from secure_dbfed.models.vision import timm_body
from secure_dbfed.storage import read_mapping

_TIMM = "timm/"
_REMEDY = "--pretrained takes a folder with the model's files from the hub."


class Fetched(NamedTuple):
    spec: BackboneSpec
    body: nn.Module
    revision: str | None  # the hub's commit. A site with its own copy of the weights has none.


def fetch(model: str, source: str | None, size: int, **use: int | None) -> Fetched:
    """`source` has the weights, and None asks for random ones. `use` goes into the spec."""
    name = HUB_NAMES.get(model, model)
    config: dict[str, Any] = {}
    if source and (file := _config_file(name, source)):
        config, source = read_mapping(file, _REMEDY), pretrained.pinned(source, file)
    if name.startswith(_TIMM):
        described, body = _from_timm(name.removeprefix(_TIMM), config, source, size)
    elif source and "model_type" in config:
        described, body = _from_transformers(config, source, size)
    else:  # a timm model that someone else has published
        described, body = _from_timm(str(config.get("architecture")), config, source, size)
    revision = described.pop("revision")
    spec = BackboneSpec(**described, **use)
    whole = spec.model_copy(update={"trained_blocks": None})  # so that the trial freezes nothing
    try:
        with torch.no_grad():
            parts = Backbone(whole, body).eval().parts(torch.zeros(2, 3, size, size))
    except (RuntimeError, ValueError, TypeError, AttributeError, AssertionError) as error:
        raise InputError(
            f"{model} cannot take colour images of {size} pixels: {error}. It must be an image "
            "model. If it is one, try the --image-size that it was trained at."
        ) from error
    widths = tuple(part.shape[1] for part in parts)
    return Fetched(spec.model_copy(update={"parts": widths}), body, revision)


def _config_file(name: str, source: str) -> Path | None:
    """timm knows its own models. A file beside some weights need not be about them."""
    if not name.startswith(_TIMM):
        return file_of(source, "config.json")
    if (source.startswith(_TIMM) and is_hub_name(source)) or Path(source).is_file():
        return None
    return pretrained.file_if_any(source, "config.json")


def _from_timm(
    name: str, config: dict[str, Any], source: str | None, size: int
) -> tuple[dict[str, Any], nn.Module]:
    import timm  # slow to import

    try:
        known = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # no such tag
        known = None
    if known is None:
        like = timm.list_models(f"*{name.partition('.')[0]}*", pretrained=True)[:3]
        hint = (
            f"Did you mean {' or '.join(_TIMM + one for one in like)}?"
            if like
            else "Check the name."
        )
        raise InputError(f"timm {timm.__version__} has no model {name!r}. {hint}")
    if source and source.partition("@")[0] == _TIMM + name and known.hf_hub_id:
        source = source.replace(_TIMM + name, known.hf_hub_id)
    own = config.get("pretrained_cfg", config)  # early releases of timm had one level
    settings = dict(config.get("model_args") or {})
    if known.fixed_input_size:  # its position embeddings are resampled as it loads
        with torch.device("meta"):
            embedding = getattr(timm_body(name, **settings), "patch_embed", None)
        patch = getattr(embedding, "patch_size", None)
        size = _multiple(size, patch[0]) if patch else own.get("input_size", known.input_size)[-1]
        settings |= {"img_size": size} if patch else {}
    body = timm_body(name, **settings)
    revision = source and pretrained.load_backbone(body, name, source, known.classifier or ())
    described = {"library": "timm", "architecture": name, "settings": settings, "size": size}
    scaling = {"mean": own.get("mean", known.mean), "deviation": own.get("std", known.std)}
    return described | scaling | {"revision": revision}, body


def _from_transformers(
    config: dict[str, Any], source: str, size: int
) -> tuple[dict[str, Any], nn.Module]:
    settings = harmless(config)
    kind = str(settings.pop("model_type"))
    architecture = transformers_config(kind, settings)
    scaling = preprocessing_of(source, architecture)
    weights = file_of(source, WEIGHTS)
    body = _load(architecture, weights, source)
    patch = getattr(getattr(body, "config", None), "patch_size", None)
    described = {"library": "transformers", "architecture": kind, "settings": settings}
    return described | {
        "size": _multiple(size, patch) if isinstance(patch, int) else size,
        **scaling,
        "revision": pretrained.revision_of(weights),
    }, body


def _load(config: Any, weights: Path, source: str) -> nn.Module:
    """From the tensors alone, so that transformers reads no file and fetches nothing."""
    transformers = import_transformers()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, found = transformers.MODEL_MAPPING[type(config)].from_pretrained(
            None,
            config=config,
            state_dict=pretrained.read_weights(weights),
            use_kernels=False,
            output_loading_info=True,
        )
    except (RuntimeError, KeyError, ValueError) as error:
        raise pretrained.unfit(source, config.model_type) from error
    if any("pooler" not in name for name in found["missing_keys"]):  # no pooler is used
        raise pretrained.unfit(source, config.model_type)
    return vision_part(model)


def _multiple(size: int, patch: int) -> int:
    return patch * max(1, round(size / patch))
