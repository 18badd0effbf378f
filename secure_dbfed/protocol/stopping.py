"""Early stopping: keep the weights that did best on the validation rows."""

import math
from copy import deepcopy
from dataclasses import dataclass

from secure_dbfed.models.weights import Weights
from secure_dbfed.protocol.curves import VALIDATION, LearningCurves


@dataclass
class EarlyStopping:
    """It decides from the curves alone, so a resumed run comes to the same decision."""

    curves: LearningCurves
    monitor: str
    patience: int  # in rounds
    best_weights: Weights

    @property
    def best_round(self) -> int | None:
        """The first of equals."""
        points, sign = self.curves.points(VALIDATION), 1 if self.monitor == "loss" else -1
        costs = [math.inf if p[self.monitor] is None else sign * p[self.monitor] for p in points]
        return int(points[costs.index(min(costs))]["round"]) if points else None

    @property
    def last_round(self) -> int:
        return max((point["round"] for point in self.curves.points(VALIDATION)), default=0)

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
