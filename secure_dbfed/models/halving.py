"""Pooling for private training on a CPU, whose images cannot have their channels last.

In that layout PyTorch's own kernel takes a fifth of the small CNN's step.
"""

from typing import Any

import torch
from torch import Tensor, nn


class Halve(nn.AvgPool2d):
    """The mean of each two by two pixels."""

    def __init__(self) -> None:
        super().__init__(2)

    def forward(self, images: Tensor) -> Tensor:
        if self.training and images.is_cpu and images.dtype == torch.float32:
            height, width = images.shape[-2:]
            if images.is_contiguous() and height % 2 == width % 2 == 0:
                return _Halved.apply(images)  # type: ignore[no-any-return]
        return super().forward(images)


class _Halved(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(images: Tensor) -> Tensor:
        lines = images[..., ::2, :] + images[..., 1::2, :]
        return (lines[..., ::2] + lines[..., 1::2]).mul_(0.25)

    @staticmethod
    def setup_context(*_: Any) -> None:
        """The gradient does not depend on the images."""

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        quarter = gradient * 0.25
        # A complex number's two parts lie side by side, which is the quickest way to repeat each.
        lines = torch.view_as_real(torch.complex(quarter, quarter)).flatten(-2)
        return torch.stack([lines, lines], -2).flatten(-3, -2)
