"""Draft what a schema leaves open, from noised histograms alone, so that ε covers it."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from secure_dbfed.core.cell_queries import DATES, TEXTS, Bins, Extremes, Magnitudes, Values
from secure_dbfed.core.cells import Noised, PrivateCells
from secure_dbfed.data import roles
from secure_dbfed.data.appearance import are_far_codes, as_marker, kind_of_text, named_as_identifier
from secure_dbfed.data.coverage import rounded_share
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
from secure_dbfed.data.numbers import number_like
from secure_dbfed.data.schema import (
    MOST_CATEGORIES,
    MOST_GROUPS,
    POOLED,
    Column,
    PrivateDraft,
    Schema,
    require_shareable,
)
from secure_dbfed.data.spelling import code_key, sort_key, value_key
from secure_dbfed.data.table import Cells
from secure_dbfed.data.trimming import most_categories
from secure_dbfed.errors import InputError, listing
from secure_dbfed.notices import Code
from secure_dbfed.stages.ranges import (
    CALENDAR,
    CLEAR,
    SURE,
    Range,
    far_octaves,
    rough_range,
    shared_range,
)

_FOR_ROLES = 0.35  # of the allowance: a lost class or group costs more than a lost input
# Against one look at a number's bins. Some numbers need more looks, and a threshold stands high.
_NUMBER_WEIGHT, _TEXT_WEIGHT = 1.4, 3
_FEWEST_ALIKE, _MOST_APART = 50, 200  # columns
_ZOOMS = 3
_IDENTIFIER = "looks like an identifier"
_TOO_RARE = "no value is common enough to show through the noise"


def share_of(schema: Schema, epsilon: float, units: float) -> float:
    """The share of a run's 1/σ² that the draft takes. `units` is a noised count."""
    if not (columns := len(_open(schema))):
        return 0.0
    # The noise in a histogram against its rows. The root balances the draft against training.
    noisiness = math.sqrt(min(columns, _MOST_APART)) / (epsilon * max(units, 1))
    return round(min(max(0.9 * noisiness**0.25, 0.02), 0.3), 3)


def draft_privately(
    schema: Schema, cells: PrivateCells, units: float, notices: Notices, *, alone: bool = True
) -> Schema:
    """Complete the schema. It and the notices follow from releases and the noised `units` alone.

    A draft that is not `alone` may lack classes or groups, which other sites' drafts can add.
    """
    declared = as_declared(schema)
    if not _open(schema):
        return declared
    require_shareable(schema)
    drafted = _Draft(declared, cells, max(units, 1), notices, alone).finish()
    # An earlier draft keeps its record, since a run's own cost is in its plan.
    cost = schema.private_draft or PrivateDraft(
        unit=cells.unit, noise_multiplier=cells.allowance**-0.5, threshold_delta=cells.delta
    )
    return drafted.model_copy(update={"private_draft": cost}).with_roles_settled()


def as_declared(schema: Schema) -> Schema:
    """A schema of which `share_of` is 0, ready for use without a look at any row."""
    schema.require_complete_if_public()
    return _typed(schema).with_roles_settled()


def _typed(schema: Schema) -> Schema:
    """With the types that follow from what else is stated."""

    def typed(column: Column) -> Column:
        is_number = column.cuts or column.min is not None or column.max is not None
        implied = "category" if column.categories is not None else "number" if is_number else None
        return column.model_copy(update={"type": implied}) if implied else column

    return schema.replacing(*(typed(column) for column in schema.columns if column.type is None))


def _open(schema: Schema) -> list[Column]:
    return [] if schema.public else _typed(schema).open_columns


