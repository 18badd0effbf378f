"""All of a network's trainable weights as one flat tensor."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor


class FlatLayout:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._like = parameters[0]
        *starts, self.size = accumulate((p.numel() for p in parameters), initial=0)
        self._views = [
            (p.shape, torch.empty_like(p).stride(), start)
            for p, start in zip(parameters, starts, strict=True)
        ]

    def new(self) -> Tensor:
        return self._like.new_empty(self.size)

    def parts(self, flat: Tensor) -> list[Tensor]:
        """A view for each weight. Its values keep the order that they have in memory."""
        at = flat.storage_offset()
        return [flat.as_strided(shape, steps, at + start) for shape, steps, start in self._views]

    def joined_each(self, parts: Sequence[Tensor]) -> Tensor:
        """As `joined`, for parts that have a first axis more."""
        flat = self._like.new_empty(len(parts[0]), self.size)
        for (_, steps, start), part in zip(self._views, parts, strict=True):
            views = flat.as_strided(part.shape, (self.size, *steps), start)
            if part.is_contiguous():
                views.copy_(part)
            else:  # torch has a quick transposition only for a single matrix
                for view, one in zip(views, part, strict=True):
                    view.copy_(one)
        return flat

    def joined(self, parts: Sequence[Tensor | None]) -> Tensor:
        flat = self.new()
        for view, part in zip(self.parts(flat), parts, strict=True):
            view.zero_() if part is None else view.copy_(part.detach())
        return flat
