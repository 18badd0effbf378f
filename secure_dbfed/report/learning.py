"""Learning curves and early stopping, as words and as points that the page draws in SVG."""

import math
from typing import NamedTuple

from secure_dbfed.report.curves import COLOURS, DASHES, Points
from secure_dbfed.report.wording import Report

TITLES = {
    "loss": "Log loss",
    "accuracy": "Accuracy",
    "auc": "AUC",
    "demographic_parity_gap": "Demographic parity gap",
}
BEFORE_THE_CLOSING = "The curves come before calibration and any cut-off or fairness rule."

_MONITORED = {"loss": "log loss", "accuracy": "accuracy", "auc": "AUC"}


class Line(NamedTuple):
    name: str
    colour: str
    dashes: str
    points: Points


class Panel(NamedTuple):
    title: str
    low: float
    high: float
    lines: list[Line]


def panels(report: Report) -> list[Panel]:
    found = []
    for measure, title in TITLES.items():
        lines = [
            Line(f"{curve['rows']:,} {kind} rows", COLOURS[place], DASHES[place], points)
            for kind, curve in (report.get("learning_curves") or {}).items()
            for place in [2 if kind == "training" else 1]
            if len(points := series(curve, measure)) > 1
        ]
        if values := [value for line in lines for _, value in line.points]:
            # In fiftieths, so that the middle of the axis is a round number too.
            low = math.floor(min(values) * 50)
            found.append(
                Panel(title, low / 50, max(math.ceil(max(values) * 50), low + 1) / 50, lines)
            )
    return found


def series(curve: Report, measure: str) -> Points:
    points = ((point["round"], point[measure]) for point in curve["points"])
    return [(round_, value) for round_, value in points if isinstance(value, float)]


def stopping(report: Report) -> str | None:
    if not (stop := report.get("early_stopping")):
        return None
    last, planned = stop["last_round"], report["training"]["rounds"]
    text = (
        f"The model is that of round {stop['best_round']:,}, which had the best "
        f"{_MONITORED[stop['monitor']]} on the validation rows."
    )
    if last == planned:
        return f"Training did not stop early. {text}"
    charged = " ε is that of all planned rounds, since the time to stop depends on the rows."
    return f"Training stopped after round {last:,}. {text}{charged * bool(report['privacy'])}"
