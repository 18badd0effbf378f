"""A table as text, whatever file it came from, so that every format means the same."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from secure_dbfed.data.calendars import Calendar, date_readings
from secure_dbfed.data.notation import TINY_ZERO, limits, readings
from secure_dbfed.data.spelling import key_among, name_key
from secure_dbfed.errors import InputError, listing, suggestion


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

    @classmethod
    def of(
        cls,
        name: str,
        names: Sequence[str],
        columns: Sequence[Cells],
        lines: np.ndarray,
        separator: str | None = None,
    ) -> "Table":
        named = [
            (title.strip() or f"column {place}", cells)
            for place, (title, cells) in enumerate(zip(names, columns, strict=True), 1)
            if title.strip() or cells.texts.to_pylist() != [""]  # a trailing separator
        ]
        header, by_key, twice = {}, {}, []
        for title, cells in named:
            if (key := name_key(title)) not in by_key:
                header[key], by_key[key] = title, cells
            elif cells.equals(by_key[key]):  # as a join leaves its key
                twice.append(title)
            else:
                raise InputError(
                    f"{name} has a repeated column name: {listing({header[key]: 0, title: 0})}, "
                    "and the columns differ. Rename one of them. If the file has no header, name "
                    "its columns with --columns or --schema."
                )
        if not len(lines):
            raise InputError(f"{name} is empty: it has no rows of data.")
        notes = [f"{name} repeats the columns {listing(twice)}. Each is read once."] * bool(twice)
        # That is how pandas fills a blank header.
        stated = {name_key(title) for title in names if not title.startswith("Unnamed: ")}
        unnamed = frozenset(header) - stated
        return cls(name, header, by_key, lines, separator, notes=notes, unnamed=unnamed)

    @property
    def base_name(self) -> str:
        """For text that is shared: a folder's name may say too much."""
        return PurePath(self.name).name

    @cached_property
    def decimal_marks(self) -> set[str]:
        """The marks that some cell plainly uses for decimals, as in 1,5 or 0.125."""
        texts = pa.chunked_array(
            [c.texts for c in self.columns.values() if not c.typed], pa.string()
        )
        plain = r"^[+-]?(\d*[{0}](\d\d?|\d{{4,}})|(0|\d{{4,}})[{0}]\d+)$"
        # A sheet's stored numbers come with a point, whatever its author types.
        marks = ".," if self.separator else ","
        return {
            m for m in marks if pc.any(pc.match_substring_regex(texts, plain.format(m))).as_py()
        }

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
        if not self.blank_lines:
            return self
        lines = np.concatenate([self.lines, self.blank_lines])
        order = np.argsort(lines)
        columns = {}
        for key, cells in self.columns.items():
            padded = Cells.of(pa.concat_arrays([cells.texts, pa.array([""], cells.texts.type)]))
            codes = np.append(cells.codes, [len(cells.texts)] * len(self.blank_lines))
            columns[key] = Cells(padded.texts, padded.codes[codes[order]], cells.typed)
        return replace(self, columns=columns, lines=lines[order], blank_lines=())

    def first(self, column: str, marked: np.ndarray) -> str:
        """Name the first cell whose distinct text is marked, for a message."""
        cells = self[column]
        row = int(np.argmax(marked[cells.codes]))
        text = cells.texts[cells.codes[row]].as_py()
        return f"{self.name}, row {self.lines[row]}, column {column!r}: {text[:60]!r}"
