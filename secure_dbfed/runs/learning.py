"""Which rows a run's learning curves are measured on."""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.rows import ExactRows
from secure_dbfed.data.examples import Examples
from secure_dbfed.data.pooling import at_most, pooled
from secure_dbfed.errors import InputError
from secure_dbfed.models.weights import get_weights
from secure_dbfed.stages.network.curves import (
    TEST,
    TRAINING,
    VALIDATION,
    EarlyStopping,
    LearningCurves,
)
from secure_dbfed.stages.network.trainer import Trainer

# A sample keeps the curves to a small part of a run's time.
_MOST_ROWS, _MOST_IMAGES = 4000, 500


def watch(
    config: TrainConfig,
    trainer: Trainer,
    training: Sequence[Examples],
    validation: Examples | None,
    tests: Sequence[Examples],
) -> tuple[LearningCurves | None, EarlyStopping | None]:
    """A local run has no shared model to follow, and an adaptation's targets have no labels."""
    if config.trains_alone or config.adapts:
        return None, None
    generator = np.random.default_rng(0)

    def sample(parts: Sequence[Examples]) -> Examples:
        most = _MOST_IMAGES if len(parts[0].inputs.shape) == 3 else _MOST_ROWS
        return at_most(most, pooled(*parts), generator)

    rows = {} if config.dp_epsilon or not any(map(len, training)) else {TRAINING: sample(training)}
    if validation is not None:  # then nothing invites a choice by the test rows
        rows[VALIDATION] = validation
    elif any(map(len, tests)):
        rows[TEST] = sample(tests)
    curves = LearningCurves(trainer, {kind: ExactRows(own) for kind, own in rows.items()})
    if not config.patience:
        return curves, None
    _require_both_outcomes(config, rows[VALIDATION])
    first = get_weights(trainer.network)
    return curves, EarlyStopping(curves, config.monitored, config.patience, first)


def _require_both_outcomes(config: TrainConfig, rows: Examples) -> None:
    if config.monitored == "auc" and len(np.unique(rows.labels)) < 2:
        raise InputError(
            "The validation rows hold only one outcome, so they have no AUC to stop by. Raise "
            "--validation, or use --monitor loss."
        )
