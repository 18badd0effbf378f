"""The shared model's metrics at each checkpoint, and early stopping. No method can read them."""

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from secure_dbfed.core.rows import ExactRows
from secure_dbfed.data.examples import Examples
from secure_dbfed.fairness.assessment import number
from secure_dbfed.fairness.confusion import Margins, count_confusion
from secure_dbfed.fairness.measurable import Measurable
from secure_dbfed.fairness.scoring import auc_of
from secure_dbfed.federation.stage import State
from secure_dbfed.models.predictor import predictor_of
from secure_dbfed.models.spec import Weights
from secure_dbfed.stages.network.trainer import Trainer
from secure_dbfed.stages.network.validation import NoisedMeasures
from secure_dbfed.store.arrays import Arrays
from secure_dbfed.store.report import Section

TRAINING, VALIDATION, TEST = "training", "validation", "test"
NOISED = "noised"  # the validation rows, as far as ε lets them be seen
MEASURES = ("loss", "accuracy", "auc", "demographic_parity_gap")

_LEAST_PROBABILITY = 1e-12
_NOISE = "noise"  # for each noised point: the rows that it counted, and each measure's deviation
_MOST_NOISE = 0.05  # beyond which a point says nothing


class LearningCurves:
    """`rows` are named by their kind, and their figures are exact.

    Where ε covers the validation rows, reports and choices rest on the `NOISED` curve alone.
    """

    def __init__(self, trainer: Trainer, rows: Mapping[str, ExactRows]) -> None:
        self.rows, self._trainer = {kind: own.examples for kind, own in rows.items()}, trainer
        self._block = trainer.schedule.rounds_per_checkpoint
        # Of their full size from the start, since room for a checkpoint is held before it is made.
        self._shape = math.ceil(trainer.schedule.rounds / self._block), 1 + len(MEASURES)
        self._tables = {kind: np.full(self._shape, np.nan) for kind in rows}
        self.noised: NoisedMeasures | None = None

    def protect(self, measures: NoisedMeasures) -> None:
        self.noised = measures
        self._tables |= {kind: np.full(self._shape, np.nan) for kind in (NOISED, _NOISE)}

    def record(self, state: State, round_: int) -> None:
        place = (round_ - 1) // self._block
        for kind, rows in self.rows.items():
            self._tables[kind][place] = round_, *self._measure(state, rows)
        if self.noised:
            count, estimates = self.noised.at(round_)
            values, noise = np.array(estimates).T
            self._tables[NOISED][place] = round_, *np.where(noise <= _MOST_NOISE, values, np.nan)
            self._tables[_NOISE][place] = count, *noise

    def noise(self, measure: str) -> np.ndarray:
        """The deviation in each point of the noised curve."""
        return self.series(_NOISE, measure)[1]

    @property
    def validation_rows(self) -> int:
        """Under ε, the mean of the noised counts."""
        if not self.noised:
            return len(self.rows[VALIDATION])
        counts = self.series(_NOISE, "loss")[0]
        return max(0, round(counts.mean())) if len(counts) else 0

    def points(self, kind: str) -> list[Section]:
        table = self._tables[kind]
        return [
            {"round": int(round_), **dict(zip(MEASURES, map(number, values), strict=True))}
            for round_, *values in table[~np.isnan(table[:, 0])]
        ]

    def series(self, kind: str, measure: str) -> tuple[np.ndarray, np.ndarray]:
        """The rounds so far, and the measure in each."""
        table = self._tables[kind]
        recorded = table[~np.isnan(table[:, 0])]
        return recorded[:, 0], recorded[:, 1 + MEASURES.index(measure)]

    def arrays(self) -> Arrays:
        return dict(self._tables)

    def restore(self, arrays: Arrays) -> None:
        """A checkpoint of an earlier release has none, and then the curves begin after it."""
        self._tables |= {kind: arrays[kind].copy() for kind in self._tables.keys() & arrays.keys()}

    def _measure(self, state: State, rows: Examples) -> tuple[float, ...]:
        spec, logits = state.spec, self._trainer.outputs(state.weights, rows.inputs)
        scores = predictor_of(spec).predict_proba(logits)
        margins = Margins.of(
            count_confusion(rows.groups, rows.labels, scores.argmax(1), spec.vocabulary.shape)
        )
        # With more than two classes, the mean over the classes of each against the rest.
        ranked = range(len(spec.classes)) if len(spec.classes) > 2 else [spec.positive]
        each = (auc_of(scores[:, label], rows.labels == label) for label in ranked)
        aucs = [auc for auc in each if auc is not None]
        return (
            -np.log(scores[np.arange(len(rows)), rows.labels].clip(_LEAST_PROBABILITY)).mean(),
            float(np.mean(scores.argmax(1) == rows.labels)),
            fmean(aucs) if aucs else math.nan,
            float(Measurable.of(margins, spec.positive).fairness()["demographic_parity_gap"]),
        )


@dataclass
class EarlyStopping:
    """Keeps the weights that did best on the validation rows, judged by the curves alone."""

    curves: LearningCurves
    monitor: str
    patience: int  # in rounds
    best_weights: Weights

    @property
    def best_round(self) -> int | None:
        """The first of equals. With noise, the last that may well be as good as the best."""
        rounds, values = self.curves.series(self._kind, self.monitor)
        if not len(rounds):
            return None
        costs = np.nan_to_num(values if self.monitor == "loss" else -values, nan=np.inf)
        if not self.curves.noised:
            return int(rounds[costs.argmin()])
        is_close = costs <= costs.min() + self.curves.noise(self.monitor)
        return int(rounds[is_close | np.isnan(values)][-1])

    @property
    def _kind(self) -> str:
        return NOISED if self.curves.noised else VALIDATION

    @property
    def last_round(self) -> int:
        return int(self.curves.series(self._kind, self.monitor)[0].max(initial=0))

    @property
    def has_stopped(self) -> bool:
        return self.may_stop_after(self.last_round)

    def may_stop_after(self, round_: int) -> bool:
        best = self.best_round
        return best is not None and round_ - best >= self.patience

    def consider(self, weights: Weights, round_: int) -> None:
        """Call it once the curves hold this round."""
        if self.best_round == round_:
            self.best_weights = deepcopy(weights)
