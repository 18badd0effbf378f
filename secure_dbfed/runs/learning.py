"""Which rows a run's learning curves are measured on, and who may see them."""

import numpy as np

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Dataset, Examples
from secure_dbfed.data.pooling import at_most, pooled
from secure_dbfed.errors import InputError
from secure_dbfed.federation.session import Session
from secure_dbfed.stages.network.curves import MEASURES, TEST, TRAINING, VALIDATION, LearningCurves
from secure_dbfed.stages.network.learner import Learner
from secure_dbfed.stages.network.stopping import EarlyStopping
from secure_dbfed.storage import to_csv
from secure_dbfed.store.report import Section

# A sample keeps the curves to a small part of a run's time.
_MOST_ROWS, _MOST_IMAGES = 4000, 500
_FEWEST_VALIDATION_ROWS = 100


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


def curves_csv(curves: LearningCurves) -> str:
    lines = (
        [point["round"], kind, *(point[name] for name in MEASURES)]
        for kind in curves.rows
        for point in curves.points(kind)
    )
    return to_csv(["round", "rows", *MEASURES], lines)


def learning_section(session: Session, *, shows_test_rows: bool) -> Section:
    """Where the test counts are noised or lie at several machines, curves.csv alone has them."""
    curves, stopping, section = session.curves, session.stopping, Section()
    if curves and (shows_test_rows or VALIDATION in curves.rows):
        section["learning_curves"] = {
            kind: _sizes(rows) | {"points": points}
            for kind, rows in curves.rows.items()
            if (points := curves.points(kind))
        }
    if stopping and stopping.best_round:
        section["early_stopping"] = {
            "monitor": stopping.monitor,
            "patience": stopping.patience,
            "best_round": stopping.best_round,
            "last_round": stopping.last_round if stopping.has_stopped else session.rounds,
        }
    return section


def stopping_warnings(session: Session) -> list[str]:
    if not session.stopping:
        return []
    rows = len(session.stopping.curves.rows[VALIDATION])
    return [
        f"Early stopping chose the model by only {rows} validation rows, so its choice may be "
        "luck. Raise --validation, or leave out --patience."
    ] * (rows < _FEWEST_VALIDATION_ROWS)


def _sizes(rows: Examples) -> Section:
    """The smallest counts are of people, and decide what a page that is shared may draw."""
    people = np.arange(len(rows)) if rows.people is None else rows.people

    def smallest(codes: np.ndarray) -> int:
        return min(len(np.unique(people[codes == code])) for code in np.unique(codes))

    return {
        "rows": len(rows),
        "smallest_class": smallest(rows.labels),
        "smallest_group": smallest(rows.groups),
    }


def _require_both_outcomes(config: TrainConfig, rows: Examples) -> None:
    if config.monitored == "auc" and len(np.unique(rows.labels)) < 2:
        raise InputError(
            "The validation rows hold only one outcome, so they have no AUC to stop by. Raise "
            "--validation, or use --monitor loss."
        )
