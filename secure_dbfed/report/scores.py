"""What a report says of the scores and the cut-off, and its curves."""

import math
from collections.abc import Sequence
from itertools import accumulate

from secure_dbfed.fairness.sections import CurveStep, Scores, Selection
from secure_dbfed.report.blocks import (
    COLOURS,
    Blocks,
    Cell,
    Chart,
    Heading,
    Line,
    Note,
    PageOnly,
    Panel,
    Points,
    Table,
)
from secure_dbfed.report.wording import figure, group_title, interval_text
from secure_dbfed.store.report import LearningCurve, RunReport

MEASURES = {
    "loss": "Log loss",
    "accuracy": "Accuracy",
    "auc": "AUC",
    "demographic_parity_gap": "Demographic parity gap",
}
BEFORE_THE_CLOSING = "The curves come before calibration and any cut-off or fairness rule."

_SCORES = {
    "auc": "AUC",
    "average_precision": "Average precision",
    "brier": "Brier score",
    "calibration_error": "Calibration error",
}


def scores(report: RunReport) -> Blocks:
    if not (overall := report.scores):
        return

    def cell(own: Scores, name: str) -> Cell:
        ends = own.interval(name)
        return Cell(figure(getattr(own, name)), interval_text(ends) if ends else "")

    owners = [("All test rows", overall)]
    owners += [(group.name, group.scores or Scores()) for group in report.groups]
    if all(getattr(own, name) is None for _, own in owners for name in _SCORES):
        return
    yield Heading("Scores" + ", mean of sites" * bool(report.spread))
    yield Table(
        [group_title(report), *_SCORES.values()],
        [[title, *(cell(own, name) for name in _SCORES)] for title, own in owners],
    )
    yield Note(
        "Below each figure is its 95% interval. "
        * bool(overall.intervals)
        + f"The figures are for {report.positive_label!r} against the rest. AUC is the "
        "chance that a positive row scores above another: 0.5 is guessing. Average precision is "
        "the share of positives among the top scores: guessing gives the actual rate. The Brier "
        "score is the mean squared error, and the calibration error is how far scores lie from "
        "observed rates: 0 is best for both. The scores "
        f"{'were' if overall.calibrated else 'were not'} calibrated in training."
    )
    if curves := [(name, own.curve) for name, own in owners if own.curve]:
        yield _score_chart(curves, len(owners), noised=report.withholds)


def _score_chart(
    curves: list[tuple[str, Sequence[CurveStep]]], wanted: int, *, noised: bool
) -> Chart:
    """Of all rows, and of the largest groups that have enough rows for one."""
    curves.sort(key=lambda curve: -sum(step.positives + step.others for step in curve[1]))
    drawn = [
        [Line(name, look, points) for points in _points(steps)]
        for look, (name, steps) in enumerate(curves[: 1 + len(COLOURS)])
    ]
    roc, precision, calibration = map(list, zip(*drawn, strict=True))
    # A rare outcome's scores are all low.
    highest = max(max(point) for line in calibration for point in line.points)
    end = max(1, math.ceil(highest * 5)) / 5
    panels = [
        Panel("ROC", "False positive rate", "True positive rate", 1, (0, 1), roc, diagonal=True),
        Panel("Precision and recall", "Recall", "Precision", 1, (0, 1), precision),
        Panel("Calibration", "Mean score", "Actual rate", end, (0, end), calibration, True),
    ]
    some = " Only the largest groups with enough people are drawn." * (len(drawn) < wanted)
    steps = (
        "is a noised count of many rows"
        if noised
        else "holds at least ten people of either outcome"
    )
    return Chart(
        panels,
        f"Each step {steps}, so the curves are coarse.{some} "
        "The diagonal is guessing on the left, and perfect calibration on the right.",
    )


def _points(steps: Sequence[CurveStep]) -> tuple[Points, Points, Points]:
    found = list(accumulate(step.positives for step in reversed(steps)))
    wrong = list(accumulate(step.others for step in reversed(steps)))
    pairs = list(zip(found, wrong, strict=True))
    return (
        [(0, 0), *((w / wrong[-1], f / found[-1]) for f, w in pairs)],
        [(f / found[-1], f / (f + w)) for f, w in pairs],
        [(step.score, step.positives / (step.positives + step.others)) for step in steps],
    )


def cut_off(report: RunReport) -> str | None:
    """What was asked for, and what came of it."""
    label, placed = repr(report.positive_label), report.cut_off
    asked = placed or (report.fair_target.fit if report.fair_target else None)
    sentences = []
    if placed and placed.share:  # else the score would read as that of the rows just below it
        sentences.append(f"Rows that score about {placed.score:.3g} or more get {label}.")
    if asked and asked.select_share:
        sentences.append(f"The aim was to give {label} to {asked.select_share:.1%} of the rows.")
    if asked and asked.min_recall:
        sentences.append(
            f"The aim was to find at least {asked.min_recall:.1%} of the {label} rows."
        )
    if not (sentences or placed):
        return None
    if report.selection:
        sentences.append(f"Of the test rows, the model {_selects(report.selection)}.")
    if placed and placed.share_interval:
        rows = "held-back" if report.data.held_back else "training"
        sentences.append(f"Of the {rows} rows, it {_selects(placed)}.")
        sentences += ["Those intervals are widened to hold the test rows' too."] * bool(
            report.selection
        )
    return "Cut-off: " + " ".join(sentences)


def _selects(found: Selection) -> str:
    def told(name: str) -> str:
        if (value := getattr(found, name)) is None:
            return "a share that is too uncertain to tell"
        ends = found.interval(name)
        return f"{value:.1%}" + (
            f" ({ends[0]:.1%} to {ends[1]:.1%})" if isinstance(ends, list) else ""
        )

    return f"selects {told('share')}, and of the positive ones {told('recall')}"


def learning_curves(report: RunReport) -> Blocks:
    kept = report.early_stopping.best_round if report.early_stopping else None
    panels = []
    for measure, title in MEASURES.items():
        lines = [
            Line(
                f"{'about ' * bool(curve.noise)}{curve.rows:,} {kind} rows",
                2 if kind == "training" else 1,
                points,
            )
            for kind, curve in (report.learning_curves or {}).items()
            if len(points := series(curve, measure)) > 1
        ]
        if values := [value for line in lines for _, value in line.points]:
            # In fiftieths, so that the middle of the axis is a round number too.
            low = math.floor(min(values) * 50)
            ends = low / 50, max(math.ceil(max(values) * 50), low + 1) / 50
            last = max(line.points[-1][0] for line in lines)
            panels.append(Panel(title, "Round", "", last, ends, lines, upright=kept))
    if panels:
        caption = (
            f"{BEFORE_THE_CLOSING} They may use only a sample of the rows, so they need not end at "
            f"the figures above.{' The upright line marks the round that was kept.' * bool(kept)}"
        )
        for curve in (report.learning_curves or {}).values():
            if noise := {name: size for name, size in (curve.noise or {}).items() if size}:
                sizes = (f"{MEASURES[name]} ±{2 * size:.3f}" for name, size in noise.items())
                caption += f" Each point has noise of its own: {'; '.join(sizes)}."
        yield PageOnly([Heading("Learning curves"), Chart(panels, caption)])
    if report.hides_curves:
        yield Note(
            "Some learning curves rest on too few people to be shown. The run's curves.csv has "
            "them all."
        )


def series(curve: LearningCurve, measure: str) -> Points:
    points = ((point.round, getattr(point, measure)) for point in curve.points)
    return [(round_, value) for round_, value in points if isinstance(value, float)]
