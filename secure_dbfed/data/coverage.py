"""How many cells of an input tell the model something: a listed category, or a number in bounds."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from secure_dbfed.data.quantities import quantities_or_nan
from secure_dbfed.data.scalings import Scaling
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.table import Table

Coverage = dict[str, dict[str, float]]  # by input, its `filled` and `known` as a schema has them


class Covered(NamedTuple):
    filled: int  # cells that are not missing
    known: int  # of those, the ones that the schema foresaw


def covered(
    table: Table, schema: Schema, column: Column, scaling: Scaling | None = None
) -> Covered:
    question = "covered", scaling, frozenset(schema.missing_keys(column))
    count = partial(_covered, schema=schema, column=column, scaling=scaling)
    return Covered(*table.in_file([column.name], question, count))


def _covered(table: Table, schema: Schema, column: Column, scaling: Scaling | None) -> Covered:
    if not column.is_quantity:
        listed = column.places
        counts = table[column.name].key_counts(schema.missing_keys(column), listed)
        return Covered(counts.total(), sum(n for key, n in counts.items() if key in listed))
    assert column.min is not None and column.max is not None
    numbers = quantities_or_nan(table, schema, column)
    known = filled = ~np.isnan(numbers)
    if scaling in (None, "bounds"):  # the others use no bounds
        known = (column.min <= numbers) & (numbers <= column.max)
    return Covered(int(filled.sum()), int(known.sum()))


def coverage_of(tables: Sequence[Table], schema: Schema) -> Coverage:
    """From exact rows."""
    rows, found = sum(map(len, tables)), {}
    for column in schema.inputs:
        filled, known = np.sum([covered(table, schema, column) for table in tables], axis=0)
        shares = {"filled": filled / rows, "known": known / max(filled, 1)}
        found[column.name] = {key: rounded_share(share) for key, share in shares.items()}
        if filled < rows:  # 1 means that no cell was empty
            found[column.name]["filled"] = min(found[column.name]["filled"], 0.99)
    return found


def rounded_share(share: float) -> float:
    return float(f"{min(max(share, 0), 1):.2g}")
