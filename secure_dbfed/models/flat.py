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
        return [flat.as_strided(*view) for view in self._views]

    def joined(self, parts: Sequence[Tensor | None]) -> Tensor:
        flat = self.new()
        for view, part in zip(self.parts(flat), parts, strict=True):
            view.zero_() if part is None else view.copy_(part.detach())
        return flat
