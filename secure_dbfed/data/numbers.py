"""Cells as numbers, with either decimal mark."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow.compute as pc

from secure_dbfed.data.notation import LARGEST
from secure_dbfed.data.schema import FEWEST_ROWS, in_a_schema
from secure_dbfed.data.spelling import code_key, value_key
from secure_dbfed.data.table import Cells, Marked, Table
from secure_dbfed.errors import InputError

_PADDED, _BOXES = re.compile("0[0-9]{2,}"), re.compile("[1-9][0-9]?(,[1-9][0-9]?)+")


def number_like(cells: Cells) -> np.ndarray:
    """For each distinct text, whether it is a number with either mark."""
    point, comma = cells.readings
    return np.asarray(np.isfinite(point) | np.isfinite(comma))


def missing_codes(missing: set[str]) -> list[float]:
    """The markers of an unknown value that are numbers, such as -99."""
    return sorted(float(key) for key in missing if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)", key))


def at_limits(cells: Cells, missing: set[str]) -> np.ndarray:
    """For each distinct text, -1 if it is like <0.2, 1 if it is like > 89, and otherwise 0."""
    sides = cells.limits[0].copy()
    if len(places := np.flatnonzero(sides)):
        sides[places] *= [value_key(text) not in missing for text in _texts(cells, places)]
    return sides


def like_ticks(table: Table, column: str) -> np.ndarray:
    """For each distinct text, whether it may list the boxes that were ticked, as 3,11 does.

    Where commas set off decimals, another separator is the rule.
    """
    cells = table[column]
    listed = np.array(pc.match_substring(cells.texts, ","))
    listed &= table.separator in (",", None) and not table.decimal
    places = np.flatnonzero(listed)
    listed[places] = list(map(_lists_rising_boxes, _texts(cells, places)))
    return listed


def _lists_rising_boxes(text: str) -> bool:
    return bool(_BOXES.fullmatch(text)) and all(
        a < b for a, b in pairwise(map(int, text.split(",")))
    )


def told_apart_by_zeros(cells: Cells) -> set[str]:
    """The keys of common codes, such as 038 and 38, that are the same number."""
    places = np.flatnonzero(number_like(cells) & (cells.counts >= FEWEST_ROWS))
    codes = {code_key(text): value_key(text) for text in _texts(cells, places)}
    alike = Counter(codes.values())
    return {code for code, number in codes.items() if alike[number] > 1}


def has_padded_codes(cells: Cells) -> bool:
    """Whether 038 stands beside 38. An hour or a month is often written both as 01 and as 1."""
    common = cells.texts.filter(cells.counts >= FEWEST_ROWS).to_pylist()
    return any(map(_PADDED.fullmatch, common)) and any(
        map(_PADDED.fullmatch, told_apart_by_zeros(cells))
    )


class _Readings:
    """What each distinct text of a column may mean."""

    def __init__(self, cells: Cells, missing: set[str]) -> None:
        point, comma = _with_bounds(cells, missing)
        by_point, by_comma = np.isfinite(point), np.isfinite(comma)
        only_point, only_comma = by_point & ~by_comma, by_comma & ~by_point
        ambiguous = by_point & by_comma & (point != comma)
        values = np.where(only_comma, comma, point)

        codes, is_exact = missing_codes(missing), cells.limits[0] == 0  # >99 is not the marker 99
        absent = np.isin(values, codes) & is_exact & ~ambiguous
        if len(doubtful := np.flatnonzero(~np.isfinite(values))):
            absent[doubtful] = [value_key(text) in missing for text in _texts(cells, doubtful)]
        unreadable = ~np.isfinite(values) & ~absent
        self._by_mark = {".": values, ",": np.where(ambiguous, comma, values)}
        self._absent, self._codes, self._is_exact = absent, codes, is_exact
        self._percent = np.asarray(pc.ends_with(cells.texts, "%"))
        large = unreadable & cells.too_large
        self.kinds = unreadable, large, only_point, only_comma, ambiguous, self._percent
        self.ambiguous = ambiguous

    def values(self, mark: str) -> np.ndarray:
        values = self._by_mark[mark]
        is_marker = np.isin(values, self._codes) & self._is_exact
        return np.where(self._absent | is_marker, np.nan, values)

    def scales(self, mark: str) -> tuple[np.ndarray, np.ndarray]:
        """Beside 12%, a bare 0.15 is a share, but a bare 15 has probably lost its sign."""
        values = self.values(mark)
        return self._percent & np.isfinite(values), ~self._percent & (np.abs(values) > 1)


def read_numbers(table: Table, column: str, missing: set[str], advice: str = "") -> np.ndarray:
    """One float for each row, NaN where it is missing. Other text is refused with `advice`."""
    cells = table[column]
    own = _Readings(cells, missing)

    def marked(question: str, kinds: Callable[[_Readings], Sequence[np.ndarray]]) -> Sequence[Any]:
        def count(piece: Table) -> list[Marked]:
            read = own if piece is table else _Readings(piece[column], missing)
            return piece.marked(column, *kinds(read))

        return table.in_file([column], (question, frozenset(missing)), count)

    unreadable, large, point, comma, ambiguous, percent = marked("numbers", lambda read: read.kinds)
    if unreadable:
        fault = "is not a number"
        if large:
            unreadable, fault, advice = large, f"is too large: the limit is {LARGEST:g}", ""
        raise InputError(
            f"{unreadable.first} {fault} ({unreadable.count:,} such cell(s)). Correct it. If it "
            f"means that the value is unknown, empty the cell, or name it with --missing.{advice}"
        )
    if point and comma:
        raise InputError(
            f"{comma.first} has a decimal comma, but {point.first} has a decimal point. Write them "
            "one way."
        )
    mark = "."
    if ambiguous and not cells.typed:
        used = {mark for mark, seen in ((".", point), (",", comma)) if seen}
        mark = _decimal_mark(table, column, missing, ambiguous.first, used)
    if percent:
        percent, bare = marked("scales", lambda read: read.scales(mark))
        if percent and bare:
            raise InputError(
                f"{bare.first} has no percent sign, but {percent.first} has one. Write them one "
                "way."
            )
    return np.asarray(own.values(mark)[cells.codes])


def each_by_itself(table: Table, column: str, missing: set[str]) -> np.ndarray:
    """For each distinct text, its number or NaN. No cell has a say in how another is read.

    So the file's format settles what 1.234 and 1,234 mean: --decimal, or else its separator.
    """
    cells = table[column]
    point, comma = _with_bounds(cells, missing)
    by_comma = ~np.isfinite(point)
    if table.decimal == "," and not cells.typed:
        by_comma |= np.isfinite(comma)
    elif not table.decimal and table.separator == ";":
        by_comma |= np.isfinite(comma) & np.asarray(pc.match_substring(cells.texts, ","))
    values = np.where(by_comma, comma, point)
    is_marker = np.isin(values, missing_codes(missing)) & (cells.limits[0] == 0)
    return np.where(np.isfinite(values) & ~is_marker, values, np.nan)


def read_leniently(table: Table, column: str, missing: set[str], notes: list[str]) -> np.ndarray:
    """One float for each row. What `read_numbers` would refuse is only told of in `notes`."""
    values = each_by_itself(table, column, missing)[table[column].codes]
    remedy = "If it holds codes, " + in_a_schema('type = "category"')
    if has_padded_codes(table[column]):
        notes.append(
            f"{table.name}, column {column!r}: numbers that differ only by leading zeros are read "
            f"as one amount. {remedy}"
        )
    try:
        strict = read_numbers(table, column, missing)
    except InputError as fault:
        notes.append(
            f"{fault} In this run each cell is read by itself, and text counts as missing, but "
            f"predict refuses such cells. The private draft may have misjudged the column. {remedy}"
        )
        return np.asarray(values)
    if not np.array_equal(strict, values, equal_nan=True):
        raise InputError(
            f"{table.name}, column {column!r}: a mark may set off decimals or thousands. Under "
            "differential privacy other cells cannot settle that. State the file's decimal mark "
            "with --decimal . or --decimal ,"
        )
    return np.asarray(values)


def bins_of(
    table: Table, column: str, missing: set[str], numbers: np.ndarray, cuts: Sequence[float]
) -> np.ndarray:
    """Each row's bin. A value beyond a limit belongs to an outer one, or the cuts are refused."""
    cells = table[column]
    sides, is_strict = at_limits(cells, missing), pc.match_substring_regex(cells.texts, "^>[^=]")
    numbers = np.where(np.asarray(is_strict)[cells.codes], np.nextafter(numbers, np.inf), numbers)
    bins, side = np.searchsorted(cuts, numbers), sides[cells.codes]
    if (astride := ((side < 0) & (bins > 0)) | ((side > 0) & (bins < len(cuts)))).any():
        marked = np.isin(np.arange(len(sides)), cells.codes[astride])
        raise InputError(
            f"{table.first(column, marked)} may lie on either side of a cut. Choose --bins that "
            "put all such values into the first or the last bin, or leave their rows out with "
            "--missing."
        )
    return bins


