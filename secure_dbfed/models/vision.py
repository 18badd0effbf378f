"""Image networks. They take pixels from 0 to 1, and do nothing in place, as Opacus needs.

The ResNets (He et al., 2016) name their weights as torchvision and timm do, so both load.
"""

from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

Norm = Literal["batch", "group", "locked"]

RESNET_BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}
RESNET_FEATURES = 512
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


class _Standardise(nn.Module):
    """By ImageNet's published channel means and deviations, never by the users' own."""

    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, values in ("mean", [0.485, 0.456, 0.406]), ("deviation", [0.229, 0.224, 0.225]):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.deviation


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: Norm) -> None:
        super().__init__()
        stride = outputs // inputs  # the picture halves where the channels double
        self.conv1, self.bn1 = _convolution(inputs, outputs, 3, stride), _NORMS[norm](outputs)
        self.conv2, self.bn2 = _convolution(outputs, outputs, 3), _NORMS[norm](outputs)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(
                _convolution(inputs, outputs, 1, stride), _NORMS[norm](outputs)
            )

    def forward(self, features: Tensor) -> Tensor:
        inner = functional.relu(self.bn1(self.conv1(features)))
        return functional.relu(self.bn2(self.conv2(inner)) + self.downsample(features))


def resnet_backbone(name: str, norm: Norm) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        standardise=_Standardise(),
        conv1=_convolution(3, 64, 7, stride=2),
        bn1=_NORMS[norm](64),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, stride=2, padding=1),
    )
    widths = pairwise((64, 64, 128, 256, RESNET_FEATURES))
    for stage, ((inputs, outputs), count) in enumerate(
        zip(widths, RESNET_BLOCKS[name], strict=True), 1
    ):
        blocks = (_Residual(outputs if i else inputs, outputs, norm) for i in range(count))
        layers[f"layer{stage}"] = nn.Sequential(*blocks)
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    return nn.Sequential(layers)


def cnn_backbone(size: int) -> tuple[nn.Sequential, int]:
    """For images of `size` pixels, with the number of features that it gives."""
    grid = min(4, size // 8)
    layers: list[nn.Module] = [_Standardise()]
    for inputs, outputs in pairwise(_CNN_CHANNELS):
        layers += nn.Conv2d(inputs, outputs, 3, padding=1), _NORMS["group"](outputs)
        layers += nn.ReLU(), nn.AvgPool2d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(grid), nn.Flatten()), _CNN_CHANNELS[
        -1
    ] * grid**2
