"""Where the rows of a batch lie in a layer's tensors."""

from typing import NamedTuple

import torch
from torch import Tensor


class RowAxis(NamedTuple):
    axis: int
    each: int = 1  # entries of one row on that axis, as after `reshape(rows * positions, -1)`
    # The output's shape, if it is computed once for all rows, as the embedding of positions is.
    shared: torch.Size | None = None

    def fits(self, output: Tensor, rows: int) -> bool:
        if self.shared is not None:
            return output.shape == self.shared
        return output.ndim > max(1, self.axis) and output.shape[self.axis] == rows * self.each

    def for_each_row(self, inputs: Tensor, output: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """A shared output is repeated, since broadcasting would add up the rows' gradients."""
        if self.shared is None:
            return inputs, output
        if len(self.shared) < 2 or self.shared[self.axis] != 1:
            inputs, output = inputs[None], output[None]
        inputs, output = (
            one.expand(*one.shape[: self.axis], rows, *one.shape[self.axis + 1 :])
            for one in (inputs, output)
        )
        return inputs, output

    def by_position(self, values: Tensor, rows: int, feature_axes: int) -> Tensor:
        """As [rows, positions, *features]."""
        features = values.shape[values.ndim - feature_axes :]
        return (values.movedim(self.axis, 0) if self.axis else values).reshape(rows, -1, *features)


def row_axis(of_two: torch.Size, of_three: torch.Size) -> RowAxis | None:
    """From the shapes of a layer's output for two rows and for three."""
    if of_two == of_three:
        is_sequence_first = len(of_two) > 2 and of_two[0] > 1 and of_two[1] == 1
        return RowAxis(int(is_sequence_first), shared=of_two)
    grown = [axis for axis, (a, b) in enumerate(zip(of_two, of_three, strict=False)) if a != b]
    if len(of_two) != len(of_three) or len(grown) != 1:
        return None
    (axis,) = grown
    return RowAxis(axis, of_two[axis] // 2) if 3 * of_two[axis] == 2 * of_three[axis] else None
