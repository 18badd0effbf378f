"""Tables to model inputs. A row's inputs depend on that row and the schema, and nothing else.

A category is one-hot, with one more slot for an unlisted value and one for a missing one.
A number has a slot for missing, its scaled value, and triangular bumps on evenly spaced knots.
An amount with a wide range may have a second, finer set of bumps.
Under a `Scaling`, as `adapt` uses for wide tables of counts or pixels, a number is one input.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from secure_dbfed.data.coverage import covered
from secure_dbfed.data.examples import Inputs, TensorInputs, digest, fits
from secure_dbfed.data.quantities import lenient_quantities, read_quantities
from secure_dbfed.data.scalings import Scaling
from secure_dbfed.data.schema import (
    MOST_DEFAULT_KNOTS,
    MOST_INPUTS,
    SHARED_KNOTS,
    Column,
    Schema,
    in_a_schema,
)
from secure_dbfed.data.table import Marked, Table
from secure_dbfed.errors import InputError, listing

_MOST_DENSE_CELLS = 30_000_000
_MOST_ROWS_ENCODED = 100_000  # at once, to predict
_LEAST_SPARSE_WIDTH = 256
_WIDE_RANGE = 1000
LARGEST_RAW = 1e15  # a row's squares still add up within float32


@dataclass(frozen=True)
class TableInputs:
    """Each row's non-zero inputs and their distinct slots. A batch is spread out when taken."""

    slots: Tensor  # int16
    values: Tensor
    width: int
    hashed_whole: bool = False  # stored runs know a small table by the hash of its full rows

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    @property
    def is_sparse(self) -> bool:
        """Whether it pays to work on the entries alone. That follows from the schema."""
        return self.width >= max(_LEAST_SPARSE_WIDTH, 8 * self.slots.shape[1])

    def __len__(self) -> int:
        return len(self.slots)

    def take(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.slots.device, non_blocking=True)
        batch = self.values.new_zeros(len(rows), self.width)
        slots = self.slots.index_select(0, rows).long()
        return batch.scatter_(1, slots, self.values.index_select(0, rows))

    def select(self, rows: np.ndarray) -> "TableInputs":
        return replace(self, slots=self.slots[rows], values=self.values[rows])

    def to(self, device: torch.device) -> "TableInputs":
        if not fits(device, self.slots.nbytes + self.values.nbytes):
            return self
        return replace(self, slots=self.slots.to(device), values=self.values.to(device))

    def fingerprint(self) -> str:
        return digest(self._pieces() if self.hashed_whole else (self.slots, self.values))

    def _pieces(self) -> Iterator[Tensor]:
        return map(self.take, torch.arange(len(self)).split(1024))


def width_of(column: Column, scaling: Scaling | None = None) -> int:
    if scaling and column.is_quantity:
        return 1
    return 2 + (len(column.categories or ()) if column.type == "category" else sum(grids(column)))


def grids(column: Column) -> list[int]:
    """The number of knots in each of a number's sets of bumps."""
    return [knots for knots in (column.knots, column.fine_knots) if knots]


