"""A table as text, whatever file it came from, so that every format means the same.

A long file may be read in pieces. Whatever compares cells, or counts them for a message, must then
ask `Table.in_file`, so that a piece is read, and refused, as the whole file would be.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from secure_dbfed.data.calendars import Calendar, date_readings
from secure_dbfed.data.notation import TINY_ZERO, limits, readings
from secure_dbfed.data.spelling import key_among, name_key
from secure_dbfed.errors import InputError, listing, suggestion
from secure_dbfed.spool import Spool, Spooled

_BUCKETS = 64


@dataclass(frozen=True)
class Cells:
    """A column as its distinct texts and a code for each row. Work is done once for each text."""

    texts: pa.Array
    codes: np.ndarray
    typed: bool = False  # the file stored numbers, so the decimal mark is known to be a point

    @classmethod
    def of(cls, texts: pa.Array | pa.ChunkedArray, *, typed: bool = False) -> "Cells":
        trimmed = pc.utf8_trim_whitespace(pc.fill_null(texts, ""))
        distinct = pc.unique(trimmed)
        if pc.any(pc.starts_with(distinct.filter(pc.ends_with(distinct, "79")), "5.")).as_py():
            trimmed = pc.replace_substring_regex(trimmed, f"^{TINY_ZERO}$", "0")
            distinct = pc.unique(trimmed)
        return cls(distinct, np.asarray(pc.index_in(trimmed, distinct)), typed)

    @classmethod
    def from_list(cls, texts: Sequence[str]) -> "Cells":
        return cls.of(pa.array(texts, pa.string()))

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.texts))

    @property
    def filled(self) -> np.ndarray:
        """For each row, whether it holds any text."""
        return np.asarray(np.asarray(pc.not_equal(self.texts, ""))[self.codes])

    @cached_property
    def readings(self) -> tuple[np.ndarray, np.ndarray]:
        """Each text's value with a decimal point and with a decimal comma: NaN if it has none.

        A number that is too large is infinite.
        """
        return readings(self.texts)

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For a text such as <0.2, its side and its bound with either mark. Others have 0."""
        if np.isfinite(self.readings[0]).all():  # which spares a wide table the patterns
            none = np.full(len(self.texts), np.nan)
            return np.zeros(len(self.texts), int), none, none
        return limits(self.texts)

    @cached_property
    def date_readings(self) -> np.ndarray:
        """Each text's day if the day comes first, and below that if the month does, or NaN."""
        return np.array(list(map(date_readings, self.texts.to_pylist()))).reshape(-1, 2).T

    @property
    def too_large(self) -> np.ndarray:
        point, comma = self.readings
        return np.asarray(np.isinf(np.fmin(point, comma)))

    def value_keys(self, listed: Collection[str] = ()) -> list[str]:
        """`listed` has the keys of categories, which may tell 038 from 38."""
        return [key_among(text, listed) for text in self.texts.to_pylist()]

    def key_counts(self, missing: set[str], listed: Collection[str] = ()) -> Counter[str]:
        """How many rows hold each value, however it is spelled."""
        counts: Counter[str] = Counter()
        for key, count in zip(self.value_keys(listed), self.counts.tolist(), strict=True):
            if key not in missing:
                counts[key] += count
        return counts

    def equals(self, other: "Cells") -> bool:
        return bool(self.texts.take(self.codes).equals(other.texts.take(other.codes)))

    def select(self, rows: np.ndarray) -> "Cells":
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return Cells(self.texts.take(used), codes.astype(np.int32), self.typed)


class CellPieces(Spooled[Cells]):
    """A column of a file that is read in one piece or in several."""

    def __init__(self, spool: Spool) -> None:
        def unpack(stored: pa.ChunkedArray) -> Cells:
            coded = stored.chunk(0)
            return Cells(coded.dictionary, np.asarray(coded.indices), self[0].typed)

        super().__init__(spool, lambda c: pa.DictionaryArray.from_arrays(c.codes, c.texts), unpack)

    def count(self, text: str) -> int:
        return sum(int((c.codes == pc.index(c.texts, text).as_py()).sum()) for c in self)

    @cached_property
    def distinct(self) -> int:
        """How many texts it has. They may not fit in memory, so they are counted by their hash."""
        if len(self) == 1:
            return len(self[0].texts)
        spool = Spool()
        for cells in self:
            buckets = np.fromiter(map(hash, cells.texts.to_pylist()), np.int64) % _BUCKETS
            for bucket in range(_BUCKETS):
                spool.add_array(cells.texts.filter(buckets == bucket))
        alike = (range(bucket, len(self) * _BUCKETS, _BUCKETS) for bucket in range(_BUCKETS))
        texts = (pa.concat_tables(pa.table({"": spool.array(n)}) for n in own) for own in alike)
        return sum(len(pc.unique(own[0])) for own in texts)


