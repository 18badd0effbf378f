"""Whether the sites' files mean the same thing, checked before any training."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from secure_dbfed.data.examples import Notices
from secure_dbfed.data.hashing import mixed
from secure_dbfed.data.numbers import each_by_itself, read_numbers
from secure_dbfed.data.schema import FEWEST_ROWS, Column, Schema
from secure_dbfed.data.spelling import value_key
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError, listing

_COMMON_SHARE = 0.1
_REPEATS = 50
_UNIT_FACTOR = 8  # just under the step from millimetres to centimetres


def require_columns(tables: Sequence[Table], names: Sequence[str], roles: Sequence[str]) -> None:
    for table in tables:
        if lacking := [name for name in names if name not in table]:
            holder = next((other.name for other in tables if lacking[0] in other), "the schema")
            droppable = [name for name in lacking if name not in roles]
            other_way = ""
            if droppable and holder == "the schema":  # as across machines, where join has no --drop
                other_way = (
                    f". If {listing(droppable)} was never recorded, add the column with empty "
                    'cells, or give it type = "ignore" in every party\'s schema'
                )
            elif droppable:
                other_way = f", with empty cells if need be, or --drop {listing(droppable)}"
            raise InputError(
                f"The columns disagree: {table.name} lacks {listing(lacking)}, which {holder} has. "
                f"It has {listing(table.header.values(), 20)}. Add or rename them{other_way}."
            )


def compare_categories(
    tables: Sequence[Table], schema: Schema, column: Column, notices: Notices
) -> None:
    """Tell of two files that each use a value which the other never does."""
    missing = schema.missing_keys(column)
    counts = [table[column.name].key_counts(missing) for table in tables]
    for of_file in counts if column.merge else ():
        for key in list(of_file):
            rows = of_file.pop(key)
            of_file[value_key(column.merged(key))] += rows
    is_role = column.name in schema.roles
    doubt = None
    for (first, ours), (second, others) in combinations(zip(tables, counts, strict=True), 2):
        own, theirs = _exclusive(ours, others), _exclusive(others, ours)
        if not (own and theirs) or len(ours) == len(others) == 1:  # each may serve one group
            continue
        conflict = (
            f"The files disagree on how to spell {column.name!r}: {first.name} has "
            f"{listing(sorted(own))} where {second.name} has {listing(sorted(theirs))}."
        )
        plain = _is_common(own, ours) and _is_common(theirs, others)
        if is_role and (plain or len(ours) == len(others) == 2):
            raise InputError(
                f"{conflict} Spell them alike or, if these really are different values, "
                "list them all as the column's categories in a schema."
            )
        doubt = doubt or conflict
    if doubt:
        notices.private.append(f"{doubt} They count as different categories.")


def compare_numbers(
    tables: Sequence[Table], schema: Schema, column: Column, notices: Notices
) -> None:
    """Tell of files whose numbers differ by as much as another unit would make them."""
    middles = []
    for table in tables:
        name, missing = column.name, schema.missing_keys(column)
        if schema.private_draft:
            sizes = np.abs(each_by_itself(table, name, missing)[table[name].codes])
        else:
            sizes = np.abs(read_numbers(table, name, missing))
        sizes = sizes[sizes > 0]
        if len(sizes) >= max(FEWEST_ROWS, len(table) / 2):
            middles.append((float(np.median(sizes)), table.name))
    if middles and max(middles)[0] > _UNIT_FACTOR * min(middles)[0]:
        (small, first), (large, second) = min(middles), max(middles)
        notices.private.append(
            f"The files may disagree on the unit of {column.name!r}: it is about {small:.3g} in "
            f"{first} and {large:.3g} in {second}."
        )


def _exclusive(ours: Counter[str], others: Counter[str]) -> set[str]:
    """Our values that the other file lacks, though at our rate it would have several."""
    if len(ours) == len(others) == 2:  # a rare class too must match where there are only two
        return ours.keys() - others.keys()
    rows, other_rows = ours.total(), others.total()
    return {
        key
        for key in ours.keys() - others.keys()
        if ours[key] >= FEWEST_ROWS and ours[key] * other_rows >= FEWEST_ROWS * rows
    }


def _is_common(keys: set[str], counts: Counter[str]) -> bool:
    return max(counts[key] for key in keys) >= _COMMON_SHARE * counts.total()


def warn_of_repeated_row(table: Table, schema: Schema, notices: Notices) -> None:
    """The site checks tell that a row is repeated. Only the site's own terminal can say which."""
    used = (table[c.name] for c in schema.columns if c.type != "ignore" and c.name in table)
    keys = mixed(np.zeros(len(table)), *(cells.codes for cells in used))
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    second, most = np.sort([0, *counts])[-2:]
    if most >= max(_REPEATS, len(table) / 100, 10 * second):
        notices.private.append(
            f"{table.name}: row {table.lines[firsts[counts.argmax()]]} occurs {most:,} times among "
            f"{len(table):,} rows. If that is a fault, remove the copies, which inflate the test "
            "figures."
        )
