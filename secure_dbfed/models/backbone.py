"""Any image backbone of timm or transformers, with its own preprocessing and features by depth."""

import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from secure_dbfed.errors import InputError
from secure_dbfed.models.spec import BackboneSpec, Norm
from secure_dbfed.models.vision import Standardise, keep_layer_outputs, timm_body

_GRID = 2  # an inner layer of a convolutional network keeps a little of where things are
_LEFT_OUT = {
    *("auto_map", "custom_pipelines", "quantization_config"),
    *("backbone", "use_pretrained_backbone", "use_timm_backbone"),
    *("id2label", "label2id"),  # harmless, but a thousand names that no feature needs
}


class Backbone(nn.Module):
    """It takes pixels from 0 to 1, and gives each row's features side by side."""

    def __init__(self, spec: BackboneSpec, body: nn.Module, norm: Norm = "batch") -> None:
        super().__init__()
        self.spec, self.standardise, self.body = spec, Standardise(spec.mean, spec.deviation), body
        if spec.trained_blocks is not None:
            _freeze_all_but(body, spec.trained_blocks)
        if norm != "batch":
            keep_layer_outputs(body)
        if norm == "locked":
            _freeze_all_but_stock_layers(body)
        locks = norm == "locked" or spec.trained_blocks is not None
        self._locked = [m for m in body.modules() if locks and isinstance(m, _BatchNorm)]
        for layer in self._locked:
            layer.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode and self.spec.trained_blocks != 0)
        for layer in self._locked:
            layer.eval()
        return self

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.cat(self.parts(pixels), 1)

    def parts(self, pixels: Tensor) -> list[Tensor]:
        if pixels.shape[-2:] != (size := (self.spec.size, self.spec.size)):
            pixels = functional.interpolate(pixels, size, mode="bicubic")
        read = self._of_timm if self.spec.library == "timm" else self._of_transformers
        pixels = self.standardise(pixels)
        return read(pixels.flip(1) if self.spec.bgr else pixels)

    def _of_timm(self, pixels: Tensor) -> list[Tensor]:
        body: Any = self.body
        if self.spec.depths == 1 or not hasattr(body, "forward_intermediates"):
            return [body(pixels)]
        last, maps = body.forward_intermediates(pixels)
        pooled = body.forward_head(last, pre_logits=True)
        if last.ndim == 3:  # tokens, of which the pooled one is often the class token alone
            return [pooled, *(one.mean((2, 3)) for one in (maps[-1], *self._inner(maps)))]
        return [pooled, *map(_on_grid, self._inner(maps))]

    def _of_transformers(self, pixels: Tensor) -> list[Tensor]:
        accepted = inspect.signature(self.body.forward).parameters
        scaling = dict.fromkeys({"interpolate_pos_encoding"} & accepted.keys(), True)
        found = self.body(pixel_values=pixels, output_hidden_states=self.spec.depths > 1, **scaling)
        last, inner = found.last_hidden_state, self._inner((found.hidden_states or ())[1:])
        if last.ndim == 4:
            return [last.mean((2, 3)), *map(_on_grid, inner)]
        # Patches make a square, and any class or register tokens come before them.
        patches = [one[:, -(math.isqrt(one.shape[1]) ** 2) :].mean(1) for one in (last, *inner)]
        has_class_token = math.isqrt(last.shape[1]) ** 2 < last.shape[1]
        return [*[last[:, 0]] * has_class_token, *patches]

    def _inner(self, layers: Sequence[Tensor]) -> list[Tensor]:
        """Evenly spaced from half of the depth on. The last layers know the old task best."""
        count, depths = len(layers), self.spec.depths
        places = {math.ceil(count * (1 + n / (depths - 1)) / 2) - 1 for n in range(depths - 1)}
        return [layers[place] for place in sorted(places - {count - 1})]


def _on_grid(maps: Tensor) -> Tensor:
    """As adaptive pooling does it, in a form that ONNX has for any size."""

    def cells(size: int) -> list[slice]:
        return [slice(n * size // _GRID, -(-(n + 1) * size // _GRID)) for n in range(_GRID)]

    rows, columns = map(cells, maps.shape[2:])
    return torch.cat([maps[..., row, column].mean((2, 3)) for row in rows for column in columns], 1)


def _freeze_all_but(body: nn.Module, trained: int) -> None:
    blocks = list(_blocks(body))
    if trained > len(blocks):
        raise InputError(
            f"--train-last-blocks is {trained}, and this backbone has {len(blocks)}. Lower it."
        )
    first, is_trained = next(blocks[-trained].parameters()) if trained else None, False
    for parameter in body.parameters():  # what follows the blocks, such as a last norm, trains too
        is_trained |= parameter is first
        parameter.requires_grad_(is_trained)


def _freeze_all_but_stock_layers(body: nn.Module) -> None:
    """Class tokens, layer scales and a library's own norms are few weights, and hard to clip."""
    for layer in body.modules():
        is_stock_norm = type(layer) in (nn.LayerNorm, nn.GroupNorm)
        if not (is_stock_norm or isinstance(layer, nn.Linear | nn.Conv2d)):
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)


def _blocks(module: nn.Module, in_a_stack: bool = False) -> Iterator[nn.Module]:
    """The smallest units of several layers that stand in a stack, such as residual blocks."""
    is_stack = isinstance(module, nn.Sequential | nn.ModuleList)
    if inner := [block for child in module.children() for block in _blocks(child, is_stack)]:
        yield from inner
    elif in_a_stack and sum(p.ndim > 1 for p in module.parameters()) > 1:
        yield module


def empty_body(spec: BackboneSpec) -> nn.Module:
    if spec.library == "timm":
        return timm_body(spec.architecture, **spec.settings)
    config = transformers_config(spec.architecture, spec.settings)
    return vision_part(import_transformers().AutoModel.from_config(config, trust_remote_code=False))


def harmless(settings: dict[str, Any]) -> dict[str, Any]:
    """A transformers config, at every level without what could fetch or choose code or weights."""
    return {
        name: harmless(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if not (name.startswith("_") or name.endswith("_implementation") or name in _LEFT_OUT)
    }


def transformers_config(kind: str, settings: dict[str, Any]) -> Any:
    transformers = import_transformers()
    if kind not in transformers.CONFIG_MAPPING or kind.startswith("timm"):
        raise InputError(
            f"transformers {transformers.__version__} has no model of the type {kind!r}, and a "
            "model's own code is never run. Upgrade transformers, or choose another --model."
        )
    return transformers.CONFIG_MAPPING[kind](**harmless(settings))


def vision_part(model: nn.Module) -> nn.Module:
    """Without the text tower of a model such as CLIP, and without a pooler's unused weights."""
    part: Any = getattr(model, "vision_model", model)
    if any(name.startswith("pooler.") for name, _ in part.named_parameters()):
        part.pooler = None
    body: nn.Module = part.float()
    return body


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError(
            "This backbone needs the transformers package. In a clone, install it with: "
            'pip install ".[transformers]"'
        ) from None
    return transformers
