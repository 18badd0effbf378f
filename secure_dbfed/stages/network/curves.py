"""The shared model's metrics at each checkpoint, and early stopping. No method can read them."""

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from secure_dbfed.core.rows import ExactRows
from secure_dbfed.data.examples import Examples
from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.assessment import number
from secure_dbfed.fairness.confusion import Margins, count_confusion
from secure_dbfed.fairness.scoring import auc_of
from secure_dbfed.federation.stage import State
from secure_dbfed.models.predictor import predictor_of
from secure_dbfed.models.spec import Weights
from secure_dbfed.stages.network.trainer import Trainer
from secure_dbfed.store.arrays import Arrays
from secure_dbfed.store.report import Section

TRAINING, VALIDATION, TEST = "training", "validation", "test"
MEASURES = ("loss", "accuracy", "auc", "demographic_parity_gap")

_LEAST_PROBABILITY = 1e-12


class LearningCurves:
    """`rows` are named by their kind. The figures are exact, so under DP none is a training row."""

    def __init__(self, trainer: Trainer, rows: Mapping[str, ExactRows]) -> None:
        self.rows, self._trainer = {kind: own.examples for kind, own in rows.items()}, trainer
        self._block = trainer.schedule.rounds_per_checkpoint
        # Of their full size from the start, since room for a checkpoint is held before it is made.
        shape = math.ceil(trainer.schedule.rounds / self._block), 1 + len(MEASURES)
        self._tables = {kind: np.full(shape, np.nan) for kind in rows}

    def record(self, state: State, round_: int) -> None:
        for kind, rows in self.rows.items():
            self._tables[kind][(round_ - 1) // self._block] = round_, *self._measure(state, rows)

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
            float(metrics.accuracy(margins)),
            fmean(aucs) if aucs else math.nan,
            float(metrics.fairness(margins, spec.positive)["demographic_parity_gap"]),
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
        """The first of equals."""
        rounds, values = self.curves.series(VALIDATION, self.monitor)
        costs = np.nan_to_num(values if self.monitor == "loss" else -values, nan=np.inf)
        return int(rounds[costs.argmin()]) if len(rounds) else None

    @property
    def last_round(self) -> int:
        return int(self.curves.series(VALIDATION, self.monitor)[0].max(initial=0))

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
