"""Random flips and crops of a batch of images, on the batch's device.

Each row has draws of its own, and is still seen once in a step. So under DP it moves the sum by one
clip norm as before. The draws come from the generator of dropout, which DP seeds in secret.
"""

from collections.abc import Collection

import torch
from torch import Tensor

_LARGEST_SHIFT = 1 / 8  # of the side, as in the usual padding of 32 pixels by 4


def augmented(images: Tensor, kinds: Collection[str]) -> Tensor:
    """`images` are [rows, channels, height, width]. A crop keeps the size, and repeats the edge."""
    if "flip" in kinds:
        mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
        images = torch.where(mirrored, images.flip(3), images)
    if "crop" in kinds:
        images = _shifted(_shifted(images, 2), 3)
    return images


def _shifted(images: Tensor, axis: int) -> Tensor:
    side, device = images.shape[axis], images.device
    most = max(1, round(side * _LARGEST_SHIFT))
    shifts = torch.randint(-most, most + 1, (len(images), 1, 1, 1), device=device)
    places = torch.arange(side, device=device).view(side, *[1] * (3 - axis))
    return images.gather(axis, (places + shifts).clamp(0, side - 1).expand_as(images))
