"""What a report says of the learning curves and of early stopping."""

import numpy as np

from secure_dbfed.data.examples import Examples
from secure_dbfed.notices import Code, Notice
from secure_dbfed.stages.network.curves import MEASURES, VALIDATION, LearningCurves
from secure_dbfed.stages.network.stage import Trained
from secure_dbfed.storage import to_csv
from secure_dbfed.store.report import Section

_FEWEST_VALIDATION_ROWS = 100


def curves_csv(curves: LearningCurves) -> str:
    lines = (
        [point["round"], kind, *(point[name] for name in MEASURES)]
        for kind in curves.rows
        for point in curves.points(kind)
    )
    return to_csv(["round", "rows", *MEASURES], lines)


def learning_section(trained: Trained, *, shows_test_rows: bool) -> Section:
    """Where the test counts are noised or lie at several machines, curves.csv alone has them."""
    curves, stopping, section = trained.curves, trained.stopping, Section()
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
            "last_round": stopping.last_round if stopping.has_stopped else trained.rounds,
        }
    return section


def stopping_warnings(trained: Trained) -> list[Notice]:
    if not trained.stopping:
        return []
    rows = len(trained.stopping.curves.rows[VALIDATION])
    return [
        Notice.of(
            Code.FEW_VALIDATION_ROWS,
            f"Early stopping chose the model by only {rows} validation rows, so its choice may be "
            "luck. Raise --validation, or leave out --patience.",
        )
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