def at_resolution(schema: Schema, rows: int, *, fine: bool) -> Schema:
    """Knots for the numbers that have none yet. Finer curves need more rows."""
    schema = with_knots(schema, int(np.clip(np.sqrt(rows) / 6, 3, MOST_DEFAULT_KNOTS)))
    # Sums of money recur at exact amounts, each with its own meaning, which a curve would blur.
    logarithmic = (c for c in schema.inputs if c.is_quantity and c.scale == "log")
    amounts = [c for c in logarithmic if (c.max or 0) - (c.min or 0) >= _WIDE_RANGE]
    if not fine or not amounts or any(column.fine_knots for column in schema.inputs):
        return schema
    room = min(rows // 32, 1024, MOST_INPUTS - sum(map(width_of, schema.inputs)))
    if (knots := min(512, room // len(amounts))) < 128:
        return schema
    return schema.replacing(*(c.model_copy(update={"fine_knots": knots}) for c in amounts))


def with_knots(schema: Schema, knots: int) -> Schema:
    """Give each number column its knots, within what the table's width allows."""
    numbers = [c for c in schema.inputs if c.is_quantity and c.knots is None]
    knots = max(2, min(knots, SHARED_KNOTS // max(1, len(numbers))))

    def knots_of(column: Column) -> int:
        assert column.min is not None and column.max is not None
        # Small whole numbers are often codes: a knot on each makes them one-hot.
        span = round(column.max - column.min)
        return max(2, min(knots, span + 1)) if column.integer else knots

    schema = schema.replacing(*(c.model_copy(update={"knots": knots_of(c)}) for c in numbers))
    require_few_inputs(schema)
    return schema


def require_few_inputs(schema: Schema, scaling: Scaling | None = None) -> None:
    if not schema.inputs:
        raise InputError("No column is left to learn from. Drop fewer, or add some.")
    if (width := sum(width_of(column, scaling) for column in schema.inputs)) > MOST_INPUTS:
        widest = sorted(schema.inputs, key=width_of, reverse=True)[:3]
        raise InputError(
            f"The columns make {width:,} inputs, and the limit is {MOST_INPUTS:,}. "
            f"Use --drop on wide ones, such as {listing(c.name for c in widest)}."
        )


def require_inputs(table: Table, schema: Schema) -> None:
    if lacking := [column.name for column in schema.inputs if column.name not in table]:
        raise InputError(
            f"{table.name} lacks the column(s) {listing(lacking)}, which the model needs. "
            f"It has {listing(table.header.values())}. Add or rename them."
        )


@dataclass(frozen=True)
class ColumnInputs:
    """One number for each cell. That takes far less memory than the encoded rows."""

    columns: Sequence[Column]
    cells: Sequence[np.ndarray]  # by column: a category's slot, or a number as `_scaled` gives it
    scaling: Scaling | None

    @classmethod
    def read(
        cls,
        tables: Sequence[Table],
        schema: Schema,
        notes: list[str],
        scaling: Scaling | None,
        *,
        lenient: bool = False,
    ) -> "ColumnInputs":
        """The tables' rows, in turn. Cells that the schema did not foresee go to `notes`."""
        columns = schema.inputs
        for table in tables:
            require_inputs(table, schema)

        def read(table: Table, column: Column) -> np.ndarray:
            if not column.is_quantity:
                return _slots(table, schema, column, notes)
            if lenient:
                numbers = lenient_quantities(table, schema, column, notes)
            else:
                numbers = read_quantities(table, schema, column)
            if scaling in (None, "bounds"):  # the others use no bounds
                notes.extend(_outside(table, schema, column, numbers))
            return _scaled(column, numbers, scaling)

        cells = [np.concatenate([read(table, column) for table in tables]) for column in columns]
        return cls(columns, cells, scaling)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (sum(width_of(column, self.scaling) for column in self.columns),)

    def __len__(self) -> int:
        return len(self.cells[0])

    def take(self, rows: Tensor) -> Tensor:
        return self.select(rows.cpu().numpy()).encoded().take(torch.arange(len(rows)))

    def select(self, rows: np.ndarray) -> "ColumnInputs":
        return replace(self, cells=[cells[rows] for cells in self.cells])

    def to(self, device: torch.device) -> "ColumnInputs":
        return self

    def fingerprint(self) -> str:
        return self.encoded().fingerprint()

    def encoded(self) -> TableInputs:
        columns, scaling = self.columns, self.scaling
        entries = sum(1 + 2 * len(grids(c)) * (c.is_quantity and not scaling) for c in columns)
        slots = np.empty((len(self), entries), np.int16)
        values = np.empty(slots.shape, np.float32)
        entry = width = 0
        for column, cells in zip(columns, self.cells, strict=True):
            for slot, value in _entries(column, cells, scaling):
                slots[:, entry], values[:, entry] = slot + width, value
                entry += 1
            width += width_of(column, scaling)
        if scaling in ("unit-length", "log-unit-length"):
            numeric = np.array([column.is_quantity for column in columns])
            lengths = np.linalg.norm(values[:, numeric], axis=1, keepdims=True)
            values[:, numeric] /= np.where(lengths > 0, lengths, 1)
        is_small = len(slots) * width <= _MOST_DENSE_CELLS
        return TableInputs(torch.from_numpy(slots), torch.from_numpy(values), width, is_small)

    def for_training(self) -> Inputs:
        """For rows that are taken many times."""
        inputs = self.encoded()
        if inputs.hashed_whole and not inputs.is_sparse:
            return TensorInputs(inputs.take(torch.arange(len(inputs))))
        return inputs


def read_inputs(
    tables: Sequence[Table], schema: Schema, notes: list[str], scaling: Scaling | None = None
) -> ColumnInputs:
    lenient = schema.private_draft is not None  # it could not foresee what few rows hold
    return ColumnInputs.read(tables, schema, notes, scaling, lenient=lenient)


def encode_inputs(
    tables: Sequence[Table], schema: Schema, notes: list[str], scaling: Scaling | None = None
) -> Inputs:
    return read_inputs(tables, schema, notes, scaling).for_training()


def inputs_to_predict(
    table: Table, schema: Schema, notes: list[str], scaling: Scaling | None
) -> Inputs:
    """A long table is encoded a batch at a time, to save memory."""
    inputs = ColumnInputs.read([table], schema, notes, scaling)
    return inputs if len(table) > _MOST_ROWS_ENCODED else inputs.encoded()


def to_unit(column: Column, values: np.ndarray) -> np.ndarray:
    """From the column's bounds to 0 and 1."""
    assert column.min is not None and column.max is not None
    above, span = np.clip(values, column.min, column.max) - column.min, column.max - column.min
    return np.asarray(np.log1p(above) / np.log1p(span) if column.scale == "log" else above / span)


def _outside(table: Table, schema: Schema, column: Column, numbers: np.ndarray) -> Iterator[str]:
    assert column.min is not None and column.max is not None
    outside, rows = ((numbers < column.min) | (numbers > column.max)).sum(), table.rows_in_file
    if table.file:
        filled, known = covered(table, schema, column)
        outside = filled - known
    if outside > 0 and outside / rows > 0.1:  # a few are normal; many suggest another unit
        remedy = f" A private draft's range is rough. To widen it, {in_a_schema('min and max')}"
        yield (
            f"{table.name}, column {column.name!r}: {outside:,} of {rows:,} values lie "
            f"outside {column.written_range} and count as the nearest bound."
            + remedy
            * bool(schema.private_draft)
        )


def _scaled(column: Column, numbers: np.ndarray, scaling: Scaling | None) -> np.ndarray:
    if scaling is None:  # -1 and 2 mark what lies beyond the bounds, for the site checks
        assert column.min is not None and column.max is not None
        beyond = (numbers > column.max).astype(int) - (numbers < column.min)
        return np.asarray(to_unit(column, numbers) + beyond)
    if scaling == "bounds":  # what is missing often depends on the domain
        return np.asarray(np.nan_to_num(to_unit(column, numbers), nan=0.5))
    values = np.nan_to_num(numbers)
    if scaling != "unit-length":
        values = np.sign(values) * np.log1p(np.abs(values))
    return np.asarray(values.clip(-LARGEST_RAW, LARGEST_RAW))


def _entries(
    column: Column, cells: np.ndarray, scaling: Scaling | None
) -> Iterator[tuple[np.ndarray | int, np.ndarray | int]]:
    """For each entry of a column: every row's slot within the column, and its value."""
    if not column.is_quantity:
        yield cells, 1
        return
    if scaling:
        yield 0, cells
        return
    assert column.knots is not None
    absent = np.isnan(cells)
    unit, first = np.where(absent, 0, cells.clip(0, 1)), 2
    yield np.where(absent, 0, 1), np.where(absent, 1, 2 * unit - 1)
    for knots in grids(column):
        position = unit * (knots - 1)
        lower = np.minimum(position.astype(np.int64), knots - 2)
        upper_share = position - lower
        yield first + lower, np.where(absent, 0, 1 - upper_share)
        yield first + lower + 1, upper_share
        first += knots


def category_slots(column: Column, missing: set[str]) -> dict[str, int]:
    """By the key of a value. Any other value has the slot 1."""
    slot_of = dict.fromkeys(missing, 0)
    slot_of |= {key: 2 + i for key, i in column.places.items()}
    return slot_of


def _slots(table: Table, schema: Schema, column: Column, notes: list[str]) -> np.ndarray:
    missing = schema.missing_keys(column)
    slot_of = category_slots(column, missing)

    def slots_in(piece: Table) -> np.ndarray:
        return np.array([slot_of.get(key, 1) for key in piece[column.name].value_keys(slot_of)])

    def count(piece: Table) -> list[Marked]:
        return piece.marked(column.name, (slots if piece is table else slots_in(piece)) == 1)

    slots = slots_in(table)
    (unlisted,) = table.in_file([column.name], ("unlisted", frozenset(missing)), count)
    if unlisted.count > (0.1 * table.rows_in_file if column.pooled else 0):
        remedy = (
            " A private draft lists only values that show through its noise. To keep others apart, "
            + in_a_schema("the categories")
        )
        notes.append(
            f"{unlisted.first} is not among the schema's categories. "
            f"{unlisted.count:,} such cell(s) count as one other category."
            + remedy
            * bool(schema.private_draft and column.pooled)
        )
    return np.asarray(slots.astype(np.int16)[table[column.name].codes])


def without_columns(inputs: Inputs, columns: Sequence[Column], dropped: Container[str]) -> Inputs:
    """From what `encode_inputs` gave for these `columns`, what it gives for all but some."""
    is_kept = torch.tensor([column.name not in dropped for column in columns])
    slots = is_kept.repeat_interleave(torch.tensor([width_of(column) for column in columns]))
    if isinstance(inputs, TensorInputs):
        return TensorInputs(inputs.values[:, slots].contiguous())
    assert isinstance(inputs, TableInputs)
    each = [1 + 2 * len(grids(column)) * column.is_quantity for column in columns]
    entries, places = is_kept.repeat_interleave(torch.tensor(each)), (slots.cumsum(0) - 1).short()
    kept = places[inputs.slots[:, entries].long()], inputs.values[:, entries].contiguous()
    return TableInputs(*kept, int(slots.sum()), inputs.hashed_whole)
