"""Which rows a run's learning curves are measured on."""

import numpy as np

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Dataset, Examples
from secure_dbfed.data.pooling import at_most, pooled
from secure_dbfed.errors import InputError
from secure_dbfed.federation.session import Session
from secure_dbfed.stages.network.curves import TEST, TRAINING, VALIDATION, LearningCurves
from secure_dbfed.stages.network.learner import Learner
from secure_dbfed.stages.network.stopping import EarlyStopping

# A sample keeps the curves to a small part of a run's time.
_MOST_ROWS, _MOST_IMAGES = 4000, 500


def watch(session: Session, config: TrainConfig, dataset: Dataset, learner: Learner) -> None:
    """A local run has no shared model to follow, and an adaptation's targets have no labels."""
    if config.trains_alone or config.adapts:
        return
    mechanisms, generator = [site.mechanism for site in session.sites], np.random.default_rng(0)

    def sample(parts: list[Examples]) -> Examples:
        most = _MOST_IMAGES if len(parts[0].inputs.shape) == 3 else _MOST_ROWS
        return at_most(most, pooled(*parts), generator)

    rows = {} if config.dp_epsilon else {TRAINING: sample([one.rows for one in mechanisms])}
    if dataset.validation is not None:  # then nothing invites a choice by the test rows
        rows[VALIDATION] = learner.prepare(dataset.validation)
    elif len(dataset.test):
        rows[TEST] = sample([one.test for one in mechanisms])
    session.curves = LearningCurves(learner.trainer, rows)
    if config.patience:
        _require_both_outcomes(config, rows[VALIDATION])
        first = {name: values.copy() for name, values in session.state.weights.items()}
        session.stopping = EarlyStopping(session.curves, config.monitored, config.patience, first)


def _require_both_outcomes(config: TrainConfig, rows: Examples) -> None:
    if config.monitored == "auc" and len(np.unique(rows.labels)) < 2:
        raise InputError(
            "The validation rows hold only one outcome, so they have no AUC to stop by. Raise "
            "--validation, or use --monitor loss."
        )
