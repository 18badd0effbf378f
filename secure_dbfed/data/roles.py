"""The target and the sensitive columns, as class and group numbers."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import Any

import numpy as np

from secure_dbfed.data.examples import Notices
from secure_dbfed.data.numbers import bins_of, read_leniently, read_numbers
from secure_dbfed.data.positive import positive_class, stated_or_evident
from secure_dbfed.data.schema import FEWEST_ROWS, MOST_CLASSES, MOST_GROUPS, POOLED, Column, Schema
from secure_dbfed.data.spelling import category_places, name_key, sort_key, value_key
from secure_dbfed.data.table import Cells, Table
from secure_dbfed.errors import InputError, listing, quoted
from secure_dbfed.notices import HOW_TO_MERGE, Code

ABSENT = -1
EVERYONE = "(all)"  # the one group of a run without a sensitive column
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


def level_places(column: Column) -> dict[str, int]:
    """The place among the `levels`, by the key of a value."""
    return category_places(levels(column)) | column.places


def most_stray_labels(rows: int) -> float:
    """Fewer rows than this with rare labels are left out. More would make a class of their own."""
    return max(FEWEST_ROWS, rows / 50)


def continuous(name: str) -> InputError:
    return InputError(
        f"The column {name!r} is a continuous number, but a target or a group needs a few distinct "
        f"values. Cut it into bins, as in --bins {quoted(f'{name}=30,50')}, or list its "
        "categories in a schema."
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
            f"{MOST_CLASSES}. Merge some in a schema, or choose another --target."
        )
    return classes


def group_names(schema: Schema) -> list[str]:
    if not schema.sensitive:
        return [EVERYONE]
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
            f"Cross fewer --sensitive columns. {HOW_TO_MERGE}"
        )
    return crossed(attributes)


def crossed(attributes: Iterable[Sequence[str]]) -> list[str]:
    return [" & ".join(names) for names in product(*attributes)]


def with_positive_label(schema: Schema) -> Schema:
    """A guess is not recorded, or a later run would take it for the user's choice."""
    classes = class_names(schema)
    known = stated_or_evident(classes, schema.positive_label)
    return schema.model_copy(update={"positive_label": None if known is None else classes[known]})


def described(schema: Schema) -> dict[str, Any]:
    """The fields of a data set that a finished schema settles."""
    classes, groups, schema = class_names(schema), group_names(schema), with_positive_label(schema)
    positive = positive_class(classes, schema.positive_label)
    return {"classes": classes, "groups": groups, "positive": positive, "schema": schema}


def are_present(
    table: Table, schema: Schema, *, grouped_only: bool = False, may_be_empty: bool = False
) -> np.ndarray:
    """Whether each row can be learnt from. It needs no draft of the values."""
    present = np.ones(len(table), bool)
    for column in map(schema.column, schema.roles[: None if grouped_only else 1]):
        cells, missing = table[column.name], schema.missing_keys(column)
        present &= np.array([key not in missing for key in cells.value_keys()])[cells.codes]
    if not (present.any() or may_be_empty):
        raise _no_usable_row(table, schema, grouped_only)
    return present


def are_usable(
    table: Table,
    schema: Schema,
    labels: np.ndarray,
    groups: np.ndarray,
    *,
    grouped_only: bool,
    may_be_empty: bool = False,
) -> np.ndarray:
    """The same, once the classes and the groups have been read."""
    usable = (labels != ABSENT) & ((groups != ABSENT) | (not grouped_only))
    if not (usable.any() or may_be_empty):
        raise _no_usable_row(table, schema, grouped_only)
    return np.asarray(usable)


def _no_usable_row(table: Table, schema: Schema, grouped_only: bool) -> InputError:
    needed = f"all of {listing(schema.roles)}" if grouped_only else f"a value of {schema.target!r}"
    return InputError(f"No row of {table.name} has {needed}. Fill that in, or leave the file out.")


def with_group_columns(table: Table, sensitive: Sequence[str], notices: Notices) -> Table:
    """A site that records no group has no such column, which is read as an empty one."""
    if not (lacking := [name for name in sensitive if name not in table]):
        return table
    notices.add(
        Code.FILE_WITHOUT_GROUPS,
        f"{table.base_name} lacks {listing(lacking)}, so its rows have no group. They count in "
        "everything but fairness. If that column has another name there, rename it.",
    )
    empty = Cells.from_list([""] * len(table))
    header = {name_key(name): name for name in lacking}
    columns = table.columns | dict.fromkeys(header, empty)
    return replace(table, header=table.header | header, columns=columns)


