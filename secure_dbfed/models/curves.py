"""The additive model: a linear layer on a table's inputs, in which each column has a curve."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from secure_dbfed.data.schema import Schema
from secure_dbfed.errors import InputError, listing
from secure_dbfed.storage import Document

BASELINE = "(baseline)"  # the log-odds to which the columns' effects are added
WEIGHT, BIAS = "1.weight", "1.bias"  # as `build_network` lays them out
GRID = 2.0**-12  # to which every step of the weights is rounded
Direction = Literal["up", "down"]


class Curve(Document):
    """Where a column lies among the inputs. Its curve has a value at each of its `points`."""

    column: str
    first: int
    width: int
    knots: int = 0  # of a number's finest set of bumps, which alone have weights
    kind: Literal["category", "number", "levels", "amounts"] = "category"
    monotone: Direction | None = None
    shares: tuple[float, ...] = ()  # of the training rows at each point, once they are counted

    @property
    def uncounted(self) -> "Curve":
        return self.model_copy(update={"shares": ()})

    @property
    def points(self) -> np.ndarray:
        """The slot for a missing value, and then those of the categories or of the knots."""
        slots = np.arange(self.first, self.first + self.width)
        return np.r_[slots[0], slots[-self.knots :]] if self.knots else slots

    def inputs(self) -> np.ndarray:
        """[points, width]: how a row at each point is encoded."""
        if not self.knots:
            return np.eye(self.width)
        unit, found = np.linspace(0, 1, self.knots), np.zeros((1 + self.knots, self.width))
        coarse = self.width - 2 - self.knots
        bumps = (1 - np.abs(unit[:, None] * (coarse - 1) - np.arange(coarse))).clip(0)
        found[0, 0], found[1:, 1:] = 1, np.c_[2 * unit - 1, bumps, np.eye(self.knots)]
        return found


def contrast_of(classes: int, positive: int, further: int = 0) -> np.ndarray:
    """From the outputs to log-odds: the positive label's logit less the mean of the others'."""
    return np.pad(np.where(np.arange(classes) == positive, 1, -1 / (classes - 1)), (0, further))


def curves_of(schema: Schema, monotone: Mapping[str, Direction]) -> tuple[Curve, ...]:
    from secure_dbfed.data.encoding import width_of  # it needs torch

    directions = {schema.column(name).name: way for name, way in monotone.items()}
    numbers = [column.name for column in schema.inputs if column.is_quantity]
    if others := [name for name in directions if name not in numbers]:
        raise InputError(
            f"--monotone holds an input that is a number or a date, and {listing(others)} is none. "
            f"Those inputs are {listing(numbers) or 'none'}. A schema can give a column that type."
        )
    curves, first = [], 0
    for column in schema.inputs:
        facts: dict[str, object] = {}
        if column.is_quantity:
            assert column.min is not None and column.max is not None
            has_levels = column.integer and column.knots == column.max - column.min + 1
            kind = "amounts" if column.fine_knots else "levels" if has_levels else "number"
            facts = {"knots": column.fine_knots or column.knots, "kind": kind}
        width, way = width_of(column), directions.get(column.name)
        curves.append(Curve(column=column.name, first=first, width=width, monotone=way, **facts))
        first += width
    return tuple(curves)
