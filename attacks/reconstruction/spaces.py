"""What kind of thing a row is, and how a table's inputs turn into cells. All of it is public."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from secure_dbfed.data.encoding import grids, width_of
from secure_dbfed.data.schema import Column, Schema

MISSING = -1.0


@dataclass(frozen=True)
class Images:
    """Pixels from 0 to 1, as [channels, height, width]."""

    shape: tuple[int, ...]
    most_rows: ClassVar[int] = 8
    measure: ClassVar[str] = "PSNR (dB)"


@dataclass(frozen=True)
class Vectors:
    """Unbounded numbers, such as a frozen backbone's features."""

    shape: tuple[int, ...]
    most_rows: ClassVar[int] = 32
    measure: ClassVar[str] = "cosine similarity"


@dataclass(frozen=True)
class Tokens:
    """Whole numbers that the layer named `embedding` looks up."""

    shape: tuple[int, ...]
    embedding: str
    most_rows: ClassVar[int] = 8
    measure: ClassVar[str] = "share of tokens"


@dataclass(frozen=True, eq=False)
class Rows:
    """A table's rows as `data.encoding` encodes them."""

    schema: Schema
    most_rows: ClassVar[int] = 32
    measure: ClassVar[str] = "share of cells"

    @cached_property
    def columns(self) -> list[tuple[Column, slice]]:
        """Each input column and its slots."""
        columns = self.schema.inputs
        ends = accumulate(map(width_of, columns))
        return [(c, slice(end - width_of(c), end)) for c, end in zip(columns, ends, strict=True)]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.columns[-1][1].stop,)


Space = Images | Rows | Tokens | Vectors


def read_cells(space: Rows, inputs: Tensor) -> Tensor:
    """[rows, columns]: a category's slot, or a number from 0 to 1, or MISSING for a number.

    A blurred input gives the nearest cell.
    """
    cells = [
        _read_number(inputs[:, slots][:, : 2 + (column.knots or 0)])
        if column.is_quantity
        else inputs[:, slots].argmax(1)
        for column, slots in space.columns
    ]
    return torch.stack([cell.to(inputs.dtype) for cell in cells], 1)


def write_cells(space: Rows, cells: Tensor) -> Tensor:
    each = zip(space.columns, cells.T, strict=True)
    return torch.cat([write_cell(*column, cell) for column, cell in each], 1)


def write_cell(column: Column, slots: slice, cells: Tensor) -> Tensor:
    """The inputs of one column."""
    if column.is_quantity:
        return _write_number(column, cells)
    return functional.one_hot(cells.long(), slots.stop - slots.start).to(cells.dtype)


def _read_number(slots: Tensor) -> Tensor:
    """A number lies between two neighbouring knots: take the pair with the most weight."""
    knots = slots[:, 2:]
    weight, lower = (knots[:, :-1] + knots[:, 1:]).max(1)
    upper_share = knots.gather(1, lower[:, None] + 1)[:, 0] / weight.clamp(min=1e-12)
    unit = (lower + upper_share) / (knots.shape[1] - 1)
    return torch.where(slots[:, 0] > weight, MISSING, unit)


def _write_number(column: Column, unit: Tensor) -> Tensor:
    places = (torch.arange(knots, device=unit.device) for knots in grids(column))
    knots = torch.cat([(1 - (unit[:, None] * (len(p) - 1) - p).abs()).relu() for p in places], 1)
    missing = (unit == MISSING)[:, None]
    return torch.cat([missing, torch.cat([2 * unit[:, None] - 1, knots], 1) * ~missing], 1)
