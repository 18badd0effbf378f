"""The built-in image networks. They take pixels from 0 to 1."""

import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from secure_dbfed.errors import InputError, listing
from secure_dbfed.models.halving import Halve
from secure_dbfed.models.spec import Norm

IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Arguments of timm's that do not shape a network, and could make it load a file.
_LOADING = re.compile(r"pretrained|checkpoint|cache_dir|_cfg$")
_CNN_CHANNELS = (3, 16, 32, 64)


class LockedBatchNorm(nn.BatchNorm2d):
    """Pretrained statistics, scale and shift, which no batch and no `train()` can move."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


_NORMS: dict[Norm, Callable[[int], nn.Module]] = {
    "batch": nn.BatchNorm2d,
    "group": lambda channels: nn.GroupNorm(min(32, channels // 4), channels),
    "locked": LockedBatchNorm,
}


class Standardise(nn.Module):
    """By published channel means and deviations, never by the users' own."""

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, mean: Sequence[float] = IMAGENET_MEAN, deviation: Sequence[float] = IMAGENET_DEVIATION
    ) -> None:
        super().__init__()
        for name, values in ("mean", mean), ("deviation", deviation):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.deviation


class _Copy(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values.clone() if values.requires_grad else values


def keep_layer_outputs(network: nn.Module) -> None:
    """Opacus' hooks fail on an output that is later changed in place, as timm often does."""
    from timm.models.resnet import BasicBlock, Bottleneck

    for layer in list(network.modules()):
        if getattr(layer, "inplace", False):
            vars(layer)["inplace"] = False
        # This optional step comes last before the block adds its shortcut in place.
        if isinstance(layer, BasicBlock | Bottleneck) and layer.drop_path is None:
            layer.drop_path = _Copy()


def timm_body(architecture: str, **settings: Any) -> nn.Module:
    import timm  # slow to import

    if not timm.is_model(architecture):
        raise InputError(f"timm {timm.__version__} has no model {architecture!r}. Check the name.")
    if stray := [n for n, value in settings.items() if _LOADING.search(n) or type(value) is dict]:
        raise InputError(f"A model may not set {listing(stray)} for timm. Choose another model.")
    arguments: dict[str, Any] = settings | {"num_classes": 0}
    try:
        body: nn.Module = timm.create_model(architecture, **arguments)
    except (TypeError, ValueError, KeyError, AssertionError) as error:
        raise InputError(
            f"timm {timm.__version__} cannot build {architecture} with {listing(settings)}: "
            f"{error}. Upgrade timm, or choose another model."
        ) from error
    return body


def resnet_backbone(name: str, norm: Norm) -> nn.Sequential:
    """timm's layers in a row, so that the weights have the names that torchvision gives them."""
    resnet = timm_body(name, norm_layer=lambda n, **_: _NORMS[norm](n), zero_init_last=False)
    keep_layer_outputs(resnet)
    return nn.Sequential(OrderedDict(standardise=Standardise(), **dict(resnet.named_children())))


def cnn_backbone(size: int) -> tuple[nn.Sequential, int]:
    """For images of `size` pixels, with the number of features that it gives."""
    grid = min(4, size // 8)
    layers: list[nn.Module] = [Standardise()]
    for inputs, outputs in pairwise(_CNN_CHANNELS):
        layers += nn.Conv2d(inputs, outputs, 3, padding=1), _NORMS["group"](outputs)
        layers += nn.ReLU(), Halve()
    backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(grid), nn.Flatten())
    return backbone, _CNN_CHANNELS[-1] * grid**2
