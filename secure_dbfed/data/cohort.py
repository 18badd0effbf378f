"""The columns of a cohort table, and their cells as numbers. Each row is read by itself."""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.data import roles
from secure_dbfed.data.encoding import category_slots
from secure_dbfed.data.quantities import lenient_quantities, read_quantities
from secure_dbfed.data.schema import POOLED, Column, Schema
from secure_dbfed.data.table import Table


def cohort_columns(schema: Schema) -> list[tuple[Column, list[str]]]:
    """The target, the groups and the inputs, each with its levels. A quantity has none."""
    found = [(column, roles.levels(column)) for column in map(schema.column, schema.roles)]
    return found + [
        (column, [] if column.is_quantity else [*(column.categories or ()), POOLED])
        for column in schema.inputs
    ]


def read_cells(tables: Sequence[Table], schema: Schema) -> np.ndarray:
    """[row, column]: a quantity, the place among the levels, or NaN for a missing cell."""

    def read(table: Table, column: Column, levels: list[str]) -> np.ndarray:
        if not levels and schema.private_draft:
            return lenient_quantities(table, schema, column, notes=[])
        if not levels:
            return read_quantities(table, schema, column)
        if column.name in schema.roles:
            codes = roles.read_codes(table, schema, column.name)
            return np.where(codes == roles.ABSENT, np.nan, codes)
        cells, slot_of = table[column.name], category_slots(column, schema.missing_keys(column))
        places = np.array([np.nan, len(levels) - 1, *range(len(levels) - 1)])
        slots = [slot_of.get(key, 1) for key in cells.value_keys(slot_of)]
        return np.asarray(places[slots][cells.codes])

    columns = cohort_columns(schema)
    return np.stack([np.concatenate([read(t, *one) for t in tables]) for one in columns], 1)
