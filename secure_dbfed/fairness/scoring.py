"""How well scores rank the rows and match their outcomes, for the positive label against the rest.

Everything comes from counts by group, score and outcome. With a bin for each distinct score the
figures are exact. With fixed bins the counts add up across sites, and may carry noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from secure_dbfed.fairness.assessment import number
from secure_dbfed.fairness.bootstrap import CONFIDENCE, percentile_interval, redrawn
from secure_dbfed.fairness.confusion import count_cells, ratio
from secure_dbfed.fairness.person_bootstrap import resample_people
from secure_dbfed.fairness.sections import (
    CurveStep,
    Scores,
)
from secure_dbfed.parts import SMALLEST_SHOWN

_RESAMPLES = 400
_BINS_FOR_INTERVALS = 100
_MOST_STEPS = 20  # of a curve
# With noise, a figure whose interval is wider is withheld.
_WIDEST = {
    "auc": 0.3,
    "average_precision": 0.4,
    "brier": 0.15,
    "calibration_error": 0.2,
    "mean_score": 0.2,
}
_TENTHS = np.arange(1, 10) / 10


@dataclass(frozen=True)
class Bins:
    edges: np.ndarray  # between the bins
    scores: np.ndarray  # what a row in each is taken to have scored

    @classmethod
    def fine(cls) -> "Bins":
        """In log-odds, which keeps rare outcomes apart, and with an edge at each tenth.

        They are narrowest in the middle, where calibration crowds a weak model's scores together.
        """
        log_odds = 2 * np.sinh(np.linspace(-1, 1, 1000) * np.arcsinh(10 / 2))
        edges = np.union1d(1 / (1 + np.exp(-log_odds)), _TENTHS)
        return cls(edges, np.convolve([0, *edges, 1], [0.5, 0.5], "valid"))

    @classmethod
    def coarse(cls, quantiles: Sequence[float], rows: float, deviation: float) -> "Bins":
        """Bins of equal size, as many as leave the counts of a group's `rows` above their noise."""
        count = int(np.clip(rows / (10 * deviation), 3, 16))
        known = np.array([0, *quantiles, 1])
        places = np.linspace(0, len(known) - 1, 8 * count + 1)
        points = np.interp(places, np.arange(len(known)), known)
        return cls(points[8:-1:8], ((points[1:] + points[:-1]) / 2).reshape(count, 8).mean(1))

    @classmethod
    def for_noise(cls, quantiles: Sequence[float], rarer: float, deviation: float) -> "Bins":
        """As many as balance the noise in an AUC against the ties that wide bins make.

        `rarer` is the number of rows with the rarer outcome. Each outcome decides on half of the
        edges, so that a rare one keeps its order.
        """
        count = int(np.clip(2 * (max(rarer, 1) / deviation) ** 0.4, 3, 24))
        known = np.array([0, *quantiles, 1])
        points = np.interp(np.arange(0.5, 2000) / 2000, np.linspace(0, 1, len(known)), known)
        points = points.clip(1e-9, 1 - 1e-9)
        passed = sum(one.cumsum() / one.sum() for one in (points, 1 - points)) / 2
        starts = np.unique(np.searchsorted(passed, np.arange(count) / count))
        sizes = np.diff([*starts, len(points)])
        return cls(points[starts[1:]], np.add.reduceat(points, starts) / sizes)

    def count(
        self, scores: np.ndarray, outcomes: np.ndarray, groups: np.ndarray, group_count: int
    ) -> np.ndarray:
        shape = group_count, len(self.scores), 2
        return count_cells(shape, groups, np.digitize(scores, self.edges), outcomes)


class Rows(NamedTuple):
    """The rows behind some counts, where a person may have several."""

    groups: np.ndarray
    places: np.ndarray  # among the scores
    outcomes: np.ndarray
    people: np.ndarray


@dataclass(frozen=True)
class ScoreCounts:
    scores: np.ndarray  # rising
    counts: np.ndarray  # [group, score, whether positive]
    deviation: float = 0.0  # of the noise in each cell
    rows: Rows | None = None
    effect: float = (
        1.0  # the design effect of people with several rows, where those are not at hand
    )

    @classmethod
    def exact(
        cls,
        scores: np.ndarray,
        outcomes: np.ndarray,
        groups: np.ndarray,
        group_count: int,
        people: np.ndarray | None = None,
    ) -> "ScoreCounts":
        distinct, places = np.unique(scores, return_inverse=True)
        counts = count_cells((group_count, len(distinct), 2), groups, places, outcomes)
        rows = None if people is None else Rows(groups, places, outcomes.astype(int), people)
        return cls(distinct, counts, rows=rows)

    def overall(self) -> Scores:
        noise = self.deviation * np.sqrt(len(self.counts))
        return _section(self.scores, self.counts.sum(0), noise, self.rows or self.effect)

    def by_group(self) -> list[Scores]:
        def rows_of(group: int) -> Rows | float:
            if self.rows is None:
                return self.effect
            return Rows(*(part[self.rows.groups == group] for part in self.rows))

        sections = enumerate(self.counts)
        return [_section(self.scores, own, self.deviation, rows_of(g)) for g, own in sections]


