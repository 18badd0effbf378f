"""Draft what a schema leaves open from the rows themselves. None of this is covered by ε."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from secure_dbfed.data.examples import Notices
from secure_dbfed.data.numbers import number_like, read_numbers
from secure_dbfed.data.roles import MOST_NUMERIC_LEVELS, continuous
from secure_dbfed.data.schema import MOST_CATEGORIES, Column, Schema
from secure_dbfed.data.spelling import sort_key, value_key
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError, listing

# A value is written into a schema only if this many rows share it, or lie beyond it.
FEWEST_ROWS = 5

_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uid|uuid|guid|mrn|ssn|key|index|no|nr|nbr|number|phone)\W*$|^id[\W_])"
    r"|[a-z](Id|ID)$|^column \d+$|^Unnamed"
)
_DATE = re.compile(r"\d{4}-\d\d?-\d\d?|\d{1,4}[/.-](\d\d?|[a-z]{3,9})[/.-]\d{2,4}\b|\d\d?:\d\d")


def complete(schema: Schema, tables: Sequence[Table], notices: Notices) -> Schema:
    """Fill in every column that lacks its type, bounds or categories."""
    roles = {schema.column(name).name for name in schema.roles}
    open_ = [c for c in schema.columns if not (c.complete or (c.cuts and c.name in roles))]
    if schema.public and open_:
        raise InputError(
            f"The schema is declared public, but {listing(c.name for c in open_)} lack a type, "
            "bounds or categories, which would be read from private rows. Complete them."
        )
    drafted = [
        _Draft(column, schema, tables, notices).finish(column.name in roles) for column in open_
    ]
    if ignored := [f"{c.name!r} ({c.reason})" for c in drafted if c.type == "ignore"]:
        notices.warnings.append(
            f"Columns left out: {', '.join(ignored)}. To use one, give it a type in a schema."
        )
    return schema.replacing(*drafted)


class _Draft:
    def __init__(
        self, column: Column, schema: Schema, tables: Sequence[Table], notices: Notices
    ) -> None:
        self.column, self.tables, self.notices = column, tables, notices
        self.missing = schema.missing_keys(column)
        self.numeric = [number_like(table[column.name]) for table in tables]
        self.number_cells = self.number_texts = 0
        self.words: Counter[str] = Counter()  # cells that are neither numbers nor missing, by key
        for table, numeric in zip(tables, self.numeric, strict=True):
            cells = table[column.name]
            counts = cells.counts
            self.number_cells += int(counts[numeric].sum())
            self.number_texts = max(self.number_texts, int(numeric.sum()))
            texts = cells.texts.filter(~numeric).to_pylist()
            for text, count in zip(texts, counts[~numeric].tolist(), strict=True):
                if (key := value_key(text)) not in self.missing:
                    self.words[key] += count

    def finish(self, is_role: bool) -> Column:
        if self.column.type == "category" or self.column.categories is not None:
            return self._category(is_role, declared=True)
        if not self.number_cells and not self.words:
            if is_role:
                raise InputError(f"The column {self.column.name!r} is empty. Choose another.")
            return self._ignored("empty")
        if is_role:
            if self.number_texts > MOST_NUMERIC_LEVELS and self._mostly_numbers():
                raise continuous(self.column.name)
            return self._category(is_role)
        if self.column.type == "number" or self._mostly_numbers():
            return self._number()
        if self.number_cells >= FEWEST_ROWS:
            self.notices.private.append(
                f"{self._first_word()} is text among numbers, so the column is not read as "
                "numbers. If such text means that a value is unknown, name it with --missing."
            )
        return self._category(is_role)

    def _mostly_numbers(self) -> bool:
        """Numbers with some stray cells, as against categories of which some are numbers."""
        if not self.words or not self.number_cells:
            return not self.words
        if self.number_texts <= MOST_NUMERIC_LEVELS and len(self.words) > 1:
            return self.words.total() < 0.05 * self.number_cells
        if len(self.words) == 1 and self.number_texts > 2:
            return True
        return self.number_cells > self.words.total()

    def _first_word(self) -> str:
        for table in self.tables:
            stray = np.array([key in self.words for key in table[self.column.name].value_keys()])
            if stray.any():
                return table.first(self.column.name, stray)
        raise AssertionError("called without a word")

    def _number(self) -> Column:
        markers = self.column.missing
        if len(self.words) == 1 and self.words.total() >= FEWEST_ROWS:
            # One word, again and again, is a marker. Missing has its own input, so nothing is lost.
            self.notices.private.append(
                f"{self._first_word()} is not a number. Its {self.words.total():,} cells count as "
                "missing; --missing says so without this warning."
            )
            markers = (*markers, *self.words)
        name, missing = self.column.name, self.missing | set(map(value_key, markers))
        values = np.concatenate([read_numbers(table, name, missing) for table in self.tables])
        values = np.sort(values[np.isfinite(values)])
        if not len(values):
            return self._ignored("empty")
        integer = bool((values == np.rint(values)).all())
        if self.column.type is None and integer and self._counts_rows(values):
            return self._ignored("looks like an identifier")
        skipped = min(max(FEWEST_ROWS - 1, len(values) // 2000), (len(values) - 1) // 2)
        low, high = _rounded_outward(values[skipped], values[-1 - skipped], integer)
        upper_quartile = values[3 * len(values) // 4]
        skewed = high - low > 50 and upper_quartile - low < (high - low) / 8
        found = {
            "min": low,
            "max": high,
            "integer": integer,
            "scale": "log" if skewed else "linear",
        }
        return self._with(
            **found | self.column.model_dump(include=set(found), exclude_defaults=True),
            type="number",
            missing=markers,
        )

    def _counts_rows(self, values: np.ndarray) -> bool:
        """Named like an identifier, or without the repeats that measurements would have."""
        distinct = 1 + np.count_nonzero(np.diff(values))
        if distinct > MOST_NUMERIC_LEVELS and _IDENTIFIER_NAME.search(self.column.name):
            return bool(distinct > len(values) / (4 * len(self.tables)))
        expected_repeats = len(values) ** 2 / (2 * (values[-1] - values[0] + 1))
        return bool(distinct == len(values) and expected_repeats > 10)

    def _category(self, is_role: bool, declared: bool = False) -> Column:
        if self.column.categories is not None:
            return self._with(type="category")
        spellings: Counter[str] = Counter()
        for cells in (table[self.column.name] for table in self.tables):
            spellings.update(dict(zip(cells.texts.to_pylist(), cells.counts.tolist(), strict=True)))
        counts: Counter[str] = Counter()
        written: dict[str, str] = {}  # the commonest spelling of each value
        for text, count in spellings.most_common():
            if (key := value_key(text)) not in self.missing:
                counts[key] += count
                written.setdefault(key, text)
        common = [key for key, count in counts.items() if count >= FEWEST_ROWS]
        rare_cells = counts.total() - sum(counts[key] for key in common)
        if not is_role and not declared:
            if sum(n for key, n in counts.items() if _DATE.match(key)) > counts.total() / 2:
                return self._ignored("dates or times")
            if rare_cells > counts.total() / 2 or (
                len(counts) > 100 and _IDENTIFIER_NAME.search(self.column.name)
            ):
                return self._ignored("looks like an identifier or free text")
        if len(common) > MOST_CATEGORIES or (is_role and rare_cells > counts.total() / 2):
            raise InputError(
                f"The column {self.column.name!r} has {len(counts):,} different values. The limit "
                f"is {MOST_CATEGORIES:,} categories, and classes and groups need {FEWEST_ROWS} "
                "rows each. Merge values, add rows, or do without it (--drop)."
            )
        if is_role and rare_cells:
            rare = listing(written[key] for key in counts if counts[key] < FEWEST_ROWS)
            self.notices.private.append(
                f"Column {self.column.name!r}: {rare} have fewer than {FEWEST_ROWS} rows each and "
                "are pooled as '(other)'. Check them for typing errors."
            )
        categories = sorted((written[key] for key in common), key=sort_key)
        return self._with(type="category", categories=categories, pooled=rare_cells > 0)

    def _ignored(self, reason: str) -> Column:
        return Column(name=self.column.name, type="ignore", reason=reason)

    def _with(self, **found: Any) -> Column:
        try:
            return Column(**self.column.model_dump() | found)
        except ValueError as error:
            raise InputError(
                f"The schema's bound for {self.column.name!r} lies beyond the data. "
                "Give both its min and its max."
            ) from error


def _rounded_outward(low: float, high: float, integer: bool) -> tuple[float, float]:
    """Bounds with about two digits of the span, which single out nobody."""
    step = 10.0 ** math.floor(math.log10(high - low or abs(high) or 1) - 0.5)
    step = max(step, 1.0) if integer else step
    low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    return float(f"{low:.12g}"), float(f"{max(high, low + step):.12g}")
