"""Noised measures of the validation rows, which have a whole budget of their own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import ClippedSum, Histogram, Model
from secure_dbfed.core.rows import Occasion, PrivateRows
from secure_dbfed.fairness import calibration
from secure_dbfed.fairness.confusion import Axis
from secure_dbfed.fairness.scoring import Bins, score_metrics
from secure_dbfed.stages.evaluation import by_score, located

ASSESSMENT = "validation-counts"  # of a finished model, with one rule or none

_LOSS, _ACCURACY, _AUC = "validation-loss", "validation-accuracy", "validation-auc"
_RANGE, _GAP = "validation-range", "validation-gap"
_MOST_LOSS = 4.0  # of one row
_CLEAR = 10  # deviations of noise, for a count to divide by

Estimate = tuple[float, float]  # a value, and the deviation of its noise
_UNKNOWN = math.nan, math.inf


def validation_releases(points: int, monitor: str | None, rules: int) -> list[SideRelease]:
    """For a curve of so many `points`, and one assessment without a rule and with each."""
    shares = {_LOSS: 0.06, _ACCURACY: 0.04, _AUC: 0.15, _RANGE: 0.05, _GAP: 0.1}
    if monitor:
        shares[f"validation-{monitor}"] += 1
    curve = [SideRelease(name, points, share) for name, share in shares.items() if points]
    return [*curve, SideRelease(ASSESSMENT, 1 + rules, 0.6)]


@dataclass(frozen=True)
class NoisedMeasures:
    """Only a simulation has validation rows. It holds them all, and so noises each sum once."""

    rows: PrivateRows
    model: Model

    def at(self, round_: int) -> tuple[float, Sequence[Estimate]]:
        """The number of rows, and the loss, the accuracy, the AUC and the parity gap."""
        (wrong, right), noise = self._count(_ACCURACY, ["correct"], round_)
        accuracy = _share(right, wrong + right, noise)
        return wrong + right, [self._loss(round_), accuracy, self._auc(round_), self._gap(round_)]

    def _count(self, name: str, by: Sequence[Axis], round_: int) -> tuple[np.ndarray, float]:
        return self._ask(Histogram(name, by), round_)

    def _ask(self, query: Histogram | ClippedSum, round_: int) -> tuple[np.ndarray, float]:
        answer = self.rows.answer(query, Occasion(self.model, round_))
        return answer.values, math.sqrt(answer.variance or 0)

    def _loss(self, round_: int) -> Estimate:
        (centred, rows), noise = self._ask(ClippedSum(_LOSS, _loss_of, math.sqrt(2)), round_)
        if rows < _CLEAR * noise:
            return _UNKNOWN
        mean, half = centred / rows, _MOST_LOSS / 2
        return max(half * (mean + 1), 0), half * noise * math.hypot(1, mean) / rows

    def _auc(self, round_: int) -> Estimate:
        positive, rows = self.model.names.positive, self.rows.plan.rows
        ranging, noise = (math.sqrt(self.rows.variance(name, round_)) for name in (_RANGE, _AUC))
        axis: Axis = "log-odds", positive, calibration.first_edges(rows, ranging)
        bins = Bins.for_noise(located(*self._count(_RANGE, [axis], round_)), rows / 4, noise)
        counts, _ = self._count(_AUC, by_score(positive, bins), round_)
        if (outcomes := counts.sum(0)).min() < _CLEAR * noise:
            return _UNKNOWN
        # A count's noise moves the AUC by its bin's rank among the other outcome, less the AUC.
        spread = noise * math.sqrt(len(counts) / 8) * float(np.hypot(*1 / outcomes))
        return float(score_metrics(bins.scores, counts)["auc"]), spread

    def _gap(self, round_: int) -> Estimate:
        counts, noise = self._count(_GAP, ["group", "prediction"], round_)
        noise *= math.sqrt(counts.shape[1] / 2)
        if len(seen := counts[counts.sum(1) >= _CLEAR * noise]) < 2:
            return _UNKNOWN
        rates = (seen / seen.sum(1, keepdims=True)).clip(0, 1)
        return float(np.ptp(rates, 0).max()), noise * float(np.linalg.norm(1 / seen.sum(1)))


def _share(part: float, rows: float, noise: float) -> Estimate:
    if rows < _CLEAR * noise:
        return _UNKNOWN
    share = min(max(part / rows, 0), 1)
    return share, noise * math.hypot(share, 1 - share) / rows


def _loss_of(inputs: Tensor, label: Tensor, group: Tensor, probabilities: Tensor) -> Tensor:
    """From -1 to 1, beside a 1 that counts the row."""
    loss = -(probabilities * label).sum().clamp(min=math.exp(-_MOST_LOSS)).log()
    return torch.stack([2 * loss / _MOST_LOSS - 1, label.sum()])
