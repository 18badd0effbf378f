"""The target and the sensitive columns, as class and group numbers."""

import math
from collections.abc import Sequence
from itertools import pairwise, product

import numpy as np

from secure_dbfed.data.numbers import read_numbers
from secure_dbfed.data.schema import MOST_CLASSES, MOST_GROUPS, POOLED, Column, Schema
from secure_dbfed.data.spelling import sort_key, value_key
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError, listing, suggestion

ABSENT = -1
MOST_NUMERIC_LEVELS = 20


def levels(column: Column) -> list[str]:
    """The names of a column's classes or groups, in order."""
    if column.cuts:
        cuts = [f"{cut:.12g}" for cut in column.cuts]
        return [f"<={cuts[0]}", *(f">{a} to {b}" for a, b in pairwise(cuts)), f">{cuts[-1]}"]
    if column.type == "category":
        return [*(column.categories or ()), *[POOLED] * column.pooled]
    if column.type == "ignore":
        raise InputError(
            f"The schema ignores {column.name!r}, so it cannot be the target or a group. "
            'Give it type = "category" there.'
        )
    assert column.min is not None and column.max is not None
    if not column.integer or column.max - column.min >= MOST_NUMERIC_LEVELS:
        raise continuous(column.name)
    return [str(level) for level in range(int(column.min), int(column.max) + 1)]


def continuous(name: str) -> InputError:
    return InputError(
        f"The column {name!r} is a continuous number, but a target or a group needs a few distinct "
        f"values. Cut it into bins, as in --bins '{name}=30,50', or list its categories in a schema."
    )


def class_names(schema: Schema) -> list[str]:
    assert schema.target is not None
    classes = levels(schema.column(schema.target))
    if len(classes) < 2:
        raise InputError(
            f"The target {schema.target!r} has only one value ({listing(classes)}), so there is "
            "nothing to learn. Choose another --target."
        )
    if len(classes) > MOST_CLASSES:
        raise InputError(
            f"The target {schema.target!r} has {len(classes):,} classes, and the limit is "
            f"{MOST_CLASSES}. Merge some, or choose another --target."
        )
    return classes


def group_names(schema: Schema) -> list[str]:
    attributes = [levels(schema.column(name)) for name in schema.sensitive]
    count = math.prod(map(len, attributes))
    if count < 2:
        raise InputError(
            f"{listing(schema.sensitive)} has only one group, so there is nobody to compare. "
            "Choose another --sensitive column."
        )
    if count > MOST_GROUPS:
        raise InputError(
            f"{listing(schema.sensitive)} makes {count:,} groups, and the limit is {MOST_GROUPS}. "
            "Cross fewer --sensitive columns, or merge some values."
        )
    return [" & ".join(names) for names in product(*attributes)]


def positive_class(classes: Sequence[str], wanted: str | None) -> int:
    if wanted is None:
        return max(i for i, name in enumerate(classes) if name != POOLED)
    keys = [value_key(name) for name in classes]
    if value_key(wanted) not in keys:
        raise InputError(
            f"The positive label {wanted!r} is no class. {suggestion(wanted, classes)}"
        )
    return keys.index(value_key(wanted))


def read_roles(table: Table, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """Each row's class and group, or ABSENT."""
    assert schema.target is not None
    groups = np.zeros(len(table), np.int64)
    for name in schema.sensitive:
        codes = _codes(table, schema, name)
        crossed = groups * len(levels(schema.column(name))) + codes
        groups = np.where((groups == ABSENT) | (codes == ABSENT), ABSENT, crossed)
    return _codes(table, schema, schema.target), groups


def with_groups_of(table: Table, schema: Schema) -> Schema:
    """Add groups that training never saw: a model must be judged on them too."""
    for column in map(schema.column, schema.sensitive):
        if column.type == "category" and not column.pooled and not column.cuts:
            cells, listed = table[column.name], column.categories or ()
            known = schema.missing_keys(column) | set(map(value_key, listed))
            found = dict(zip(cells.value_keys(), cells.texts.to_pylist(), strict=True))
            new = sorted((text for key, text in found.items() if key not in known), key=sort_key)
            schema = schema.replacing(column.model_copy(update={"categories": (*listed, *new)}))
    return schema


def _codes(table: Table, schema: Schema, name: str) -> np.ndarray:
    column = schema.column(name)
    missing = schema.missing_keys(column)
    if column.cuts:
        numbers = read_numbers(table, name, missing)
        return np.where(np.isnan(numbers), ABSENT, np.searchsorted(column.cuts, numbers))
    names, cells = levels(column), table[name]
    code_of = {value_key(level): code for code, level in enumerate(names)}
    code_of |= dict.fromkeys(missing, ABSENT)
    unlisted = len(names) - 1 if column.pooled else len(names)
    codes = np.array([code_of.get(key, unlisted) for key in cells.value_keys()])
    if (codes == len(names)).any():
        raise InputError(
            f"{table.first(name, codes == len(names))} is none of {listing(names)}. "
            "Correct its spelling, or list it among the column's categories in the schema."
        )
    return np.asarray(codes[cells.codes])