def score_metrics(scores: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Of `counts[..., score, whether positive]`. Ties count as scikit-learn counts them."""
    return {name: values.clip(0, 1) for name, values in _unclipped(scores, counts).items()}


def _unclipped(scores: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
    others, positives, rows = counts[..., 0], counts[..., 1], counts.sum(-1)
    all_others, all_positives, all_rows = others.sum(-1), positives.sum(-1), rows.sum(-1)
    beaten = others.cumsum(-1) - others / 2
    found, selected = (one[..., ::-1].cumsum(-1)[..., ::-1] for one in (positives, rows))
    precision = np.nan_to_num(ratio(found, selected)).clip(0, 1)
    pairs = all_positives.clip(0) * all_others.clip(0)
    return {
        "auc": ratio((positives * beaten).sum(-1), pairs),
        "average_precision": ratio((positives * precision).sum(-1), all_positives),
        "brier": ratio(positives @ (1 - scores) ** 2 + others @ scores**2, all_rows),
        "calibration_error": np.abs(_excess_by_tenth(scores, counts)).sum(-1),
        "mean_score": ratio(rows @ scores, all_rows),
    }


def _excess_by_tenth(scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The positives beyond what the scores in each tenth promise, as a share of all rows."""
    rows = counts.sum(-1)
    excess = (counts[..., 1] - rows * scores) @ np.eye(10)[np.digitize(scores, _TENTHS)]
    return ratio(excess, rows.sum(-1, keepdims=True))


def _section(
    scores: np.ndarray, counts: np.ndarray, deviation: float, rows: Rows | float
) -> Scores:
    """In place of the `rows` stands their design effect, where only counts are at hand."""
    if deviation:
        return _noised_section(scores, counts, deviation, rows)
    filled = counts.any(1)
    scores, counts = scores[filled], counts[filled]
    values = {name: number(value) for name, value in score_metrics(scores, counts).items()}
    if not isinstance(rows, Rows):
        weights = counts / rows
    else:  # each person weighs 1 in all, so a step of weight ten holds at least ten people
        rows = rows._replace(places=(filled.cumsum() - 1)[rows.places])
        _, person, sizes = np.unique(rows.people, return_inverse=True, return_counts=True)
        cells = 2 * rows.places + rows.outcomes
        weights = np.bincount(cells, 1 / sizes[person], counts.size).reshape(counts.shape)
    return Scores(
        **values,
        intervals={
            name: ends and np.clip(ends, 0, 1).tolist()
            for name, ends in _intervals(values, scores, counts, 0.0, rows).items()
        },
        curve=_curve(scores, counts, weights, SMALLEST_SHOWN),
    )


def _noised_section(
    scores: np.ndarray, counts: np.ndarray, deviation: float, rows: Rows | float
) -> Scores:
    """A figure is judged before it is clipped, since an AUC of 1.3 would else seem a sure 1."""
    values: dict[str, float | None] = dict.fromkeys(_WIDEST)
    intervals: dict[str, list[float] | None] = dict.fromkeys(_WIDEST)
    if counts.sum() >= 4 * deviation * np.sqrt(counts.size):
        raw = {name: number(value) for name, value in _unclipped(scores, counts).items()}
        if counts.sum(0).min() < max(4 * deviation * np.sqrt(len(counts)), SMALLEST_SHOWN):
            raw |= {"auc": None, "average_precision": None}
        blur = _blur(scores, counts)
        for name, ends in _intervals(raw, scores, counts, deviation, rows).items():
            below, shift, above = blur[name]
            if ends and (high := ends[1] + above) - (low := ends[0] + below) <= _WIDEST[name]:
                low, value, high = np.clip([low, (raw[name] or 0) + shift, high], 0, 1).tolist()
                values[name], intervals[name] = value, [low, high]
    least = max(SMALLEST_SHOWN, 3 * deviation)
    curve = _curve(scores, counts, counts, least) if values["auc"] is not None else []
    return Scores(**values, intervals=intervals, curve=curve)


def _blur(scores: np.ndarray, counts: np.ndarray) -> dict[str, tuple[float, float, float]]:
    """How far each figure lies from that of a few wide bins: at least, likely and at most.

    These are estimates for smooth scores, and no bounds.
    """
    filled = counts.clip(0)
    others, positives = (filled / filled.sum(0).clip(1)).T
    found, selected = (one[::-1].cumsum()[::-1] for one in (filled[:, 1], filled.sum(1)))
    precision = found / selected.clip(1)
    rise = float(positives @ np.abs(np.diff([*precision, 1])))  # of the precision within a bin
    widths = np.gradient(scores) if len(scores) > 1 else np.ones(1)
    spread = float(np.average(widths**2, weights=filled.sum(1)) / 12)
    return {
        "auc": (0, 0, float(others @ positives) / 8),
        "average_precision": (0, 0.3 * rise, 0.6 * rise),
        "brier": (-2 * spread, 0, spread),
        "calibration_error": (0, 0, spread**0.5 / 2),
        "mean_score": (-(spread**0.5) / 4, 0, spread**0.5 / 4),
    }


def _intervals(
    values: dict[str, float | None],
    scores: np.ndarray,
    counts: np.ndarray,
    deviation: float,
    rows: Rows | float,
) -> dict[str, list[float] | None]:
    """Unclipped, from resampled rows or people and fresh noise. Bins are merged to stay quick."""
    if not (counts > 0).any():
        return dict.fromkeys(values)
    if len(scores) > _BINS_FOR_INTERVALS:
        # Each outcome gets half of the bins, so that a rare one keeps its order.
        passed = (counts.cumsum(0) / counts.sum(0).clip(1)).mean(1)
        bins = (passed * _BINS_FOR_INTERVALS).astype(int) + np.digitize(scores, _TENTHS)
        _, starts, merged = np.unique(bins, return_index=True, return_inverse=True)
        scores, counts = _merged(scores, counts, starts)
        rows = rows._replace(places=merged[rows.places]) if isinstance(rows, Rows) else rows
    generator, table = np.random.default_rng(1), counts.clip(0)
    if isinstance(rows, Rows):
        flat = resample_people(rows.people, 2 * rows.places + rows.outcomes, table.size, _RESAMPLES)
    else:
        flat = redrawn(table.ravel(), _RESAMPLES, rows)
    draws = flat.reshape(-1, *counts.shape) + (counts - table)
    draws = draws + generator.normal(0, deviation, draws.shape)
    drawn, centre = _unclipped(scores, draws), _unclipped(scores, counts)
    # Chance inflates a calibration error, by at most the error that chance alone produces.
    moved = _excess_by_tenth(scores, draws) - _excess_by_tenth(scores, counts)
    chance = np.quantile(np.nan_to_num(np.abs(moved).sum(-1), nan=1.0), CONFIDENCE)
    intervals: dict[str, list[float] | None] = {}
    for name, value in values.items():
        ends = percentile_interval(drawn[name] - centre[name]) if value is not None else None
        if value is None or ends is None:
            intervals[name] = None
            continue
        low = -chance if name == "calibration_error" else ends[0]
        intervals[name] = [value + min(low, 0), value + max(ends[1], 0)]
    return intervals


def _curve(
    scores: np.ndarray, counts: np.ndarray, weights: np.ndarray, least: float
) -> list[CurveStep]:
    """Steps from the lowest scores up, each with at least the weight `least` of either outcome.

    ROC, precision-recall and calibration curves all follow from these.
    """
    reached, total = weights.cumsum(0), weights.sum(0)
    shares = (reached / total.clip(1)).mean(1)
    starts, before, share = [0], np.zeros(2), 0.0
    while True:
        ends = ((reached - before >= least) & (total - reached >= least)).all(1)
        ends &= (shares - share >= 1 / _MOST_STEPS) & (np.arange(len(ends)) >= starts[-1])
        if not ends.any():
            break
        end = int(ends.argmax())
        starts, before, share = [*starts, end + 1], reached[end], shares[end]
    if len(starts) == 1:
        return []
    return [
        CurveStep(score=float(f"{score:.3g}"), positives=int(step[1]), others=int(step[0]))
        for score, step in zip(*_merged(scores, counts, np.array(starts)), strict=True)
    ]


def _merged(
    scores: np.ndarray, counts: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    rows = counts.sum(1).clip(1e-9)
    means = np.add.reduceat(rows * scores, starts) / np.add.reduceat(rows, starts)
    return means, np.add.reduceat(counts, starts)


def auc_of(scores: np.ndarray, outcomes: np.ndarray) -> float | None:
    counted = ScoreCounts.exact(scores, outcomes, np.zeros(len(scores), np.int64), 1)
    auc = float(score_metrics(counted.scores, counted.counts[0])["auc"])
    return None if np.isnan(auc) else auc
