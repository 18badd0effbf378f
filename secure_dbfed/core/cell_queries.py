"""What may be asked of cells. A cell's key follows from that cell and the schema alone."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from secure_dbfed.data.appearance import kind_of_text
from secure_dbfed.data.dates import both_orders
from secure_dbfed.data.numbers import at_limits, each_by_itself, like_ticks
from secure_dbfed.data.quantities import cell_by_cell
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.spelling import value_key
from secure_dbfed.data.table import Table

Counts = dict[tuple[str, str], int]  # by column and key

# A number's octave is the power of two that its size rounds up to, with its sign. Zero has its own.
_POWERS = 2.0 ** np.arange(-40, 65)
OCTAVES = np.concatenate([-_POWERS[::-1], [0.0], _POWERS])
ZERO = len(_POWERS)
DATES = ("date", "day first", "month first", "either order")
TEXTS = ("missing", "word", "code", "time", "limit", "ticks", *DATES)
WHOLE, FRACTION = ([f"{kind} {end:g}" for end in OCTAVES] for kind in ("whole", "fraction"))
_KEYS = [*WHOLE, *FRACTION, *TEXTS]
_PLACE = {kind: _KEYS.index(kind) for kind in TEXTS}


class Units:
    """How many rows there are, or people."""

    names = ("units",)
    sensitivity = 1.0

    def count(self, tables: Sequence[Table]) -> Counts:
        return {("units", "all"): sum(map(len, tables))}


@dataclass(frozen=True)
class _EachColumn:
    """A row counts at most once in each column."""

    schema: Schema
    names: tuple[str, ...]

    @property
    def sensitivity(self) -> float:
        return math.sqrt(len(self.names))


class Magnitudes(_EachColumn):
    """Numbers by their octave and whether they are whole, and other cells by their kind."""

    def count(self, tables: Sequence[Table]) -> Counts:
        counts: Counts = {}
        for name in self.names:
            places = [_kinds(table, self.schema, name)[table[name].codes] for table in tables]
            counts |= _tally(name, _KEYS, np.concatenate(places))
        return counts


@dataclass(frozen=True)
class Extremes:
    """The magnitudes of each row's least and greatest number, over however many columns."""

    schema: Schema
    columns: tuple[str, ...]
    names = ("least", "greatest")
    sensitivity = math.sqrt(2)

    def count(self, tables: Sequence[Table]) -> Counts:
        least = greatest = np.full(sum(map(len, tables)), np.nan)
        for name in self.columns:
            numbers = _numbers(tables, self.schema, name)
            least, greatest = np.fmin(least, numbers), np.fmax(greatest, numbers)
        return _tally("least", _KEYS, _places(least)) | _tally("greatest", _KEYS, _places(greatest))


@dataclass(frozen=True)
class Bins(_EachColumn):
    """Numbers or dates between given edges. The outer bins take all that lies beyond them."""

    edges: Mapping[str, np.ndarray]

    def count(self, tables: Sequence[Table]) -> Counts:
        counts: Counts = {}
        for name in self.names:
            numbers, inner = _numbers(tables, self.schema, name), self.edges[name][1:-1]
            places = np.searchsorted(inner, numbers[~np.isnan(numbers)])
            counts |= _tally(name, [str(place) for place in range(len(inner) + 1)], places)
        return counts


class Values(_EachColumn):
    """Cells as they are spelled, since a spelling too must be common to come out."""

    def count(self, tables: Sequence[Table]) -> Counts:
        counts: Counter[tuple[str, str]] = Counter()
        for name in self.names:
            missing = _missing(self.schema, name)
            for cells in (table[name] for table in tables):
                for text, count in zip(cells.texts.to_pylist(), cells.counts.tolist(), strict=True):
                    if count and value_key(text) not in missing:
                        # One empty cell makes a data frame write every 1 as 1.0.
                        counts[name, re.sub(r"^(-?\d+)\.0$", r"\1", text)] += count
        return counts


def _missing(schema: Schema, name: str) -> set[str]:
    return schema.missing_keys(schema.column(name))


def _numbers(tables: Sequence[Table], schema: Schema, name: str) -> np.ndarray:
    return np.concatenate([cell_by_cell(table, schema, schema.column(name)) for table in tables])


def _kinds(table: Table, schema: Schema, name: str) -> np.ndarray:
    """Each distinct text's one place among the keys of magnitudes."""
    cells, missing = table[name], _missing(schema, name)
    numbers = each_by_itself(table, name, missing)
    places, others = _places(numbers), np.flatnonzero(np.isnan(numbers))
    keys = map(value_key, cells.texts.take(others).to_pylist())
    places[others] = [_PLACE["missing" if key in missing else kind_of_text(key)] for key in keys]
    places[at_limits(cells, missing) != 0] = _PLACE["limit"]
    places[like_ticks(table, name) & (places != _PLACE["missing"])] = _PLACE["ticks"]
    if (is_dated := (places == _PLACE["time"]) | (schema.column(name).type == "date")).any():
        days, absent = both_orders(table, name, missing)
        by_day, by_month = ~np.isnan(days)
        cases = absent, days[0] == days[1], by_day & ~by_month, by_month & ~by_day, by_day
        dated = np.select(cases, [_PLACE[kind] for kind in ("missing", *DATES)], places)
        places = np.where(is_dated, dated, places)
    return places


def _places(numbers: np.ndarray) -> np.ndarray:
    """Among the keys of magnitudes."""
    steps = 1 + np.searchsorted(_POWERS[:-1], np.abs(numbers))
    places = ZERO + np.sign(numbers) * steps + len(OCTAVES) * (numbers != np.rint(numbers))
    return np.where(np.isnan(numbers), _PLACE["missing"], places).astype(np.int64)


def _tally(name: str, keys: Sequence[str], places: np.ndarray) -> Counts:
    counts = np.bincount(places, minlength=len(keys)).tolist()
    return {(name, key): count for key, count in zip(keys, counts, strict=True)}
