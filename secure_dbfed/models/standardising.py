"""A backbone's features, brought to a form that suits a linear head and one clip norm."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

ROW_LENGTH = 512**0.5  # whatever the width, so that one learning rate and clip norm serve all


def directions(features: Tensor, parts: Sequence[int], centre: Tensor, scale: Tensor) -> Tensor:
    """Rows of length 1. Each depth is first scaled within the row, so that all count alike."""
    each = [functional.layer_norm(one, one.shape[-1:]) for one in features.split([*parts], -1)]
    return _unit((_unit(torch.cat(each, -1)) - centre) * scale)


def _unit(rows: Tensor) -> Tensor:
    return rows * (rows.square().sum(-1, keepdim=True) + 1e-12).rsqrt()


class Standardised(nn.Module):
    """It never looks across rows. Only `methods.standardising` sets the centre and the scale."""

    centre: Tensor
    scale: Tensor

    def __init__(self, parts: Sequence[int]) -> None:
        super().__init__()
        self.parts = tuple(parts)
        self.register_buffer("centre", torch.zeros(sum(parts)))
        self.register_buffer("scale", torch.ones(sum(parts)))

    def forward(self, features: Tensor) -> Tensor:
        return ROW_LENGTH * directions(features, self.parts, self.centre, self.scale)
