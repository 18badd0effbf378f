"""Draft what a schema leaves open from the rows themselves. None of this is covered by ε."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from secure_dbfed.data import appearance
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.faults import Faults
from secure_dbfed.data.numbers import number_like, read_numbers
from secure_dbfed.data.people import REPEATS, most_rows_of_one
from secure_dbfed.data.roles import MOST_NUMERIC_LEVELS, continuous, most_stray_labels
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
from secure_dbfed.data.trimming import commonest, most_categories
from secure_dbfed.errors import InputError, listing
from secure_dbfed.notices import Code

_AS_CODES = (
    ' If the column holds codes, give it type = "category" in a schema: `secure-dbfed schema` '
    "drafts one for --schema."
)


def complete(schema: Schema, tables: Sequence[Table], notices: Notices, faults: Faults) -> Schema:
    """Fill in every column that lacks its type, bounds or categories."""
    roles = {schema.column(name).name for name in schema.roles}
    binned = [c for c in schema.columns if c.cuts and c.name in roles]
    open_ = schema.open_columns
    schema.require_complete_if_public()
    if schema.public or (schema.private_draft and not open_):
        return schema.with_roles_settled()
    drafts = [_Draft(c, schema, tables, notices, faults) for c in (*binned, *open_)]
    drafted = [draft.finish() for draft in drafts]
    inputs = [draft for draft in drafts if draft.common and not draft.is_role]
    schema = schema.replacing(*drafted).with_roles_settled()
    if drafts:
        schema = schema.model_copy(update={"public": False, "private_draft": None})
    most = most_categories(schema, {draft.column.name for draft in inputs})
    if wide := [draft for draft in inputs if len(draft.common) > most]:
        schema = schema.replacing(*(draft.keeping(most) for draft in wide))
        notices.private.append(
            f"To stay within the limits, only the {most:,} commonest values of "
            f"{listing(draft.column.name for draft in wide)} are kept. The rest share one category."
        )
    _tell_markers(drafts, notices)
    pairs = zip(drafts, drafted, strict=True)
    if constant := [c.name for draft, c in pairs if c.type != "ignore" and draft.is_constant()]:
        notices.private.append(
            f"Constant columns teach the model nothing: {listing(constant, 30)}. Check the export, "
            "or leave them out with --drop."
        )
    if ignored := [f"{c.name!r} ({c.reason})" for c in drafted if c.reason not in (None, REPEATS)]:
        notices.add(
            Code.COLUMNS_LEFT_OUT,
            f"Columns left out: {', '.join(ignored)}. To use one, give it a type in a schema, and "
            "a number also its min and max.",
        )
    return schema


def _tell_markers(drafts: Sequence["_Draft"], notices: Notices) -> None:
    by_marker = defaultdict(list)
    for draft in drafts:
        if draft.marker:
            by_marker[draft.marker].append(draft)
    for first, *others in by_marker.values():
        also = f", as do those of {listing(d.column.name for d in others)}" if others else ""
        notices.private.append(
            f"{first.first_word()} is {'too large' if first.large_cells else 'not a number'}. Its "
            f"{first.words.total():,} cells count as missing{also}. --missing says so without this "
            "warning."
        )


class _Draft:
    def __init__(
        self,
        column: Column,
        schema: Schema,
        tables: Sequence[Table],
        notices: Notices,
        faults: Faults,
    ) -> None:
        self.column, self.notices, self.faults = column, notices, faults
        self.tables = [table for table in tables if column.name in table]
        self.is_role = any(schema.column(name).name == column.name for name in schema.roles)
        self.is_target = column.name == schema.target
        self.missing = schema.missing_keys(column)
        self.marker: str | None = None
        self.number_cells = self.number_texts = self.large_cells = 0
        self.counts: Counter[str] = Counter()  # of a category's values, by key
        self.common: set[str] = set()  # the keys with enough rows to be written down
        self.words: Counter[str] = Counter()  # cells that are neither numbers nor missing, by key
        for cells in (table[column.name] for table in self.tables):
            numeric, counts = number_like(cells), cells.counts
            self.number_cells += int(counts[numeric].sum())
            self.number_texts = max(self.number_texts, int(numeric.sum()))
            texts, large = cells.texts.filter(~numeric).to_pylist(), cells.too_large[~numeric]
            for text, count, is_large in zip(texts, counts[~numeric].tolist(), large, strict=True):
                if (key := value_key(text)) not in self.missing:
                    self.words[key] += count
                    self.large_cells += count if is_large else 0

    def finish(self) -> Column:
        """A column with a tolerated fault stays as open as it was."""
        with self.faults.checking():
            return self._decide()
        self.marker = None
        return self.column

    def is_constant(self) -> bool:
        """Whether an input has the same value in every row of every file."""
        columns = [table[self.column.name] for table in self.tables]
        if self.is_role or any(len(cells.texts) > MOST_NUMERIC_LEVELS for cells in columns):
            return False
        return len({key for cells in columns for key in cells.value_keys()}) == 1

    def keeping(self, most: int) -> Column:
        """As a category with its `most` commonest values."""
        kept = commonest(self.common, self.counts, most)
        categories = sorted(self._spellings(kept), key=sort_key)
        return self._with(type="category", categories=categories, pooled=kept != set(self.counts))

    def _decide(self) -> Column:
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
        if most_rows_of_one(self.tables, column.name, self.missing):
            return self._ignored(REPEATS)
        if appearance.named_as_identifier(column.name, distinct, rows):
            return self._ignored("looks like an identifier")
        if self._has_codes():
            self.notices.private.append(
                f"{self.first_word()} looks like a code, so the column's numbers are read as codes "
                'too. If they are amounts, give it type = "number" in a schema.'
            )
            return self._category()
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

    def _has_codes(self) -> bool:
        """Whether numbers stand among codes, and are not amounts with a marker such as M99."""
        if len(self.words) == 1 and self.number_texts > MOST_NUMERIC_LEVELS:
            return False
        if len(self.words) < FEWEST_ROWS and self.number_cells < 2 * self.number_texts:
            return False
        return bool(self.number_cells) and appearance.are_codes(self.words)

    def _mostly_numbers(self) -> bool:
        """Numbers with some stray cells, as against categories of which some are numbers."""
        if self.large_cells > self.words.total() / 2:
            return True
        if not self.words or not self.number_cells:
            return not self.words
        if self.number_texts <= MOST_NUMERIC_LEVELS and len(self.words) > 1:
            return self.words.total() < 0.05 * self.number_cells
        if len(self.words) == 1 and self.number_texts > 2:
            return True
        return self.number_cells > self.words.total()

    def _role(self) -> Column:
        name = self.column.name
        if self._mostly_numbers() and not self._has_codes():
            if self.number_texts > MOST_NUMERIC_LEVELS:
                if not self._numbers_classes():
                    raise continuous(name)
                self.notices.private.append(
                    f"Each number in {name!r} is a class. If it is an amount, cut it with --bins."
                )
            if self.large_cells or 0 < self.words.total() < FEWEST_ROWS:
                for table in self.tables:
                    read_numbers(table, name, self.missing, _AS_CODES)  # refuses a stray cell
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
        markers = self._markers()
        missing = self.missing | set(map(value_key, markers))
        values = self._numbers(missing)
        values = np.sort(values[np.isfinite(values)])
        if len(values) < 2 * FEWEST_ROWS:  # any bound would be somebody's value
            return self._ignored("numbers too large" if self.large_cells else "nearly empty")
        integer = bool((values == np.rint(values)).all())
        if self.column.type is None and integer and appearance.counts_rows(values):
            return self._ignored("looks like an identifier")
        skipped = max(FEWEST_ROWS - 1, len(values) // 2000)
        low, high = rounded_outward(values[skipped], values[-1 - skipped], integer)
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

    def _numbers(self, missing: set[str]) -> np.ndarray:
        def read(missing: set[str]) -> np.ndarray:
            name = self.column.name
            return np.concatenate([read_numbers(t, name, missing, _AS_CODES) for t in self.tables])

        with self.faults.checking():
            return read(missing)
        return read(missing | set(self.words))  # the other cells still give a draft its bounds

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
            if mostly_rare and not appearance.have_common_codes(counts):
                return self._ignored("looks like an identifier or free text")
        if self.is_role and len(common) > MOST_CATEGORIES:
            raise InputError(
                f"The column {name!r} has {len(counts):,} different values, and the limit is "
                f"{MOST_CATEGORIES:,} categories. Merge values, or choose another column."
            )
        if self.is_role and (mostly_rare or (self.is_target and rare_cells and len(common) < 2)):
            raise InputError(
                f"The column {name!r} has {len(counts):,} different value(s), of which "
                f"{len(common):,} have the {FEWEST_ROWS} rows that a class or a group needs. Add "
                "rows, choose another column, or list its categories in a schema."
            )
        self.counts, self.common = counts, common
        column = self.keeping(MOST_CATEGORIES)
        are_strays = self.is_target and rare_cells < most_stray_labels(counts.total())
        if self.is_role and rare_cells:
            fate = "left out" if are_strays else f"pooled as {POOLED!r}"
            self.notices.private.append(
                f"{self._first(counts.keys() - common)} is rare. Values with fewer than "
                f"{FEWEST_ROWS} rows ({rare_cells:,} cell(s) here) are {fate}. "
                "Check them for typing errors."
            )
        if self.is_target and not declared:
            self._require_no_misspelt_class()
        return column.model_copy(update={"pooled": False}) if are_strays else column

    def _require_no_misspelt_class(self) -> None:
        """A slip that recurs would turn two classes into three."""
        ranked = [key for key, _ in self.counts.most_common() if key in self.common]
        main, others = ranked[:2], ranked[2:]
        meant = [get_close_matches(key, main, 1) for key in others]
        pairs = zip(others, meant, strict=True)
        if others and all(like and 50 * self.counts[k] < self.counts[like[0]] for k, like in pairs):
            raise InputError(
                f"{self._first(others[:1])} is rare, and looks like {meant[0][0]!r}. Correct its "
                "spelling, leave its rows out with --missing, or list the classes in a schema."
            )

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
        return with_found(self.column, **found)


def with_found(column: Column, **found: Any) -> Column:
    try:
        return Column(**column.model_dump(exclude_none=True) | found)
    except ValueError as error:
        raise InputError(
            f"The schema's bound for {column.name!r} lies beyond the data. "
            "Give both its min and its max."
        ) from error


def rounded_outward(low: float, high: float, integer: bool) -> tuple[float, float]:
    """Bounds with about two digits of the span, which single out nobody."""
    step = 10.0 ** math.floor(math.log10(max(high - low or abs(high) or 1, 1e-300)) - 0.5)
    step = max(step, 1.0) if integer else step
    low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    low, high = float(f"{low:.15g}"), float(f"{max(high, low + step):.15g}")
    return low, high if high > low else low + abs(low) * 1e-12  # a span too small for 15 digits
