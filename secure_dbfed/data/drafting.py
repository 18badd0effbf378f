"""Draft what a schema leaves open from the rows themselves. None of this is covered by ε."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from secure_dbfed.data import appearance
from secure_dbfed.data.dates import both_orders, read_dates
from secure_dbfed.data.drafted import (
    NO_ORDER,
    UNREAD_DATES,
    rounded_outward,
    tell_dates,
    tell_far_codes,
    tell_ticks,
    with_dates,
    with_found,
)
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.faults import Faults
from secure_dbfed.data.numbers import (
    at_limits,
    has_padded_codes,
    like_ticks,
    number_like,
    read_numbers,
    told_apart_by_zeros,
)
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
from secure_dbfed.data.spelling import key_among, name_key, sort_key, value_key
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
    tell_dates([c for c in drafted if c.type == "date" and c.complete], notices)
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
            f"{first.first_marker()} is {'too large' if first.large_cells else first.fault}. Its "
            f"{first.words[first.marker or '']:,} cells count as missing{also}. --missing says so "
            "without this warning."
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
        self.fault = "not a number"  # of the marker
        self.number_cells = self.number_texts = self.large_cells = 0
        self.limits: Counter[str] = Counter()  # cells such as <0.2, by key
        self.twins: set[str] = set()  # the keys of codes that only their zeros tell apart
        self.counts: Counter[str] = Counter()  # of a category's values, by key
        self.common: set[str] = set()  # the keys with enough rows to be written down
        self.words: Counter[str] = Counter()  # cells that are neither numbers nor missing, by key
        for cells in (table[column.name] for table in self.tables):
            numeric, counts = number_like(cells), cells.counts
            self.number_cells += int(counts[numeric].sum())
            self.number_texts = max(self.number_texts, int(numeric.sum()))
            if (is_limit := at_limits(cells, self.missing) != 0).any():
                self.limits += cells.select(np.flatnonzero(is_limit[cells.codes])).key_counts(set())
            texts, large = cells.texts.filter(~numeric).to_pylist(), cells.too_large[~numeric]
            for text, count, is_large in zip(texts, counts[~numeric].tolist(), large, strict=True):
                if (key := value_key(text)) not in self.missing:
                    self.words[key] += count
                    self.large_cells += count if is_large else 0
        # Among a few levels, as in 0, 1, 2 and >2, a common limit is one more level.
        is_level = self.number_texts <= MOST_NUMERIC_LEVELS and self.limits.total() >= FEWEST_ROWS
        self.has_levels = is_level and column.type is None and not column.cuts
        self.has_levels &= column.min is None and column.max is None
        if not self.has_levels and (self.number_cells or column.cuts or column.type == "number"):
            self.words -= self.limits
            self.number_cells += self.limits.total()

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
            # "over 200000" is a value, and leaving its rows out would bias the classes.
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
        if column.type == "date":
            return self._date()
        if column.type == "number" or column.min is not None or column.max is not None:
            return self._number()
        distinct, rows = max((len(t[column.name].texts), len(t)) for t in self.tables)
        if most_rows_of_one(self.tables, column.name, self.missing):
            return self._ignored(REPEATS)
        if appearance.named_as_identifier(column.name, distinct, rows):
            return self._ignored("looks like an identifier")
        if appearance.are_dates(self.words) and self.words.total() > self.number_cells:
            return self._date()
        if self.has_levels or any(name_key(column.name) in t.categorical for t in self.tables):
            return self._category()
        if self._lists_ticks():
            tell_ticks(column.name, self.notices)
            return self._category()
        if any(has_padded_codes(table[column.name]) for table in self.tables):
            self.notices.private.append(
                f"Numbers in the column {column.name!r} differ only by leading zeros, so they are "
                'read as codes. If they are amounts, give it type = "number" in a schema.'
            )
            return self._category()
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

    def first_marker(self) -> str:
        return self._first([self.marker or ""])

    def _first(self, keys: Container[str]) -> str:
        for table in self.tables:
            marked = np.array([key in keys for key in table[self.column.name].value_keys()])
            if marked.any():
                return table.first(self.column.name, marked)
        raise AssertionError("no cell holds one of the keys")

    def _lists_ticks(self) -> bool:
        """Decimals would not all rise from left to right, and some would begin with a zero."""
        lists = 0
        for table in self.tables:
            cells, listed = table[self.column.name], like_ticks(table, self.column.name)
            lists += int(cells.counts[listed].sum())
            if listed.any():
                others = map(value_key, cells.texts.filter(~listed).to_pylist())
                if any(re.search(r"\d[.,]\d", key) for key in others):
                    return False
        return lists >= FEWEST_ROWS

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
        values, codes = self._without_far_codes(values)
        if codes:
            tell_far_codes(self.column.name, codes, self.notices)
            markers, integer = (*markers, *codes), bool((values == np.rint(values)).all())
        low, high = rounded_outward(_inner(values)[0], _inner(values)[-1], integer)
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

    def _without_far_codes(self, values: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """A code would squeeze all the amounts into a corner of the range."""
        inner = _inner(values)
        low, high = appearance.amounts_among(inner)
        is_below = (values < low) & (inner[0] < low and self.column.min is None)
        is_far = is_below | ((values > high) & (inner[-1] > high and self.column.max is None))
        far, counts = np.unique(values[is_far], return_counts=True)
        codes = list(map(appearance.as_marker, far[counts >= FEWEST_ROWS]))
        if not codes or (~is_far).sum() < 2 * FEWEST_ROWS:
            return values, []
        return values[~is_far], codes

    def _date(self) -> Column:
        """Unless the schema asks for dates, a column that is in doubt is left out."""
        column, unread = self.column, Counter[str]()
        only = np.zeros(2, bool)  # whether some cell needs the day first, and the month
        is_ambiguous = False
        for table in self.tables:
            cells = table[column.name]
            days, absent = both_orders(table, column.name, self.missing)
            fits = ~np.isnan(days)
            only |= (fits & ~fits[::-1]).any(1)
            is_ambiguous |= bool((np.abs(days[0] - days[1]) > 0).any())
            rows = np.flatnonzero((~fits.any(0) & ~absent)[cells.codes])
            unread += cells.select(rows).key_counts(set())
        if len(unread) == 1 and unread.total() >= FEWEST_ROWS and not appearance.are_dates(unread):
            [self.marker], self.fault = unread, "not a date"
            self.words, unread = unread, Counter()
        if column.day_first is None and only.sum() == 1:
            column = column.model_copy(update={"day_first": bool(only[0])})
        if column.type is None and (unread or (is_ambiguous and column.day_first is None)):
            return self._ignored(UNREAD_DATES if unread else NO_ORDER)
        markers = (*column.missing, *filter(None, [self.marker]))
        missing = self.missing | set(map(value_key, markers))
        days = np.concatenate([read_dates(table, column, missing) for table in self.tables])
        if len(days := np.sort(days[np.isfinite(days)])) < 2 * FEWEST_ROWS:
            return self._ignored("nearly empty")
        return with_dates(column, *_inner(days)[[0, -1]], missing=markers)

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
            counts.update(table[self.column.name].key_counts(self.missing, self.twins))
        return counts

    def _category(self, declared: bool = False) -> Column:
        if self.column.categories is not None:
            return self._with(type="category")
        name = self.column.name
        if not self.is_role:  # a label is the same however it was saved
            self.twins = {key for table in self.tables for key in told_apart_by_zeros(table[name])}
        counts = self._counts() if self.number_cells else self.words
        common = {key for key, count in counts.items() if count >= FEWEST_ROWS} - {POOLED}
        common |= counts.keys() & map(value_key, self.column.spellings)  # these are to be merged
        rare_cells = counts.total() - sum(counts[key] for key in common)
        mostly_rare = rare_cells > counts.total() / 2
        if mostly_rare and not (self.is_role or declared or appearance.have_common_codes(counts)):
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
                if (key := key_among(text, self.twins)) in keys:
                    counts[key][text] += count
        endings = ("", ".0") if any(k.isdecimal() and counts[k][k] for k in counts) else ()
        return [
            key
            if key.isdecimal() and any(seen[key + ending] for ending in endings)
            else seen.most_common(1)[0][0]
            for key, seen in counts.items()
        ]

    def _ignored(self, reason: str) -> Column:
        self.marker = None
        return Column(name=self.column.name, type="ignore", reason=reason)

    def _with(self, **found: Any) -> Column:
        return with_found(self.column, **found)


def _inner(values: np.ndarray) -> np.ndarray:
    """Sorted values without the most extreme, which would single somebody out."""
    skipped = max(FEWEST_ROWS - 1, len(values) // 2000)
    return values[skipped : len(values) - skipped]
