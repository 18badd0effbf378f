"""Draft what a schema leaves open from the rows themselves. None of this is covered by ε."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from secure_dbfed.data import appearance
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.numbers import number_like, read_numbers
from secure_dbfed.data.roles import MOST_NUMERIC_LEVELS, continuous
from secure_dbfed.data.schema import (
    FEWEST_ROWS,
    MOST_CATEGORIES,
    MOST_CLASSES,
    POOLED,
    Column,
    Schema,
)
from secure_dbfed.data.spelling import sort_key, value_key
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError, listing


def complete(schema: Schema, tables: Sequence[Table], notices: Notices) -> Schema:
    """Fill in every column that lacks its type, bounds or categories."""
    roles = {schema.column(name).name for name in schema.roles}
    binned = [c for c in schema.columns if c.cuts and c.name in roles]
    open_ = [c for c in schema.columns if not c.complete and c not in binned]
    if schema.public:
        if open_:
            raise InputError(
                f"The schema is declared public, but {listing(c.name for c in open_)} lack a type, "
                "bounds or categories, which would be read from private rows. Complete them."
            )
        return schema
    drafts = [_Draft(c, schema, tables, notices, c.name in roles) for c in (*binned, *open_)]
    drafted = [draft.finish() for draft in drafts]
    _tell_markers(drafts, notices)
    if ignored := [f"{c.name!r} ({c.reason})" for c in drafted if c.type == "ignore"]:
        notices.warnings.append(
            f"Columns left out: {', '.join(ignored)}. To use one, give it a type in a schema."
        )
    return schema.replacing(*drafted)


def _tell_markers(drafts: Sequence["_Draft"], notices: Notices) -> None:
    by_marker = defaultdict(list)
    for draft in drafts:
        if draft.marker:
            by_marker[draft.marker].append(draft)
    for first, *others in by_marker.values():
        also = f", as do those of {listing(d.column.name for d in others)}" if others else ""
        notices.private.append(
            f"{first.first_word()} is not a number. Its {first.words.total():,} cells count as "
            f"missing{also}. --missing says so without this warning."
        )


class _Draft:
    def __init__(
        self,
        column: Column,
        schema: Schema,
        tables: Sequence[Table],
        notices: Notices,
        is_role: bool,
    ) -> None:
        self.column, self.tables, self.notices, self.is_role = column, tables, notices, is_role
        self.is_target = column.name == schema.target
        self.missing = schema.missing_keys(column)
        self.marker: str | None = None
        self.number_cells = self.number_texts = 0
        self.words: Counter[str] = Counter()  # cells that are neither numbers nor missing, by key
        for cells in (table[column.name] for table in tables):
            numeric, counts = number_like(cells), cells.counts
            self.number_cells += int(counts[numeric].sum())
            self.number_texts = max(self.number_texts, int(numeric.sum()))
            texts = cells.texts.filter(~numeric).to_pylist()
            for text, count in zip(texts, counts[~numeric].tolist(), strict=True):
                if (key := value_key(text)) not in self.missing:
                    self.words[key] += count

    def finish(self) -> Column:
        column = self.column
        if self.is_role and column.cuts:
            # "200000+" is a value, and leaving its rows out would bias the classes.
            is_value = any(map(str.isdigit, "".join(self.words)))
            return self._with(missing=column.missing if is_value else self._markers())
        if column.type == "category" or column.categories is not None:
            return self._category(declared=True)
        if not self.number_cells and not self.words:
            if self.is_role:
                raise InputError(f"The column {column.name!r} is empty. Choose another.")
            return self._ignored("empty")
        if self.is_role:
            return self._role()
        if column.type == "number" or column.min is not None or column.max is not None:
            return self._number()
        distinct, rows = max((len(t[column.name].texts), len(t)) for t in self.tables)
        if appearance.named_as_identifier(column.name, distinct, rows):
            return self._ignored("looks like an identifier")
        if self._mostly_numbers():
            return self._number()
        if self.number_cells >= FEWEST_ROWS or appearance.have_units(self.words):
            self.notices.private.append(
                f"{self.first_word()} is not a number, so the column is not read as numbers. "
                "Remove any units, and name text that means unknown with --missing."
            )
        return self._category()

    def first_word(self) -> str:
        return self._first(self.words)

    def _first(self, keys: Container[str]) -> str:
        for table in self.tables:
            marked = np.array([key in keys for key in table[self.column.name].value_keys()])
            if marked.any():
                return table.first(self.column.name, marked)
        raise AssertionError("no cell holds one of the keys")

    def _mostly_numbers(self) -> bool:
        """Numbers with some stray cells, as against categories of which some are numbers."""
        if not self.words or not self.number_cells:
            return not self.words
        if self.number_texts <= MOST_NUMERIC_LEVELS and len(self.words) > 1:
            return self.words.total() < 0.05 * self.number_cells
        if len(self.words) == 1 and self.number_texts > 2:
            return True
        return self.number_cells > self.words.total()

    def _role(self) -> Column:
        name = self.column.name
        if self._mostly_numbers():
            if self.number_texts > MOST_NUMERIC_LEVELS:
                if not self._numbers_classes():
                    raise continuous(name)
                self.notices.private.append(
                    f"Each number in {name!r} is a class. If it is an amount, cut it with --bins."
                )
            if self.words and self.words.total() < FEWEST_ROWS:
                for table in self.tables:
                    read_numbers(table, name, self.missing)  # refuses the first stray cell
        return self._category()

    def _numbers_classes(self) -> bool:
        """Whether the target runs 0, 1, 2 and so on without a gap or a rare value."""
        if not self.is_target or self.number_texts > MOST_CLASSES:
            return False
        counts = self._counts()
        runs = ({str(n + first) for n in range(len(counts))} for first in (0, 1))
        return set(counts) in runs and min(counts.values()) >= FEWEST_ROWS

    def _markers(self) -> tuple[str, ...]:
        """One word among numbers, again and again, means unknown."""
        if len(self.words) == 1 and self.words.total() >= FEWEST_ROWS and self.number_cells:
            [self.marker] = self.words
            return (*self.column.missing, self.marker)
        return self.column.missing

    def _number(self) -> Column:
        name, markers = self.column.name, self._markers()
        missing = self.missing | set(map(value_key, markers))
        values = np.concatenate([read_numbers(table, name, missing) for table in self.tables])
        values = np.sort(values[np.isfinite(values)])
        if len(values) < 2 * FEWEST_ROWS:  # any bound would be somebody's value
            return self._ignored("nearly empty")
        integer = bool((values == np.rint(values)).all())
        if self.column.type is None and integer and appearance.counts_rows(values):
            return self._ignored("looks like an identifier")
        skipped = max(FEWEST_ROWS - 1, len(values) // 2000)
        low, high = _rounded_outward(values[skipped], values[-1 - skipped], integer)
        upper_quartile = values[3 * len(values) // 4]
        skewed = high - low > 50 and upper_quartile - low < (high - low) / 8
        found = {
            "min": low,
            "max": high,
            "integer": integer,
            "scale": "log" if skewed else "linear",
        }
        stated = self.column.model_dump(include=set(found), exclude_unset=True, exclude_none=True)
        return self._with(**found | stated, type="number", missing=markers)

    def _counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for table in self.tables:
            counts.update(table[self.column.name].key_counts(self.missing))
        return counts

    def _category(self, declared: bool = False) -> Column:
        if self.column.categories is not None:
            return self._with(type="category")
        name = self.column.name
        counts = self._counts() if self.number_cells else self.words
        common = {key for key, count in counts.items() if count >= FEWEST_ROWS} - {POOLED}
        rare_cells = counts.total() - sum(counts[key] for key in common)
        mostly_rare = rare_cells > counts.total() / 2
        if not self.is_role and not declared:
            if appearance.are_dates(counts):
                return self._ignored("dates or times")
            if mostly_rare:
                return self._ignored("looks like an identifier or free text")
        if len(common) > MOST_CATEGORIES:
            raise InputError(
                f"The column {name!r} has {len(counts):,} different values, and the limit is "
                f"{MOST_CATEGORIES:,} categories. Merge values, or do without it (--drop)."
            )
        if self.is_role and (mostly_rare or (self.is_target and rare_cells and len(common) < 2)):
            raise InputError(
                f"The column {name!r} has {len(counts):,} different value(s), of which "
                f"{len(common):,} have the {FEWEST_ROWS} rows that a class or a group needs. Add "
                "rows, choose another column, or list its categories in a schema."
            )
        if self.is_role and rare_cells:
            self.notices.private.append(
                f"{self._first(counts.keys() - common)} is rare. Values with fewer than "
                f"{FEWEST_ROWS} rows ({rare_cells:,} cell(s) here) are pooled as {POOLED!r}. "
                "Check them for typing errors."
            )
        categories = sorted(self._spellings(common), key=sort_key)
        return self._with(type="category", categories=categories, pooled=rare_cells > 0)

    def _spellings(self, keys: set[str]) -> list[str]:
        """The commonest spelling of each value, but 1 rather than 1.0."""
        counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for cells in (table[self.column.name] for table in self.tables):
            for text, count in zip(cells.texts.to_pylist(), cells.counts.tolist(), strict=True):
                if (key := value_key(text)) in keys:
                    counts[key][text] += count
        return [
            key if key.isdecimal() and seen[key] else seen.most_common(1)[0][0]
            for key, seen in counts.items()
        ]

    def _ignored(self, reason: str) -> Column:
        self.marker = None
        return Column(name=self.column.name, type="ignore", reason=reason)

    def _with(self, **found: Any) -> Column:
        try:
            return Column(**self.column.model_dump(exclude_none=True) | found)
        except ValueError as error:
            raise InputError(
                f"The schema's bound for {self.column.name!r} lies beyond the data. "
                "Give both its min and its max."
            ) from error


def _rounded_outward(low: float, high: float, integer: bool) -> tuple[float, float]:
    """Bounds with about two digits of the span, which single out nobody."""
    step = 10.0 ** math.floor(math.log10(max(high - low or abs(high) or 1, 1e-300)) - 0.5)
    step = max(step, 1.0) if integer else step
    low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    low, high = float(f"{low:.15g}"), float(f"{max(high, low + step):.15g}")
    return low, high if high > low else low + abs(low) * 1e-12  # a span too small for 15 digits