class _Draft:
    """Magnitudes tell numbers from text. Bins then narrow numbers, and a threshold lists text."""

    def __init__(
        self, schema: Schema, cells: PrivateCells, units: float, notices: Notices, alone: bool
    ) -> None:
        self.schema, self.cells, self.units, self.notices = schema, cells, units, notices
        self.alone = alone
        self.open = {column.name: column for column in schema.open_columns}
        self.roles = [c.name for c in map(schema.column, schema.roles) if c.name in self.open]
        self.inputs = [name for name in self.open if name not in self.roles]
        self.ranges: dict[str, Range] = {}
        self.numbers: dict[str, float] = defaultdict(float)  # how many cells are numbers
        self.missing: dict[str, float] = defaultdict(float)  # and how many are missing
        self.texts = [name for name in self.inputs if self.open[name].type == "category"]
        self.categorical: set[str] = set()  # any numbers in these are names, such as codes
        self.to_narrow: list[str] = []
        self.alike: set[str] = set()
        self.values: dict[str, Counter[str]] = {}
        self.ignored: dict[str, str] = {}
        self.far_codes: dict[str, list[str]] = {}
        self.ticked: set[str] = set()
        self.unspent_delta = 1.0

    def finish(self) -> Schema:
        if self.roles:
            share, delta_share = (_FOR_ROLES, 0.5) if self.inputs else (0.9, 1.0)
            self._list(self.roles, share, delta_share)
        self._share_ranges()
        self._survey()
        roles_ = [self._role(name) for name in self.roles]
        self._narrow()
        if self.texts:
            self._list(self.texts, self.cells.unspent, self.unspent_delta)
        schema = self._within_limits(self.schema.replacing(*roles_, *map(self._input, self.inputs)))
        self._tell(schema)
        return schema

    def _list(self, names: Sequence[str], share: float, delta_share: float) -> None:
        found = self.cells.common_values(Values(self.schema, tuple(names)), share, delta_share)
        self.unspent_delta -= delta_share
        for name, counts in found.counts.items():  # a label is the same however it was saved
            if (column := self.open[name]).merge:
                counts = sum((Counter({column.merged(t): n}) for t, n in counts.items()), Counter())
            self.values[name] = _merged(counts, value_key if name in self.roles else code_key)

    def _learn(self, name: str, **found: Any) -> None:
        """Later queries read the column's cells accordingly."""
        self.open[name] = self.open[name].model_copy(update=found)
        self.schema = self.schema.replacing(self.open[name])

    def _share_ranges(self) -> None:
        """Pixels and word counts are too many to be drafted one by one."""
        names = [name for name in self.inputs if self.open[name].type in (None, "number")]
        by_stem = defaultdict(list)
        for name in names:
            by_stem[re.sub(r"\d+", "0", name)].append(name)
        families = [family for family in by_stem.values() if len(family) >= _FEWEST_ALIKE]
        rest = [n for family in by_stem.values() if len(family) < _FEWEST_ALIKE for n in family]
        if len(rest) > _MOST_APART and self._deviation(len(rest), 0.25) > self.units / 20:
            families.append(rest)
        for family in families:
            found = self.cells.histogram(Extremes(self.schema, tuple(family)), 0.25 / len(families))
            least, greatest = found.counts["least"], found.counts["greatest"]
            if shared := shared_range(least, greatest, self.units, found.deviation):
                self.ranges |= dict.fromkeys(family, shared)
                self.alike.update(family)

    def _survey(self) -> None:
        names = [n for n in self.open if n not in self.alike and n not in self.texts]
        if not names:
            return
        # On many rows, a rough look is enough.
        enough = (self._deviation(len(names), 1.0) / (self.units / 500)) ** 2
        share = min(max(enough, 0.1), 0.55 * self.cells.unspent)
        found = self.cells.histogram(Magnitudes(self.schema, tuple(names)), share)
        self._set_far_codes_apart(found)
        for name, counts in found.counts.items():
            rough, self.numbers[name] = rough_range(
                counts, self.units, found.deviation, is_input=name not in self.roles
            )
            self.missing[name] = counts["missing"] * (counts["missing"] > SURE * found.deviation)
            if rough:
                self.ranges[name] = rough
            if name not in self.roles:
                self._sort(name, counts, found.deviation)

    def _set_far_codes_apart(self, found: Noised) -> None:
        """A far-off magnitude that one value fills is a code. Its cells then count as missing."""
        texts = {n: max(own["word"], own["code"], own["ticks"]) for n, own in found.counts.items()}
        numbers = (name for name, count in texts.items() if count < SURE * found.deviation)
        inputs = (
            name for name in numbers if name in self.inputs and self.open[name].type != "date"
        )
        octaves = {name: far_octaves(found.counts[name], found.deviation) for name in inputs}
        rows = {n: sum(found.counts[n][key] for key in far) for n, far in octaves.items() if far}
        if not rows:
            return
        enough = (self._deviation(len(rows), 1.0) / (max(min(rows.values()), 1) / 20)) ** 2
        share = min(enough, self.cells.unspent * len(rows) / (len(rows) + len(found.counts)))
        self._list(list(rows), share, self.unspent_delta / 2)
        for name, count in rows.items():
            column, codes = self.open[name], Counter[float]()
            for text, own in self.values.pop(name).items():
                point, comma = (mark[0] for mark in Cells.from_list([text]).readings)
                value = float(comma if np.isnan(point) else point)
                is_open = (column.max if value > 0 else column.min) is None
                if is_open and any(0.5 < value / end <= 1 for end in octaves[name].values()):
                    codes[value] += own
            # What is no code will count as the nearest bound, which must not befall many rows.
            rest = count - codes.total()
            if codes and rest < min(count / 2, self.units / 5) and are_far_codes(list(codes)):
                self.far_codes[name] = list(map(as_marker, sorted(codes)))
                self._learn(name, missing=(*column.missing, *self.far_codes[name]))
                found.counts[name]["missing"] += count
            elif count < self.units / 5:  # in the range, they would squeeze all other values
                self.notices.add(
                    Code.NOISY_SCHEMA,
                    f"A few values of {name!r} lie far beyond the others, and count as the nearest "
                    "bound. If they are a code for unknown, name it with --missing.",
                )
            else:
                continue
            found.counts[name] |= dict.fromkeys(octaves[name], 0)

    def _sort(self, name: str, counts: Mapping[str, int], deviation: float) -> None:
        """Decide what else to ask of an input."""
        rough, numbers = self.ranges.get(name), self.numbers[name]
        bar = (SURE if rough else CLEAR) * deviation
        seen = {kind: counts[kind] * (counts[kind] > bar) for kind in TEXTS}
        dates = sum(seen[kind] for kind in (*DATES, "time"))
        text, kind = seen["word"] + seen["code"] + dates, self.open[name].type
        if kind == "date" or (kind is None and dates > (text + numbers) / 2):
            self._sort_dates(name, seen)
            return
        has_few_levels = rough and rough.integer and rough.span <= roles.MOST_NUMERIC_LEVELS
        if kind is None and seen["ticks"] and (not rough or rough.integer):
            self.ticked.add(name)
        # Numbers for which no cells are left are a spike of the noise in one of the empty keys.
        has_room = self.units - sum(seen.values()) > numbers / 2
        are_faint = not rough or (numbers < 2 * SURE * deviation and not has_room)
        # Among a few levels, as in 0, 1, 2 and >2, a common limit is one more level.
        are_levels = kind is None and seen["limit"] and (are_faint or has_few_levels)
        if are_levels or name in self.ticked:
            text += seen["limit"] + seen["ticks"]
            self.categorical.add(name)
        else:
            self.numbers[name] = numbers = numbers + seen["limit"] + seen["ticks"]
        if kind is None:
            distinct = round(min(rough.span, self.units)) if rough and rough.integer else 0
            if named_as_identifier(name, distinct, round(self.units)):
                self.ignored[name] = _IDENTIFIER
                return
            if seen["code"] or text > numbers * (0.05 if has_few_levels else 1):
                self.categorical.add(name)
        if text:
            self.texts.append(name)
        if rough and not rough.is_settled and text <= numbers:
            self.to_narrow.append(name)

    def _sort_dates(self, name: str, seen: Mapping[str, int]) -> None:
        day_first, dates = self.open[name].day_first, sum(seen[kind] for kind in DATES)
        if day_first is None and bool(seen["day first"]) != bool(seen["month first"]):
            day_first = bool(seen["day first"])
        if day_first is None and seen["either order"]:
            self.ignored[name] = NO_ORDER
        elif seen["time"] > dates:
            self.ignored[name] = UNREAD_DATES
        else:
            self._learn(name, type="date", day_first=day_first)
            self.ranges[name], self.numbers[name] = CALENDAR, dates
            self.to_narrow.append(name)
            self.texts += [name] * bool(seen["word"] + seen["code"])

    def _narrow(self) -> None:
        """Numbers that lie close together, such as years, take several looks."""
        names = self.to_narrow
        weight = _NUMBER_WEIGHT * len(names)
        each = self.cells.unspent / max(1, _TEXT_WEIGHT * len(self.texts) + weight)
        spare = each * weight  # what the looks leave goes to the text
        for _ in range(_ZOOMS):
            if not names:
                return
            share = min(each * len(names), 0.75 * spare)
            spare -= share
            deviation = self._deviation(len(names), share)
            edges = {name: self.ranges[name].edges(self.numbers[name], deviation) for name in names}
            found = self.cells.histogram(Bins(self.schema, tuple(names), edges), share)
            names = []
            for name, by_key in found.counts.items():
                counts = np.array([by_key[str(place)] for place in range(len(by_key))])
                wide = self.ranges[name]
                close = wide.narrowed(edges[name], counts, self.numbers[name], deviation)
                self.ranges[name] = close
                may_count_rows = self.open[name].type is None and name not in self.far_codes
                if may_count_rows and close.counts_rows(counts, self.units, deviation):
                    self.ignored[name] = _IDENTIFIER
                elif close.span < wide.span / 3 and not close.is_settled:
                    names.append(name)

    def _deviation(self, columns: int, share: float) -> float:
        return math.sqrt(columns / (share * self.cells.allowance))

    def _input(self, name: str) -> Column:
        if name in self.ignored:
            return Column(name=name, type="ignore", reason=self.ignored[name])
        column, values = self.open[name], self.values.get(name, Counter())
        words, numbers = _words(values), self.numbers[name]
        filled = min(numbers, self.units - self.missing[name]) / self.units
        if column.type == "date":
            if (span := self.ranges[name]) == CALENDAR:
                return Column(name=name, type="ignore", reason=_TOO_RARE)
            markers = [word for word in words if kind_of_text(value_key(word)) != "time"]
            column = with_dates(column, span.low, span.high, missing=(*column.missing, *markers))
            return _noting(column, filled=filled)
        listed_numbers = values.total() - sum(values[word] for word in words)
        # Amounts with a marker such as M99 repeat too seldom to be codes.
        are_amounts = numbers > self.units / 2 and listed_numbers < numbers / 5 and len(words) < 2
        are_amounts &= name not in self.ticked
        if name in self.ranges and (are_amounts or name not in self.categorical):
            column = _number(column, self.ranges[name], words)
            return column if name in self.alike else _noting(column, filled=filled)
        if values and column.type != "number":
            return self._category(name, MOST_CATEGORIES)
        return Column(name=name, type="ignore", reason=_TOO_RARE)

    def _category(self, name: str, most: int) -> Column:
        kept = sorted((text for text, _ in self.values[name].most_common(most)), key=sort_key)
        found = {"type": "category", "categories": kept, "pooled": True}
        column = with_found(self.open[name], **found)
        if name in self.roles:
            return column
        filled = self.units - self.missing[name]
        if self.open[name].type != "category":  # or its missing cells were never counted
            column = _noting(column, filled=filled / self.units)
        return _noting(column, known=sum(self.values[name][text] for text in kept) / max(filled, 1))

    def _role(self, name: str) -> Column:
        values, rough = self.values[name], self.ranges.get(name)
        is_target = name == self.schema.target
        if self.open[name].type != "category" and rough and not _words(values):
            keys = set(map(value_key, values))
            runs = ({str(n + first) for n in range(len(keys))} for first in (0, 1))
            if len(values) > roles.MOST_NUMERIC_LEVELS and not (is_target and keys in runs):
                raise roles.continuous(name)
            is_wide = not rough.integer or rough.span > 2 * roles.MOST_NUMERIC_LEVELS
            if is_wide and values.total() < 0.7 * self.numbers[name]:
                raise roles.continuous(name)
        label = self.schema.positive_label
        if (
            is_target
            and label
            and len(values) < 2
            and value_key(label) not in map(value_key, values)
        ):
            values[label] = 0
        if self.alone and len(values) < (2 if is_target else 1):
            raise InputError(_too_few(name, list(values), is_target))
        return self._category(name, MOST_CATEGORIES)

    def _within_limits(self, schema: Schema) -> Schema:
        """The rarest values join the others."""
        listed = [name for name in self.texts if schema.column(name).type == "category"]
        most = most_categories(schema, listed)
        schema = schema.replacing(*(self._category(name, most) for name in listed))
        sizes = {name: len(roles.levels(schema.column(name))) for name in schema.sensitive}
        drafted = [name for name in sizes if name in self.roles]
        while drafted and math.prod(sizes.values()) > MOST_GROUPS:
            if sizes[widest := max(drafted, key=sizes.__getitem__)] <= 2:
                break
            sizes[widest] -= 1
        return schema.replacing(*(self._category(name, sizes[name] - 1) for name in drafted))

    def _tell(self, schema: Schema) -> None:
        by_reason = defaultdict(list)
        for column in map(schema.column, self.inputs):
            if column.type == "ignore":
                by_reason[column.reason].append(column.name)
        if by_reason:
            told = "; ".join(f"{listing(names, 30)} ({why})" for why, names in by_reason.items())
            self.notices.add(
                Code.COLUMNS_LEFT_OUT,
                f"Columns left out: {told}. To use one, give it a type in a schema, with its "
                "categories or its min and max.",
            )
        tell_dates([c for c in map(schema.column, self.inputs) if c.type == "date"], self.notices)
        for name, codes in self.far_codes.items():
            tell_far_codes(name, codes, self.notices)
        for name in self.inputs:
            if name in self.ticked and schema.column(name).type == "category":
                tell_ticks(name, self.notices)
        labelled = self.units - self.missing[schema.target or ""]
        if schema.target in self.roles and self.values[schema.target].total() < 0.8 * labelled:
            self.notices.add(
                Code.NOISY_SCHEMA,
                f"Only the classes {listing(self.values[schema.target])} showed through the noise. "
                "Rows of any other are left out. To keep those, list the classes in a schema.",
            )
        if self._deviation(len(self.open) - len(self.alike), 0.25) > self.units / 50:
            self.notices.add(
                Code.NOISY_SCHEMA,
                "At this ε the rows are few for drafting a schema, so bounds are rough and rarer "
                "values are pooled. Declaring a schema with --schema would get accuracy back.",
            )


