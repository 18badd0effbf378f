"""Decision rules: from one row's scores to its class, with no randomness."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from secure_dbfed.fairness.calibration import Calibration, log_odds_of
from secure_dbfed.fairness.criteria import Bound, Criterion, Target
from secure_dbfed.storage import Document

ROOT_SCALE = 4.0  # at which a shift does about as much to a root as to log-odds


@dataclass(frozen=True)
class Scores:
    """A network's probabilities. `known` is each row's true group, if the rule may read it.

    For a row without one, which has -1, the network's estimate stands in.
    """

    classes: np.ndarray
    groups: np.ndarray
    known: np.ndarray | None = None

    def task(self, positive: int) -> np.ndarray:
        """In (0, 1), at half the log-odds: DP-SGD crowds the probabilities at both ends."""
        roots = np.sqrt(self.classes)
        return np.asarray(np.clip(roots[:, positive] / roots.sum(1), 1e-9, 1 - 1e-9))

    def bands(self, levels: int) -> np.ndarray:
        """Each row's group, known or likeliest, crossed with the network's confidence in it."""
        count = self.groups.shape[1]
        group = self.membership.argmax(1)
        most_doubt = 1 - 1 / count if self.known is None else 1.0
        doubt = (1 - self.groups[np.arange(len(group)), group]).clip(0) / most_doubt
        confidence = 1 - np.sqrt(doubt)  # finer near certainty, where thresholds differ most
        return np.asarray(group * levels + (confidence * levels).astype(int).clip(0, levels - 1))

    @property
    def membership(self) -> np.ndarray:
        if self.known is None:
            return self.groups
        true = np.eye(self.groups.shape[1])[self.known]
        return np.where(self.known[:, None] < 0, self.groups, true)


def doubt_of(groups: Any) -> Any:
    """1 for a group at even odds, and 0 if it is certain or ruled out. For arrays or tensors."""
    return 4 * groups * (1 - groups)


class ShiftRule(Document):
    """Adds shifts[group, class] to each class's score, weighted by the row's groups.

    With a `cut_off`, the positive label goes to the rows whose own log-odds then reach it. Two
    classes always have one. Other classes compete by the roots of their probabilities, since
    shifting logarithms would overturn sure predictions as readily as doubtful ones.

    `bends` add to a group's shift as far as the network doubts that the row is in that group.
    """

    kind: Literal["shifts"] = "shifts"
    criterion: Criterion
    bound: float
    setting: Bound
    positive: int
    shifts: tuple[tuple[float, ...], ...] = ()  # none if the rule is not applied
    bends: tuple[tuple[float, ...], ...] = ()  # only for equalised odds
    cut_off: float | None = None
    calibration: Calibration | None = None  # its own, so that a site's moves no decision

    @property
    def target(self) -> Target:
        return Target(self.criterion, self.bound, self.setting)

    @property
    def is_applied(self) -> bool:
        return bool(self.shifts)

    def decide(self, scores: Scores) -> np.ndarray:
        shifts, own = scores.membership @ np.array(self.shifts), scores.classes
        if self.bends:
            shifts += (scores.membership * doubt_of(scores.groups)) @ np.array(self.bends)
        each = self.calibration.apply(own, scaled=False) if self.calibration else own
        values = ROOT_SCALE * np.sqrt(each) + shifts
        if self.cut_off is not None:
            selected = log_odds_of(own, self.positive) >= self.cut_off - shifts[:, self.positive]
            values[:, self.positive] = np.where(selected, np.inf, -np.inf)
        return np.asarray(values.argmax(1))


class _EarlierRule(Document):
    """Stored models have these. They predict, and are no longer fitted."""

    is_applied: ClassVar[bool] = True

    criterion: Criterion
    max_gap: float

    @property
    def target(self) -> Target:
        return Target(self.criterion, self.max_gap)


class ThresholdRule(_EarlierRule):
    """For two classes: one threshold on the task score in each band."""

    kind: Literal["thresholds"] = "thresholds"
    positive: int
    thresholds: tuple[float, ...]

    def decide(self, scores: Scores) -> np.ndarray:
        bands = scores.bands(len(self.thresholds) // scores.groups.shape[1])
        chosen = scores.task(self.positive) >= np.array(self.thresholds)[bands]
        return np.where(chosen, self.positive, 1 - self.positive)


class OffsetRule(_EarlierRule):
    """For more classes: offsets[rate, group, class] move each class's probability."""

    kind: Literal["offsets"] = "offsets"
    offsets: tuple[tuple[tuple[float, ...], ...], ...]

    def decide(self, scores: Scores) -> np.ndarray:
        # A row counts towards a class's true-positive rate as far as it is likely to be in it.
        stakes = 1.0, scores.classes, 1 - scores.classes
        moved, membership = scores.classes.copy(), scores.membership
        for rate, offsets in zip(self.target.rates, self.offsets, strict=True):
            moved += stakes[rate] * (membership @ np.array(offsets))
        return np.asarray(moved.argmax(1))


Rule = Annotated[ShiftRule | ThresholdRule | OffsetRule, Field(discriminator="kind")]
