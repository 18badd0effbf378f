"""Cells as numbers, with either decimal mark."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from secure_dbfed.data.spelling import value_key
from secure_dbfed.data.table import Cells, Table
from secure_dbfed.errors import InputError

_SPACING = "[ '’\u00a0\u202f]"  # noqa: RUF001  (marks between thousands)
_DECORATION = r"^([+-]?)\s*[$€£¥]?\s*(.*?)[\s\x{a0}]*[$€£¥%]?$"


def _pattern(decimal: str, thousands: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}(([{thousands}]|{_SPACING})\d{{3}})+)"
    return rf"^[+-]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?$"


def _readings(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Each text's value with a decimal point and with a decimal comma, or NaN."""
    if pc.all(pc.match_substring_regex(texts, r"^-?\d{1,18}$"), min_count=0).as_py():
        whole = np.asarray(texts.cast(pa.float64()))
        return whole, whole
    # A spreadsheet that shows 12% holds 0.12.
    divisor = np.where(np.asarray(pc.ends_with(texts, "%")), 100.0, 1.0)
    bare = pc.replace_substring_regex(texts, "^[−–]", "-")
    bare = pc.replace_substring_regex(bare, r"^\((.*)\)$", r"-\1")  # as accountants write it
    bare = pc.replace_substring_regex(bare, _DECORATION, r"\1\2")
    values = []
    for decimal, thousands in (".,", ",."):
        valid = pc.match_substring_regex(bare, _pattern(decimal, thousands))
        plain = pc.replace_substring_regex(bare, f"[{thousands}]|{_SPACING}", "")
        plain = pc.if_else(valid, pc.replace_substring(plain, ",", "."), "nan")
        parsed = np.asarray(plain.cast(pa.float64())) / divisor
        values.append(np.where(np.isfinite(parsed), parsed, np.nan))
    return values[0], values[1]


def number_like(cells: Cells) -> np.ndarray:
    """For each distinct text, whether it is a number with either mark."""
    point, comma = _readings(cells.texts)
    return np.asarray(np.isfinite(point) | np.isfinite(comma))


def read_numbers(table: Table, column: str, missing: set[str]) -> np.ndarray:
    """One float for each row, NaN where it is missing. Any other text is refused."""
    cells = table[column]
    point, comma = _readings(cells.texts)
    only_point, only_comma = (
        np.isfinite(point) & np.isnan(comma),
        np.isnan(point) & (comma == comma),
    )
    values = np.where(only_comma, comma, point)

    absent = np.isin(values, [float(key) for key in missing if _is_float(key)])  # such as -99
    for text in np.flatnonzero(np.isnan(values)):
        absent[text] = value_key(cells.texts[text].as_py()) in missing
    if (unreadable := np.isnan(values) & ~absent).any():
        raise InputError(
            f"{table.first(column, unreadable)} is not a number "
            f"({cells.counts[unreadable].sum():,} such cell(s)). Correct it, or name it with "
            "--missing if it means that the value is unknown."
        )
    if only_point.any() and only_comma.any():
        raise InputError(
            f"{table.first(column, only_comma)} has a decimal comma, but "
            f"{table.first(column, only_point)} has a decimal point. Write them one way."
        )
    ambiguous = np.isfinite(point) & np.isfinite(comma) & (point != comma)
    if ambiguous.any() and not cells.typed:
        own = {mark for mark, seen in ((".", only_point), (",", only_comma)) if seen.any()}
        if _decimal_mark(table, column, ambiguous, own) == ",":
            values = np.where(ambiguous, comma, values)
    return np.asarray(np.where(absent, np.nan, values)[cells.codes])


def _decimal_mark(table: Table, column: str, ambiguous: np.ndarray, own: set[str]) -> str:
    """Settle what 1.234 or 1,234 means.

    Evidence only accumulates, and a conflict is refused. So one more row can turn a reading into
    a refusal, but never into another reading, which would let it move every other row.
    """
    marks = {table.decimal} | own if table.decimal else set()
    if not marks:
        for cells in table.columns.values():
            for mark in ".,":
                clear = rf"^[+-]?(\d*[{mark}](\d\d?|\d{{4,}})|(0|\d{{4,}})[{mark}]\d+)$"
                if not cells.typed and pc.any(pc.match_substring_regex(cells.texts, clear)).as_py():
                    marks.add(mark)
        dotted = np.asarray(pc.match_substring(table[column].texts, "."))
        if table.separator != ";" and (dotted & ambiguous).any():
            marks.add(".")
        marks |= own
    if len(marks) != 1:
        raise InputError(
            f"{table.first(column, ambiguous)} is ambiguous: its mark may set off decimals or "
            "thousands. State the file's decimal mark with --decimal . or --decimal ,"
        )
    return marks.pop()


def _is_float(text: str) -> bool:
    return text.removeprefix("-").replace(".", "", 1).isdecimal()
