"""What a report says of the learning curves and of early stopping."""

import numpy as np

from secure_dbfed.data.examples import Examples
from secure_dbfed.fairness.assessment import number
from secure_dbfed.notices import Code, Notice
from secure_dbfed.stages.network.curves import MEASURES, NOISED, VALIDATION, LearningCurves
from secure_dbfed.stages.network.stage import Trained
from secure_dbfed.storage import to_csv
from secure_dbfed.store.report import EarlyStopping, LearningCurve, RunReport, Section

_FEWEST_VALIDATION_ROWS = 100


def curves_csv(curves: LearningCurves) -> str:
    lines = (
        [point["round"], kind, *(point[name] for name in MEASURES)]
        for kind in curves.rows
        for point in curves.points(kind)
    )
    return to_csv(["round", "rows", *MEASURES], lines)


def add_learning(report: RunReport, trained: Trained, *, shows_test_rows: bool) -> None:
    """Exact curves of rows that ε covers, or that lie at several machines, are in curves.csv."""
    curves, stopping = trained.curves, trained.stopping
    if curves and curves.noised:
        if points := curves.points(NOISED):
            noise = {name: number(np.median(curves.noise(name))) for name in MEASURES}
            curve = LearningCurve(rows=curves.validation_rows, points=points, noise=noise)
            report.learning_curves = {VALIDATION: curve}
    elif curves and (shows_test_rows or VALIDATION in curves.rows):
        report.learning_curves = {
            kind: _curve(rows, points)
            for kind, rows in curves.rows.items()
            if (points := curves.points(kind))
        }
    if stopping and stopping.best_round:
        report.early_stopping = EarlyStopping(
            monitor=stopping.monitor,
            patience=stopping.patience,
            best_round=stopping.best_round,
            last_round=stopping.last_round if stopping.has_stopped else trained.rounds,
        )


def stopping_warnings(trained: Trained) -> list[Notice]:
    if not trained.stopping:
        return []
    curves, monitor = trained.stopping.curves, trained.stopping.monitor
    rows, remedy = curves.validation_rows, "Raise --validation, or leave out --patience."
    if curves.noised and np.isnan(curves.series(NOISED, monitor)[1]).any():
        text = (
            "The noise hides how the model did on the validation rows in some or all rounds, and "
            "early stopping took those for as good as the best."
        )
    elif rows < _FEWEST_VALIDATION_ROWS:
        text = (
            f"Early stopping chose the model by only {'about ' * bool(curves.noised)}{rows} "
            "validation rows, so its choice may be luck."
        )
    else:
        return []
    return [Notice.of(Code.FEW_VALIDATION_ROWS, f"{text} {remedy}")]


def _curve(rows: Examples, points: list[Section]) -> LearningCurve:
    people = np.arange(len(rows)) if rows.people is None else rows.people

    def smallest(codes: np.ndarray) -> int:
        each = (len(np.unique(people[codes == code])) for code in np.unique(codes[codes >= 0]))
        return min(each, default=0)

    return LearningCurve(
        rows=len(rows),
        smallest_class=smallest(rows.labels),
        smallest_group=smallest(rows.groups),
        points=points,
    )
