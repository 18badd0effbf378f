"""The network that a description stands for, and the built-in ones by name."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from secure_dbfed.errors import InputError
from secure_dbfed.models import vision
from secure_dbfed.models.backbone import Backbone, empty_body
from secure_dbfed.models.custom import CustomModel, adopt
from secure_dbfed.models.objective import objective_of
from secure_dbfed.models.spec import CUSTOM, RESNET_FEATURES, RESNETS, ModelSpec, Norm
from secure_dbfed.models.standardising import Standardised
from secure_dbfed.registry import ADDITIVE, from_adaptation

HIDDEN_UNITS = 64


def network_of(
    spec: ModelSpec, model: CustomModel | None = None, body: nn.Module | None = None
) -> nn.Module:
    """The trained network. `body` is that of the backbone, if it has been loaded already."""
    if (model is None) == (spec.network == CUSTOM):
        raise InputError(
            "This run used its own nn.Module, and code is never stored. Pass the same model= "
            "in Python, as in secure_dbfed.load(run, model=...)."
            if model is None
            else f"This run used the built-in {spec.network!r} network. Leave out model=."
        )
    objective, parts = objective_of(spec), spec.backbone.parts if spec.backbone else None
    if model is not None:
        return adopt(model, spec.input_shape, objective)
    if spec.adaptation:
        shared: nn.Module = from_adaptation("networks:shared_network")(spec)
        return shared
    if spec.frozen_backbone:
        return feature_head(objective.outputs, parts)
    if parts:
        head = nn.Sequential(Standardised(parts), nn.Linear(sum(parts), objective.outputs))
        return with_head(backbone_of(spec, body), head)
    return build_network(spec.network, spec.input_shape, objective.outputs, spec.norm)


def backbone_of(spec: ModelSpec, body: nn.Module | None = None) -> nn.Module:
    if spec.backbone is None:
        return vision.resnet_backbone(spec.network, "locked")
    return Backbone(spec.backbone, empty_body(spec.backbone) if body is None else body, spec.norm)


def build_network(
    name: str, input_shape: tuple[int, ...], outputs: int, norm: Norm = "group"
) -> nn.Module:
    if name == "cnn":
        backbone, features = vision.cnn_backbone(min(input_shape[1:]))
        return with_head(backbone, nn.Linear(features, outputs))
    if name in RESNETS:
        head = nn.Linear(RESNET_FEATURES, outputs)
        return with_head(vision.resnet_backbone(name, norm), head)
    inputs = math.prod(input_shape)
    if name in ("linear", ADDITIVE):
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
    linear = nn.Linear(sum(parts) if parts else RESNET_FEATURES, outputs)
    with torch.no_grad():  # the problem is convex, and DBFed's slices then start alike
        linear.weight.zero_()
        linear.bias.zero_()
    return nn.Sequential(Standardised(parts) if parts else UnitVariance(), linear)


def with_head(backbone: nn.Module, head: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(backbone=backbone, head=head))
