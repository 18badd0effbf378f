"""The built-in networks, by name."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from secure_dbfed.models import vision
from secure_dbfed.models.standardising import Standardised

HIDDEN_UNITS = 64
TABLE_NETWORKS = ("linear", "mlp")
IMAGE_NETWORKS = ("cnn", *vision.RESNETS)


def build_network(
    name: str, input_shape: tuple[int, ...], outputs: int, norm: vision.Norm = "group"
) -> nn.Module:
    if name == "cnn":
        backbone, features = vision.cnn_backbone(min(input_shape[1:]))
        return with_head(backbone, nn.Linear(features, outputs))
    if name in vision.RESNETS:
        head = nn.Linear(vision.RESNET_FEATURES, outputs)
        return with_head(vision.resnet_backbone(name, norm), head)
    inputs = math.prod(input_shape)
    if name == "linear":
        return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs))
    return nn.Sequential(
        nn.Flatten(), nn.Linear(inputs, HIDDEN_UNITS), nn.ReLU(), nn.Linear(HIDDEN_UNITS, outputs)
    )


class UnitVariance(nn.Module):
    """Each row by its own mean and deviation, for a built-in ResNet's last layer."""

    def forward(self, features: Tensor) -> Tensor:
        return functional.layer_norm(features, features.shape[1:])


def feature_head(outputs: int, parts: Sequence[int] | None = None) -> nn.Module:
    """What is trained on a frozen backbone's features: those `parts`, or a ResNet's last layer."""
    linear = nn.Linear(sum(parts) if parts else vision.RESNET_FEATURES, outputs)
    with torch.no_grad():  # the problem is convex, and DBFed's slices then start alike
        linear.weight.zero_()
        linear.bias.zero_()
    return nn.Sequential(Standardised(parts) if parts else UnitVariance(), linear)


def with_head(backbone: nn.Module, head: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(backbone=backbone, head=head))
