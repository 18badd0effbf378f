"""A backbone's features, brought to a form that suits a linear head and one clip norm."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

ROW_LENGTH = 512**0.5  # whatever the width, so that one learning rate and clip norm serve all


def standardised(
    features: Tensor, parts: Sequence[int], centre: Tensor, scale: Tensor, length: float = 1.0
) -> Tensor:
    """Rows of that `length`. Each depth is first scaled within the row, so that all count alike.

    `centre` is the mean of such rows, each of length 1.
    """
    each = [functional.layer_norm(one, one.shape[-1:]) for one in features.split([*parts], -1)]
    rows = torch.addcmul(-centre * scale, torch.cat(each, -1), scale * sum(parts) ** -0.5)
    lengths: Tensor = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return rows * (length / lengths.clamp(min=1e-6))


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
        return standardised(features, self.parts, self.centre, self.scale, ROW_LENGTH)
