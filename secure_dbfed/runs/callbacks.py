"""The call that a Python caller gets after each round."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from secure_dbfed.errors import InputError
from secure_dbfed.federation.session import Session
from secure_dbfed.models.spec import Weights
from secure_dbfed.results.own_metrics import Models, OwnMetrics


@dataclass(frozen=True)
class RoundResult:
    """What `on_round` is given, once the round has ended."""

    round: int
    rounds: int
    weights: Weights  # a copy of the shared model's; in a local run they never change
    _evaluate: Callable[[], dict[str, float | None]] = field(repr=False)

    def evaluate(self) -> dict[str, float | None]:
        """The `accuracy` and your own metrics on the test rows. They are exact, and outside ε.

        Calibration and any rule come after the last round, so they are not yet applied.
        """
        return self._evaluate()


@dataclass(frozen=True)
class Callbacks:
    on_round: Callable[[RoundResult], object] | None = None
    metrics: OwnMetrics = field(default_factory=lambda: OwnMetrics(None))

    def __post_init__(self) -> None:
        if self.on_round is not None and not callable(self.on_round):
            raise InputError("on_round= takes a function of one argument.")

    def after_round(self, session: Session, scored: Callable[[], Models], round_: int) -> None:
        if self.on_round is None:
            return
        current = True

        def evaluate() -> dict[str, float | None]:
            if not current:
                raise InputError("Call evaluate() inside on_round: the model has moved on since.")
            models = scored()
            right = [np.mean(rows.predictions(spec) == rows.labels) for spec, rows in models]
            own = self.metrics.values(models, [])
            return {"accuracy": float(np.mean(right)), **own}

        weights = {name: values.copy() for name, values in session.state.weights.items()}
        self.on_round(RoundResult(round_, session.rounds, weights, evaluate))
        current = False
