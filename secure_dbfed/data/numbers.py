"""Cells as numbers, with either decimal mark."""

import re

import numpy as np
import pyarrow.compute as pc

from secure_dbfed.data.notation import LARGEST
from secure_dbfed.data.spelling import value_key
from secure_dbfed.data.table import Cells, Table
from secure_dbfed.errors import InputError


def number_like(cells: Cells) -> np.ndarray:
    """For each distinct text, whether it is a number with either mark."""
    point, comma = cells.readings
    return np.asarray(np.isfinite(point) | np.isfinite(comma))


def missing_codes(missing: set[str]) -> list[float]:
    """The markers of an unknown value that are numbers, such as -99."""
    return sorted(float(key) for key in missing if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)", key))


def read_numbers(table: Table, column: str, missing: set[str], advice: str = "") -> np.ndarray:
    """One float for each row, NaN where it is missing. Other text is refused with `advice`."""
    cells = table[column]
    point, comma = cells.readings
    by_point, by_comma = np.isfinite(point), np.isfinite(comma)
    only_point, only_comma = by_point & ~by_comma, by_comma & ~by_point
    ambiguous = by_point & by_comma & (point != comma)
    values = np.where(only_comma, comma, point)

    codes = missing_codes(missing)
    absent = np.isin(values, codes) & ~ambiguous
    if len(doubtful := np.flatnonzero(~np.isfinite(values))):
        absent[doubtful] = [value_key(t) in missing for t in cells.texts.take(doubtful).to_pylist()]
    if (unreadable := ~np.isfinite(values) & ~absent).any():
        large, fault = unreadable & cells.too_large, "is not a number"
        if large.any():
            unreadable, fault, advice = large, f"is too large: the limit is {LARGEST:g}", ""
        raise InputError(
            f"{table.first(column, unreadable)} {fault} ({cells.counts[unreadable].sum():,} such "
            "cell(s)). Correct it. If it means that the value is unknown, empty the cell, or name "
            f"it with --missing.{advice}"
        )
    if only_point.any() and only_comma.any():
        raise InputError(
            f"{table.first(column, only_comma)} has a decimal comma, but "
            f"{table.first(column, only_point)} has a decimal point. Write them one way."
        )
    if ambiguous.any() and not cells.typed:
        own = {mark for mark, seen in ((".", only_point), (",", only_comma)) if seen.any()}
        if _decimal_mark(table, column, ambiguous, own) == ",":
            values = np.where(ambiguous, comma, values)
    values = np.where(absent | np.isin(values, codes), np.nan, values)
    _require_one_scale(table, column, values)
    return np.asarray(values[cells.codes])


def each_by_itself(table: Table, column: str, missing: set[str]) -> np.ndarray:
    """For each distinct text, its number or NaN. No cell has a say in how another is read.

    So the file's format settles what 1.234 and 1,234 mean: --decimal, or else its separator.
    """
    cells = table[column]
    point, comma = cells.readings
    by_comma = ~np.isfinite(point)
    if table.decimal == "," and not cells.typed:
        by_comma |= np.isfinite(comma)
    elif not table.decimal and table.separator == ";":
        by_comma |= np.isfinite(comma) & np.asarray(pc.match_substring(cells.texts, ","))
    values = np.where(by_comma, comma, point)
    return np.where(np.isfinite(values) & ~np.isin(values, missing_codes(missing)), values, np.nan)


def read_leniently(table: Table, column: str, missing: set[str], notes: list[str]) -> np.ndarray:
    """One float for each row. What `read_numbers` would refuse is only told of in `notes`."""
    values = each_by_itself(table, column, missing)[table[column].codes]
    try:
        strict = read_numbers(table, column, missing)
    except InputError as fault:
        notes.append(f"{fault} For now each cell is read by itself, and text counts as missing.")
        return np.asarray(values)
    if not np.array_equal(strict, values, equal_nan=True):
        raise InputError(
            f"{table.name}, column {column!r}: a mark may set off decimals or thousands. Under "
            "differential privacy other cells cannot settle that. State the file's decimal mark "
            "with --decimal . or --decimal ,"
        )
    return np.asarray(values)


def numbers_or_nan(table: Table, column: str, missing: set[str]) -> np.ndarray:
    """One float for each row, for a check that leaves any refusal to the encoding."""
    try:
        return read_numbers(table, column, missing)
    except InputError:
        return np.asarray(each_by_itself(table, column, missing)[table[column].codes])


def _require_one_scale(table: Table, column: str, values: np.ndarray) -> None:
    """Beside 12%, a bare 0.15 is a share, but a bare 15 has probably lost its sign."""
    percent = np.asarray(pc.ends_with(table[column].texts, "%")) & np.isfinite(values)
    bare = ~percent & (np.abs(values) > 1)
    if percent.any() and bare.any():
        raise InputError(
            f"{table.first(column, bare)} has no percent sign, but "
            f"{table.first(column, percent)} has one. Write them one way."
        )


def _decimal_mark(table: Table, column: str, ambiguous: np.ndarray, own: set[str]) -> str:
    """Settle what 1.234 or 1,234 means.

    Evidence only accumulates, and a conflict is refused. So one more row can turn a reading into
    a refusal, but never into another reading, which would let it move every other row.
    """
    marks = own | ({table.decimal} if table.decimal else table.decimal_marks)
    if not table.decimal and table.separator != ";":
        dotted = np.asarray(pc.match_substring(table[column].texts, "."))
        if (dotted & ambiguous).any():
            marks.add(".")
    if table.decimal and len(marks) > 1:
        raise InputError(
            f"{table.first(column, ambiguous)} is ambiguous: --decimal {table.decimal} was given, "
            "but other cells of that column have the other decimal mark. Write them one way."
        )
    if len(marks) != 1:
        raise InputError(
            f"{table.first(column, ambiguous)} is ambiguous: its mark may set off decimals or "
            "thousands. State the file's decimal mark with --decimal . or --decimal ,"
        )
    return marks.pop()