def _with_bounds(cells: Cells, missing: set[str]) -> tuple[np.ndarray, np.ndarray]:
    """The readings, in which a value at a limit counts as its bound."""
    is_limit = at_limits(cells, missing) != 0
    point, comma = np.where(is_limit, cells.limits[1:], cells.readings)
    return point, comma


def _texts(cells: Cells, places: np.ndarray) -> list[str]:
    return list(cells.texts.take(places).to_pylist())


def _decimal_mark(table: Table, column: str, missing: set[str], first: str, own: set[str]) -> str:
    """Settle what 1.234 or 1,234 means.

    Evidence only accumulates, and a conflict is refused. So one more row can turn a reading into
    a refusal, but never into another reading, which would let it move every other row.
    """

    def count(piece: Table) -> list[Any]:
        texts = piece[column].texts
        dotted = np.asarray(pc.match_substring(texts, "."))
        hundreds = texts.filter(pc.match_substring_regex(texts, r"^-?[1-9]\d\d$")).to_pylist()
        doubtful = dotted & _Readings(piece[column], missing).ambiguous
        return [int(dotted.sum()), int(doubtful.sum()), Counter(hundreds)]

    marks = own | ({table.decimal} if table.decimal else table.decimal_marks)
    if not table.decimal:
        dotted, doubtful, hundreds = table.in_file([column], ("marks", frozenset(missing)), count)
        if doubtful and table.separator != ";":
            marks.add(".")
        if not own and dotted and len(hundreds) >= FEWEST_ROWS:
            marks.add(",")  # 438 beside 1.085 speaks for thousands, whatever other columns do
    if table.decimal and len(marks) > 1:
        raise InputError(
            f"{first} is ambiguous: --decimal {table.decimal} was given, "
            "but other cells of that column have the other decimal mark. Write them one way."
        )
    if len(marks) != 1:
        raise InputError(
            f"{first} is ambiguous: its mark may set off decimals or "
            "thousands. State the file's decimal mark with --decimal . or --decimal ,"
        )
    return marks.pop()
