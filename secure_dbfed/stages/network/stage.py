"""The rounds of a run, in which a method trains the network."""

from dataclasses import dataclass

from secure_dbfed.stages.network.curves import LearningCurves
from secure_dbfed.stages.network.stopping import EarlyStopping


@dataclass(frozen=True)
class Trained:
    rounds: int  # as planned
    curves: LearningCurves | None
    stopping: EarlyStopping | None

    @property
    def has_stopped(self) -> bool:
        return self.stopping is not None and self.stopping.has_stopped