def _noting(column: Column, **shares: float) -> Column:
    """`predict` then knows how many empty or unlisted cells are ordinary."""
    found = {key: rounded_share(v) for key, v in shares.items() if getattr(column, key) is None}
    return with_found(column, **found)


def _merged(counts: Mapping[str, int], key_of: Callable[[str], str]) -> Counter[str]:
    """Each value under the commonest of its released spellings."""
    spellings: dict[str, str] = {}
    merged: Counter[str] = Counter()
    for text, count in Counter(counts).most_common():
        if (key := key_of(text)) != POOLED:
            merged[spellings.setdefault(key, text)] += count
    return merged


def _words(values: Counter[str]) -> list[str]:
    """Those that are neither numbers nor at a limit."""
    if not values:
        return []
    cells = Cells.from_list(list(values))
    return sorted(cells.texts.filter(~number_like(cells) & (cells.limits[0] == 0)).to_pylist())


def _number(column: Column, found: Range, markers: Sequence[str]) -> Column:
    low, high = rounded_outward(found.low, found.high, found.integer)
    facts: dict[str, Any] = {"min": low, "max": high, "integer": found.integer}
    facts["scale"] = "log" if found.log else "linear"
    facts |= column.model_dump(include=set(facts), exclude_unset=True, exclude_none=True)
    return with_found(column, **facts, type="number", missing=(*column.missing, *markers))


def _too_few(name: str, found: Sequence[str], is_target: bool) -> str:
    what = "classes" if is_target else "groups"
    seen = f"only {found[0]!r}" if found else "no value"
    label = "Name the other class with --positive-label, or list" if found else "List"
    return (
        f"In the column {name!r}, {seen} is common enough to show through the noise of this ε. "
        f"{label} the {what} as the column's categories in a schema, which costs no ε."
    )
