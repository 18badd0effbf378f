"""What the two ways of fitting a rule share. A fitter sees sums over all sites, never a row.

It gets one histogram. Then, for each target, it proposes a rule `CHECKS` times, and learns from
the counts of what that rule predicts.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.fairness.confusion import Axis, Margins, parts_and_bases
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.fairness.groups import default_min_group_size, small_groups
from secure_dbfed.fairness.rules import Rule

CHECKS = 32
_FEWEST_ROWS = 10
_FEWEST_DEVIATIONS = 4


@dataclass(frozen=True)
class Fit:
    rule: Rule
    aimed_gap: float
    rates: np.ndarray  # [rate, group, class] on the training rows, estimated; NaN if left out
    errors: np.ndarray  # their standard errors, from sampling and from noise
    shares: np.ndarray  # [class]: how much of the training rows the rule gives it, estimated
    own_shares: np.ndarray  # the same for the model without a rule


class Fitter(ABC):
    """All that it knows is in `state`, so a finished run can store it and fit again."""

    def __init__(self, names: Vocabulary, known_group: bool, state: dict[str, np.ndarray]) -> None:
        self.names, self.known_group, self.state = names, known_group, state

    @abstractmethod
    def histogram_axes(self, rows: int, deviation: float) -> Sequence[Axis]:
        """The bins may follow all sites' `rows` and noise, which are public."""

    @abstractmethod
    def propose(self, target: Target, check: int) -> Rule: ...

    @abstractmethod
    def learn(self, target: Target, check: int, counts: np.ndarray) -> None: ...

    @abstractmethod
    def can_fit(self, target: Target) -> bool: ...

    @abstractmethod
    def fit(self, target: Target) -> Fit: ...

    @abstractmethod
    def group_sizes(self) -> np.ndarray:
        """Each group's training rows, as the released counts show them."""

    def outcome_axes(self, target: Target) -> Sequence[Axis]:
        """Of the counts in a check."""
        return "group", "prediction", "correct"

    def start(
        self,
        histogram: np.ndarray,
        variance: float,
        check_variance: float,
        *,
        rows: int,
        min_group_size: int | None = None,
        select_share: float | None = None,
        min_recall: float | None = None,
        errs_upward: bool = False,
    ) -> None:
        """`rows` is the public count of all sites' training rows.

        Groups under `min_group_size` do not steer a rule. It gives the positive label to
        `select_share` of the rows, or to about as many as the model does. With two classes,
        `min_recall` takes the place of that share. If it `errs_upward`, it aims at a recall that is
        higher by that recall's standard error.
        """
        if min_group_size is None:
            min_group_size = default_min_group_size(rows, len(self.names.groups))
        self.state.update(
            histogram=histogram,
            variances=np.array([variance, check_variance]),
            rows=np.array([rows]),
            min_group_size=np.array([min_group_size]),
        )
        if min_recall is not None and len(self.names.classes) == 2:
            self.state["min_recall"] = np.array([min_recall])
            if errs_upward:
                self.state["errs_upward"] = np.ones(1)
        elif select_share is not None:
            self.state["select_share"] = np.array([select_share])

    @property
    def rows(self) -> int:
        return int(self.state["rows"][0])

    @property
    def min_group_size(self) -> int:
        return int(self.state["min_group_size"][0])

    @property
    def select_share(self) -> float | None:
        return float(self.state["select_share"][0]) if "select_share" in self.state else None

    @property
    def min_recall(self) -> float | None:
        return float(self.state["min_recall"][0]) if "min_recall" in self.state else None

    def small_groups(self) -> list[str]:
        return small_groups(self.group_sizes(), self.names.groups, self.min_group_size)

    def bases(self, target: Target, actual: np.ndarray) -> np.ndarray:
        """[rate, group, class]: the rows that each rate is a share of. NaN for too few."""
        bases = parts_and_bases(Margins(actual, actual, actual))[1][target.rates]
        enough = bases >= max(_FEWEST_ROWS, _FEWEST_DEVIATIONS * self.deviation)
        enough &= ~np.isin(list(self.names.groups), self.small_groups())[:, None]
        bases = np.where(enough, bases, np.nan)
        if len(self.names.classes) == 2:
            return bases[..., [self.names.positive]]
        return bases

    @property
    def deviation(self) -> float:
        """Of the noise in a count of rows, once all of a target's checks are in."""
        return float(np.sqrt(2 * self.state["variances"][1] / CHECKS))

    def errors(self, bases: np.ndarray) -> np.ndarray:
        return np.asarray(np.sqrt(0.25 / bases + (self.deviation / bases) ** 2))

    def aim(self, target: Target, bases: np.ndarray) -> float:
        """A rule that just meets the target on its training rows misses it half the time."""
        error = np.nan_to_num(self.errors(bases)).max()
        return float(max(target.max_gap - 3 * error, target.max_gap / 2))
