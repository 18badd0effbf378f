"""From encoded inputs back to one number for each cell, and forth again."""

import torch
from torch import Tensor
from torch.nn import functional

from secure_dbfed.attacks.reconstruction.spaces import Rows
from secure_dbfed.data.encoding import grids
from secure_dbfed.data.schema import Column

MISSING = -1.0


def read_cells(space: Rows, inputs: Tensor) -> Tensor:
    """[rows, columns]: a category's slot, or a number from 0 to 1, or MISSING for a number.

    A blurred input gives the nearest cell.
    """
    cells = [
        _read_number(inputs[:, slots][:, : 2 + (column.knots or 0)])
        if column.type == "number"
        else inputs[:, slots].argmax(1)
        for column, slots in space.columns
    ]
    return torch.stack([cell.to(inputs.dtype) for cell in cells], 1)


def write_cells(space: Rows, cells: Tensor) -> Tensor:
    parts = [
        _write_number(column, cell)
        if column.type == "number"
        else functional.one_hot(cell.long(), slots.stop - slots.start).to(cells.dtype)
        for (column, slots), cell in zip(space.columns, cells.T, strict=True)
    ]
    return torch.cat(parts, 1)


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
