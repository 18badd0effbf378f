"""The sums behind a cohort table: counts by column and class, then moments, then medians.

The counts say where each number lies. That centres its moments, and places the cuts that close in
on its medians.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from secure_dbfed.core.answers import Answer, Total
from secure_dbfed.core.column_sums import CellCounts, CellMoments
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.federation.stage import Exchange, SiteView, Stage, State
from secure_dbfed.stages import summaries
from secure_dbfed.stages.summaries import Bins, Noisy, Scale
from secure_dbfed.store.description import Cohort, Summary

SIZE, COUNTS, MOMENTS, MEDIANS = "cohort-size", "cohort-counts", "cohort-moments", "cohort-medians"

_BINS = 12
_BEYOND = np.array([0.5, 3.0])  # spans, for the values that a rough range leaves outside
_CLEAR, _UNSEEN = 3.0, 1.5  # deviations of noise
_LOPSIDED = 2
_CUTS, _EXACT_CUTS, _EXACT_LOOKS = 18, 16, 6
_EXACT_LIMIT = 1000.0  # reaches. No noise depends on it


@dataclass(frozen=True)
class Described:
    """A column of the table, as the schema has it."""

    name: str
    type: str
    levels: Sequence[str] = ()  # a quantity has none
    low: float = 0.0
    high: float = 1.0
    log: bool = False
    integer: bool = False

    @property
    def edges(self) -> np.ndarray:
        if self.levels:
            return np.arange(1, len(self.levels)) - 0.5
        span, steps = self.high - self.low, np.linspace(0, 1, _BINS + 1)
        inner = self.low + (np.expm1(steps * np.log1p(span)) if self.log else steps * span)
        inner[-1] = np.nextafter(self.high, np.inf)
        return np.concatenate([self.low - span * _BEYOND[::-1], inner, self.high + span * _BEYOND])


class DescribingCohort(Stage[list[Cohort]]):
    def __init__(self, columns: Sequence[Described], *, is_private: bool) -> None:
        """The first column is the target."""
        self._columns, self._is_private = columns, is_private
        self._numbers = [place for place, column in enumerate(columns) if not column.levels]
        shares = {SIZE: 0.06, COUNTS: 0.4}
        shares |= {MOMENTS: 0.3, MEDIANS: 0.12} if self._numbers else {}
        self.side_releases = [SideRelease(name, 1, share) for name, share in shares.items()]
        self._sizes: Noisy
        self._moments: Noisy
        self._looks: dict[int, list[Bins]] = {}  # by a column's place

    def closing(self) -> Sequence[Exchange]:
        def ask_size(site: SiteView) -> Answer:
            return site.ask(CellCounts(SIZE, {0: np.empty(0)}))

        def ask_moments(site: SiteView) -> Answer:
            scales = {place: self._scale(place)[:2] for place in self._numbers}
            return site.ask(CellMoments(MOMENTS, scales, 1 if self._is_private else _EXACT_LIMIT))

        def all_edges() -> dict[int, np.ndarray]:
            return {place: one.edges for place, one in enumerate(self._columns) if place}

        sums = [Exchange(SIZE, ask_size, self._keep_sizes), self._counting(COUNTS, 0, all_edges)]
        if self._numbers:
            looks = range(1 if self._is_private else _EXACT_LOOKS)
            sums.append(Exchange(MOMENTS, ask_moments, self._keep_moments))
            sums += [self._counting(MEDIANS, look, self._cuts) for look in looks]
        last = sums.pop()
        return [*sums, Exchange(last.name, last.contribute, partial(self._finish, last))]

    def _counting(
        self, name: str, index: int, edges: Callable[[], Mapping[int, np.ndarray]]
    ) -> Exchange:
        def keep(state: State, total: Total) -> None:
            counts, start = _noisy(total), 0
            for place, own in edges().items():
                cells = slice(start, start := start + len(own) + 2)
                found = Noisy(counts.values[:, cells], counts.variance)
                self._looks.setdefault(place, []).append(Bins(own, found))

        return Exchange(
            f"{name}-{index}", lambda site: site.ask(CellCounts(name, edges(), index)), keep
        )

    def _keep_sizes(self, state: State, total: Total) -> None:
        self._sizes = _noisy(total)

    def _keep_moments(self, state: State, total: Total) -> None:
        self._moments = _noisy(total)

    def _scale(self, place: int) -> Scale:
        """From about the median, as far as the range or any values that show beyond it."""
        column, first = self._columns[place], self._looks[place][0]
        counts, outer = first.counts.values[0, 1:], len(_BEYOND) + 1
        deviation = float(np.sqrt(first.counts.variance[0]))
        is_filled = counts > _CLEAR * deviation + summaries.ROUNDING
        is_filled[outer:-outer] = True
        lowest, highest = np.flatnonzero(is_filled)[[0, -1]]
        low, high = first.edges[[max(lowest - 1, 0), min(highest, len(first.edges) - 1)]]
        middle = np.interp(0, np.maximum.accumulate(first.balance(0)), first.edges)
        centre = float(np.clip(middle, column.low, column.high))
        below, above = float(centre - low), float(high - centre)
        tail = (above > _LOPSIDED * below) - (below > _LOPSIDED * above)
        falls_short = self._is_private and bool(is_filled[0] or is_filled[-1])
        return Scale(centre, max(below, above), falls_short, tail * _UNSEEN * deviation)

    def _cuts(self) -> dict[int, np.ndarray]:
        """Within the bounds on each cohort's median so far. Their number is public."""
        cohorts, found = len(self._sizes.values), {}
        count = max(2, _CUTS // cohorts) if self._is_private else _EXACT_CUTS
        for place in self._numbers:
            looks, cuts = self._looks[place], []
            for cohort in range(cohorts):
                # Cohorts often have the same bounds, and their cuts then fall between each other's.
                steps = (np.arange(count) + (cohort + 1) / (cohorts + 1)) / count
                for bounds in summaries.median_bounds(looks, cohort):
                    low, high = np.clip(bounds, *looks[0].edges[[0, -1]])
                    cuts.append(low + steps * (high - low))
            found[place] = np.sort(np.concatenate(cuts))
        return found

    def _finish(self, last: Exchange, state: State, total: Total) -> None:
        last.receive(state, total)
        places = range(1, len(self._columns))
        self.result = [
            Cohort(
                outcome=outcome,
                size=summaries.size(*self._sizes.at(cohort, 1)),
                columns=[self._summary(place, cohort) for place in places],
            )
            for cohort, outcome in enumerate([None, *self._columns[0].levels])
        ]

    def _summary(self, place: int, cohort: int) -> Summary:
        column, looks, size = self._columns[place], self._looks[place], self._sizes.at(cohort, 1)
        counts, mean, sd, median = looks[0].counts, None, None, None
        missing, *levels = (
            summaries.level(value, counts.at(cohort, cell), size)
            for cell, value in enumerate([None, *column.levels])
        )
        if not column.levels:
            absent, variance = counts.at(cohort, 0)
            filled = size[0] - absent, size[1] + variance
            span, sums = column.high - column.low, self._moments.values[cohort]
            own = sums[self._numbers.index(place)], self._moments.variance[cohort]
            mean, sd = summaries.mean_and_sd(own, filled, self._scale(place), span)
            median = summaries.median(looks, cohort, span, integer=column.integer)
        found = {"missing": missing, "levels": levels, "mean": mean, "sd": sd, "median": median}
        return Summary(name=column.name, type=column.type, **found)


def _noisy(total: Total) -> Noisy:
    """All classes together, and then each. No last bit of an encrypted sum reaches the report."""
    classes, variance = len(total.values), round(total.variance or 0, 6)
    values = np.concatenate([total.values.sum(0, keepdims=True), total.values])
    return Noisy(values.round(9), variance * np.array([classes, *[1] * classes]))
