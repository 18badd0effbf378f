"""Counts by group, true class and predicted class. They add up across sites."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

# Of a histogram of rows.
# ("label", c) says whether the label is c, and ("log-odds", c, edges) bins that class's score.
# ("probability", c, edges) bins the calibrated one. "unruled" is the prediction without any rule.
# "group" leaves out the rows without one, and "group-or-none" has a last cell for them.
# ("own-slice", priors) is the prediction from the row's own slice and its group's prior.
Axis = (
    Literal["group", "group-or-none"]
    | Literal["label", "prediction", "unruled", "correct", "unruled-correct"]
    | tuple[Literal["label"], int]
    | tuple[Literal["log-odds", "probability"], int, np.ndarray]
    | tuple[Literal["rows-of-person"], np.ndarray]
    | tuple[Literal["own-slice"], np.ndarray | None]
)


def count_cells(
    shape: tuple[int, ...], *codes: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """A histogram in which each row falls in exactly one cell."""
    cells = np.ravel_multi_index(codes, shape)
    return np.bincount(cells, weights, int(np.prod(shape))).reshape(shape)


def count_confusion(
    groups: np.ndarray, labels: np.ndarray, predictions: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """counts[group, true, predicted], for `shape` = (groups, classes), of rows with a group."""
    has_one = groups >= 0
    return count_cells((*shape, shape[1]), groups[has_one], labels[has_one], predictions[has_one])


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """NaN where there is nothing to divide by: an empty cell has no rate, not a rate of 0."""
    return np.where(whole > 0, part / np.where(whole > 0, whole, 1), np.nan)


@dataclass(frozen=True)
class Margins:
    """All that the metrics need of a confusion table. Each array is [..., group, class]."""

    actual: np.ndarray
    predicted: np.ndarray
    correct: np.ndarray
    withheld: Sequence[np.ndarray | bool] = (False,) * 3  # marks [group, class] in each of `rates`

    @classmethod
    def of(cls, counts: np.ndarray) -> "Margins":
        return cls(counts.sum(-1), counts.sum(-2), counts.diagonal(axis1=-2, axis2=-1))

    def with_perfect_predictions(self) -> "Margins":
        return type(self)(self.actual, self.actual, self.actual)

    def only(self, groups: np.ndarray) -> "Margins":
        """The groups that are not marked lose their rows."""
        parts = self.actual, self.predicted, self.correct
        actual, predicted, correct = (part * groups[:, None] for part in parts)
        return type(self)(actual, predicted, correct)

    def rate(self, part: np.ndarray, whole: np.ndarray) -> np.ndarray:
        return ratio(part, whole)

    @property
    def rows(self) -> np.ndarray:
        return np.asarray(self.actual.sum(-1))

    @property
    def group_accuracy(self) -> np.ndarray:
        return self.rate(self.correct.sum(-1), self.rows)

    @property
    def base_rates(self) -> np.ndarray:
        return self.rate(self.actual, self.rows[..., None])

    @property
    def selection_rates(self) -> np.ndarray:
        return self.rate(self.predicted, self.rows[..., None])

    @property
    def true_positive_rates(self) -> np.ndarray:
        return self.rate(self.correct, self.actual)

    @property
    def false_positive_rates(self) -> np.ndarray:
        return self.rate(self.predicted - self.correct, self.rows[..., None] - self.actual)

    @property
    def precisions(self) -> np.ndarray:
        return self.rate(self.correct, self.predicted)

    @property
    def rates(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rates = self.selection_rates, self.true_positive_rates, self.false_positive_rates
        each = zip(rates, self.withheld, strict=True)
        first, second, third = (np.where(withheld, np.nan, own) for own, withheld in each)
        return first, second, third

    @property
    def group_shares(self) -> np.ndarray:
        """Each group's share of the rows predicted as a class."""
        return self.rate(self.predicted, self.predicted.sum(-2, keepdims=True))


def parts_and_bases(margins: Margins) -> tuple[np.ndarray, np.ndarray]:
    """The numerators and the denominators of `margins.rates`."""
    rows = np.broadcast_to(margins.rows[..., None], margins.actual.shape)
    return (
        np.stack([margins.predicted, margins.correct, margins.predicted - margins.correct]),
        np.stack([rows, margins.actual, rows - margins.actual]),
    )