@dataclass(frozen=True)
class Marked:
    """The cells of some kind in a column: how many there are, and the first, for a message."""

    count: int = 0
    first: str = ""

    def __bool__(self) -> bool:
        return self.count > 0

    def __add__(self, later: "Marked") -> "Marked":
        return Marked(self.count + later.count, self.first or later.first)


@dataclass(frozen=True)
class LongFile:
    lines: Sequence[np.ndarray] | Spooled[np.ndarray]
    columns: Mapping[str, Sequence[Cells] | CellPieces]
    rows: int
    blank_lines: np.ndarray
    totals: dict[Hashable, list[Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    name: str
    header: dict[str, str]  # a column's key, and its name as written
    columns: dict[str, Cells]  # by key
    lines: np.ndarray  # where each row is in its file
    separator: str | None = None
    decimal: str | None = None  # as the user stated it
    notes: list[str] = field(default_factory=list)  # private: they quote or count cells
    headerless: bool = False
    guessed_header: bool = False  # the rows below it chose it over a row of several cells above
    blank_lines: tuple[int, ...] = ()  # of records without any value, which are not among the rows
    unnamed: frozenset[str] = frozenset()  # the keys of columns whose header is blank
    # What the format declares, by key. Like the names, it counts as public.
    categorical: frozenset[str] = frozenset()
    calendars: Mapping[str, Calendar] = field(default_factory=dict)  # for dates kept as numbers
    file: LongFile | None = None  # if these rows are a piece of one
    rows_before: int = 0  # in that file
    rows_after: int = 0

    @classmethod
    def of(
        cls,
        name: str,
        names: Sequence[str],
        columns: Sequence[Cells],
        lines: np.ndarray,
        separator: str | None = None,
    ) -> "Table":
        return cls.of_pieces(name, names, [[cells] for cells in columns], [lines], separator)

    @classmethod
    def of_pieces(
        cls,
        name: str,
        names: Sequence[str],
        columns: Sequence[Sequence[Cells] | CellPieces],
        lines: Sequence[np.ndarray] | Spooled[np.ndarray],
        separator: str | None = None,
        blank_lines: np.ndarray | None = None,
    ) -> "Table":
        """The first piece, from which `pieces` gives all."""
        named = [
            (title.strip() or f"column {place}", column)
            for place, (title, column) in enumerate(zip(names, columns, strict=True), 1)
            # A trailing separator leaves a column with neither a name nor a value.
            if title.strip() or any(cells.texts.to_pylist() != [""] for cells in column)
        ]
        header, by_key, twice = {}, {}, []
        for title, column in named:
            if (key := name_key(title)) not in by_key:
                header[key], by_key[key] = title, column
            elif all(map(Cells.equals, column, by_key[key])):  # as a join leaves its key
                twice.append(title)
            else:
                raise InputError(
                    f"{name} has a repeated column name: {listing({header[key]: 0, title: 0})}, "
                    "and the columns differ. Rename one of them. If the file has no header, name "
                    "its columns with --columns or --schema."
                )
        if not (rows := sum(map(len, lines))):
            raise InputError(f"{name} is empty: it has no rows of data.")
        notes = [f"{name} repeats the columns {listing(twice)}. Each is read once."] * bool(twice)
        # That is how pandas fills a blank header.
        stated = {name_key(title) for title in names if not title.startswith("Unnamed: ")}
        unnamed = frozenset(header) - stated
        first = {key: column[0] for key, column in by_key.items()}
        table = cls(name, header, first, lines[0], separator, notes=notes, unnamed=unnamed)
        blank = np.zeros(0, int) if blank_lines is None else blank_lines
        if len(lines) == 1:
            return replace(table, blank_lines=tuple(blank.tolist()))
        return next(replace(table, file=LongFile(lines, by_key, rows, blank)).pieces())

    def pieces(self, columns: Collection[str] | None = None) -> Iterator["Table"]:
        """All of the file, in order. A piece may lack any but the `columns`."""
        if not (file := self.file):
            yield self
            return
        keys, before, start = list(map(name_key, columns or ())) or file.columns, 0, 0
        for place, lines in enumerate(file.lines):
            after = file.rows - before - len(lines)
            stop = int(file.blank_lines.searchsorted(lines[-1])) if after else None
            yield replace(
                self,
                columns={key: file.columns[key][place] for key in keys},
                lines=lines,
                blank_lines=tuple(file.blank_lines[start:stop].tolist()),
                rows_before=before,
                rows_after=after,
            )
            before, start = before + len(lines), stop or 0

    def in_file(
        self,
        columns: Collection[str],
        question: Hashable,
        count: Callable[["Table"], Sequence[Any]],
    ) -> Sequence[Any]:
        """What `count` finds in these columns, added up over the pieces of the file.

        The answer is kept under `question`. No columns stand for all.
        """
        if not self.file:
            return count(self)
        if (key := (*columns, question)) not in self.file.totals:
            counts = map(count, self.pieces(columns))
            total = list(next(counts))
            for later in counts:
                total = [one + other for one, other in zip(total, later, strict=True)]
            self.file.totals[key] = total
        return self.file.totals[key]

    @property
    def rows_in_file(self) -> int:
        return self.rows_before + len(self) + self.rows_after

    @property
    def base_name(self) -> str:
        """For text that is shared: a folder's name may say too much."""
        return PurePath(self.name).name

    @cached_property
    def decimal_marks(self) -> set[str]:
        """The marks that some cell plainly uses for decimals, as in 1,5 or 0.125."""
        plain = r"^[+-]?(\d*[{0}](\d\d?|\d{{4,}})|(0|\d{{4,}})[{0}]\d+)$"
        # A sheet's stored numbers come with a point, whatever its author types.
        marks = ".," if self.separator else ","

        def count(piece: Table) -> list[bool]:
            untyped = [cells.texts for cells in piece.columns.values() if not cells.typed]
            texts = pa.chunked_array(untyped, pa.string())
            found = (pc.match_substring_regex(texts, plain.format(mark)) for mark in marks)
            return [bool(pc.any(one).as_py()) for one in found]

        used = self.in_file((), "decimal marks", count)
        return {mark for mark, is_used in zip(marks, used, strict=True) if is_used}

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, column: str) -> bool:
        return name_key(column) in self.columns

    def __getitem__(self, column: str) -> Cells:
        if column not in self:
            hint = suggestion(column, self.header.values())
            raise InputError(f"{self.name} has no column {column!r}. {hint}")
        return self.columns[name_key(column)]

    def select(self, rows: np.ndarray) -> "Table":
        columns = {key: cells.select(rows) for key, cells in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[rows], notes=[], blank_lines=())

    def with_blank_records(self) -> "Table":
        """Training passes over them, but a prediction must stay beside its record."""
        lines, table = np.append(self.lines, np.array(self.blank_lines, int)), self
        if self.file:
            blank = self.file.blank_lines
            before, after = int((blank < lines.min()).sum()), int((blank > lines.max()).sum())
            table = replace(
                self, rows_before=self.rows_before + before, rows_after=self.rows_after + after
            )
        if not self.blank_lines:
            return table
        order = np.argsort(lines)
        columns = {}
        for key, cells in self.columns.items():
            padded = Cells.of(pa.concat_arrays([cells.texts, pa.array([""], cells.texts.type)]))
            codes = np.append(cells.codes, [len(cells.texts)] * len(self.blank_lines))
            columns[key] = Cells(padded.texts, padded.codes[codes[order]], cells.typed)
        return replace(table, columns=columns, lines=lines[order], blank_lines=())

    def first(self, column: str, marked: np.ndarray) -> str:
        """Name the first cell whose distinct text is marked, for a message."""
        cells = self[column]
        row = int(np.argmax(marked[cells.codes]))
        text = cells.texts[cells.codes[row]].as_py()
        return f"{self.name}, row {self.lines[row]}, column {column!r}: {text[:60]!r}"

    def marked(self, column: str, *kinds: np.ndarray) -> list[Marked]:
        """The cells of each kind, which is a mask over the distinct texts."""
        cells = self[column]
        return [
            Marked(int(cells.counts[kind].sum()), self.first(column, kind))
            if kind.any()
            else Marked()
            for kind in kinds
        ]