def read_roles(table: Table, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """Each row's class and group, or ABSENT."""
    groups = read_groups(table, schema)
    return read_labels(table, schema), groups


def read_labels(table: Table, schema: Schema) -> np.ndarray:
    assert schema.target is not None
    return read_codes(table, schema, schema.target)


def read_groups(table: Table, schema: Schema) -> np.ndarray:
    groups = np.zeros(len(table), np.int64)
    for name in schema.sensitive:
        codes = read_codes(table, schema, name)
        joint = groups * len(levels(schema.column(name))) + codes
        groups = np.where((groups == ABSENT) | (codes == ABSENT), ABSENT, joint)
    return groups


def with_groups_of(table: Table, schema: Schema) -> Schema:
    """Add groups that training never saw: a model must be judged on them too.

    Rare ones are pooled, so that no one's value is written into the report.
    """
    for column in map(schema.column, schema.sensitive):
        if column.type == "category" and not column.cuts:
            unlisted, cells = _unlisted(table, schema, column), table[column.name]
            written = dict(zip(cells.value_keys(), cells.texts.to_pylist(), strict=True))
            # A public schema pools on purpose. A draft pooled only what was rare in training.
            named = not (column.pooled and schema.public)
            new = [written[key] for key, n in unlisted.items() if named and n >= FEWEST_ROWS]
            new = [text for text in new if value_key(text) != POOLED]
            found = {
                "categories": (*(column.categories or ()), *sorted(new, key=sort_key)),
                "pooled": column.pooled or len(new) < len(unlisted),
            }
            schema = schema.replacing(column.model_copy(update=found))
    return schema


def common_but_pooled(table: Table, schema: Schema) -> list[str]:
    """Notes on pooled classes and groups that are so common that they may be misspelt."""
    notes = []
    for column in map(schema.column, schema.roles):
        if column.pooled and not column.cuts:
            least = max(FEWEST_ROWS, len(table) / 10)
            common = {key for key, n in _unlisted(table, schema, column).items() if n >= least}
            marked = np.array([key in common for key in table[column.name].value_keys()])
            if marked.any():
                notes.append(
                    f"{table.first(column.name, marked)} is common, but is none of "
                    f"{listing(column.categories or ())}, and counts as {POOLED!r}. "
                    "Check its spelling."
                )
    return notes


def _unlisted(table: Table, schema: Schema, column: Column) -> Counter[str]:
    listed = set(column.places)
    return table[column.name].key_counts(schema.missing_keys(column) | listed, listed)


def read_codes(table: Table, schema: Schema, name: str) -> np.ndarray:
    column = schema.column(name)
    missing = schema.missing_keys(column)
    if column.cuts:
        if schema.private_draft:
            numbers = read_leniently(table, name, missing, notes=[])
        else:
            numbers = read_numbers(table, name, missing)
        bins = bins_of(table, name, missing, numbers, column.cuts)
        return np.where(np.isnan(numbers), ABSENT, bins)
    names, cells = levels(column), table[name]
    code_of = level_places(column) | dict.fromkeys(missing, ABSENT)
    # A private draft cannot know a rare class, so its rows are left out.
    unlisted = len(names) - 1 if column.pooled else ABSENT if schema.private_draft else len(names)
    codes = np.array([code_of.get(key, unlisted) for key in cells.value_keys(code_of)], np.int64)
    if name == schema.target and schema.is_from_exact_rows:  # its draft left rare labels out too
        rare = {key for key, n in _unlisted(table, schema, column).items() if n < FEWEST_ROWS}
        is_rare = np.array([key in rare for key in cells.value_keys()]) & (codes == len(names))
        codes[is_rare & (cells.counts[is_rare].sum() < most_stray_labels(len(table)))] = ABSENT
    if (codes == len(names)).any():
        like_dates = [level for level in names if re.fullmatch(r"\d\d?[-/]\d\d?", level)]
        hint = f" A spreadsheet may have saved {like_dates[0]!r} as a date." if like_dates else ""
        raise InputError(
            f"{table.first(name, codes == len(names))} is none of {listing(names)}.{hint} "
            "Correct its spelling, name it with --missing if it means unknown, or train with "
            "a schema that lists it among the column's categories."
        )
    return np.asarray(codes[cells.codes])
