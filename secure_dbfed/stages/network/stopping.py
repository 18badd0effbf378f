"""Early stopping: keep the weights that did best on the validation rows."""

from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from secure_dbfed.models.spec import Weights
from secure_dbfed.stages.network.curves import VALIDATION, LearningCurves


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
