"""Histograms whose axes are named. Each row falls in one cell, which depends on that row alone."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from secure_dbfed.errors import InputError
from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.fairness.calibration import log_odds_of
from secure_dbfed.fairness.confusion import Axis, count_cells
from secure_dbfed.fairness.rules import Scores


def count_by(
    axes: Sequence[Axis],
    names: Vocabulary,
    labels: np.ndarray,
    groups: np.ndarray,
    scores: Callable[[], Scores],
    decide: Callable[[Scores], np.ndarray],
) -> np.ndarray:
    """`scores` is called only if an axis needs the model."""
    scores, (group_count, classes) = cache(scores), names.shape
    predicted = cache(lambda: decide(scores()))

    def size_and_codes(axis: Axis) -> tuple[int, np.ndarray]:
        match axis:
            case "group":
                return group_count, groups
            case "label":
                return classes, labels
            case "prediction":
                return classes, predicted()
            case "correct":
                return 2, predicted() == labels
            case ("label", int(label)):
                return 2, labels == int(label)
            case ("log-odds", int(label), given):
                edges = np.sort(np.array(given, float))
                return len(edges) + 1, np.digitize(log_odds_of(scores().classes, int(label)), edges)
            case ("score", int(bins)):
                return bins, (scores().task(names.positive) * int(bins)).astype(int)
            case ("band", int(levels)):
                return group_count * levels, scores().bands(int(levels))
        raise InputError(
            f"A histogram has no axis {axis!r}. Use 'group', 'label', 'prediction' or 'correct'."
        )

    if isinstance(axes, str) or not axes:
        raise InputError("A histogram needs a list of axes, as in by=['group', 'label'].")
    shape, codes = zip(*map(size_and_codes, axes), strict=True)
    return count_cells(shape, *codes)
