"""Which groups' exact rates rest on enough rows for a gap. The others are named as unmeasured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TypeVar

import numpy as np

from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.bootstrap import fairness_intervals, proportion_interval
from secure_dbfed.fairness.confusion import Margins, parts_and_bases, ratio
from secure_dbfed.fairness.criteria import CRITERIA, KINDS, SELECTION, Target, metric_of
from secure_dbfed.fairness.evidence import Evidence
from secure_dbfed.fairness.person_bootstrap import as_independent
from secure_dbfed.parts import SMALLEST_SHOWN

T = TypeVar("T")

FEWEST_RELIABLE_ROWS = 30
PLAIN_GAP = 0.1  # a gap that is surely this large is told, however wide its interval

_STEP = 0.05  # of the bounds on a hidden gap


@dataclass(frozen=True)
class Measurable:
    margins: Margins
    positive: int
    sizes: np.ndarray  # [rate, group, class]: the independent rows behind each rate
    compared: np.ndarray  # marks the rates that go into a gap

    @classmethod
    def of(cls, margins: Margins, positive: int, by_person: Margins | None = None) -> "Measurable":
        """A rate needs 30 rows. Ten do if there is nothing better, or if it surely stands apart."""
        sizes = parts_and_bases(margins)[1].astype(float)
        if by_person:  # Kish's effective size, since one person's many rows are no sample
            sizes = np.fmin(sizes, ratio(sizes**2, parts_and_bases(by_person)[1].var(1)))
        rates, large = np.nan_to_num(margins.rates), sizes >= FEWEST_RELIABLE_ROWS
        low, high = proportion_interval(rates * sizes, sizes)
        is_apart = low > rates.max(1, where=large, initial=0, keepdims=True) + PLAIN_GAP
        is_apart |= high < rates.min(1, where=large, initial=1, keepdims=True) - PLAIN_GAP
        is_needed = is_apart | (large.sum(1, keepdims=True) < 2)
        return cls(margins, positive, sizes, large | (is_needed & (sizes >= SMALLEST_SHOWN)))

    @property
    def judged(self) -> list[int]:
        classes = self.sizes.shape[-1]
        return [self.positive] if classes == 2 else list(range(classes))

    def fairness(self, margins: Margins | None = None) -> dict[str, np.ndarray]:
        """Of its own margins, or of others for the same rows."""
        return self._each(lambda own: metrics.fairness(own(margins or self.margins), self.positive))

    def intervals(self, resampled: Margins) -> dict[str, tuple[float, float] | None]:
        return self._each(
            lambda own: fairness_intervals(own(self.margins), own(resampled), self.positive)
        )

    def unmeasured(self, target: Target, groups: Sequence[str]) -> list[str]:
        """The groups that this gap leaves out, in any class."""
        return list(compress(groups, np.asarray(~self.evidence(target).compared.all((0, 2)))))

    def evidence(self, target: Target, by_person: Margins | None = None) -> Evidence:
        judged = target.judged(self.sizes.shape[-1], self.positive)
        parts = *parts_and_bases(self.margins), self.compared
        hits, rows, compared = (part[target.rates][..., judged] for part in parts)
        if by_person:
            drawn = (part[target.rates][..., judged] for part in parts_and_bases(by_person))
            hits, rows = as_independent(hits, rows, *(one.swapaxes(0, 1) for one in drawn))
        return Evidence(target, hits, rows, compared)

    def rough_gaps(self) -> tuple[dict[str, float], dict[str, float]]:
        """Bounds on each gap for counts that are known only to ten. They allow for sampling too,
        since a reader will take them for an interval."""
        low, high = rough_interval(np.nan_to_num(self.margins.rates), self.sizes)

        def bound(top: np.ndarray, bottom: np.ndarray, rounded: np.ufunc) -> dict[str, float]:
            top = top.max(1, where=self.compared, initial=0)
            gaps = (top - bottom.min(1, where=self.compared, initial=1))[:, self.judged].clip(0)
            steps = {one: gaps[Target(one).rates].max() / _STEP for one in CRITERIA}
            return {metric_of(one): round(rounded(n) * _STEP, 2) for one, n in steps.items()}

        return bound(low, high, np.floor), bound(high, low, np.ceil)

    def _each(
        self, figures: Callable[[Callable[[Margins], Margins]], dict[str, T]]
    ) -> dict[str, T]:
        """The paper's metrics are defined over all classes, so they leave out whole groups only."""
        kept = self.compared[SELECTION].any(-1)
        of_groups = figures(lambda margins: margins.only(kept))
        of_rates = figures(lambda margins: replace(margins, withheld=list(~self.compared)))
        return of_groups | {
            one.metric: of_rates[one.metric] for one in KINDS if one.metric in of_rates
        }


def rough_interval(rates: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A 95% interval that is the same for all small counts, and for all that leave few rows."""
    ten, counts = SMALLEST_SHOWN, (rates * rows).round(6)
    low, leaves_few = counts // ten * ten, (rows - counts).round(6) < ten
    fewest = np.where(leaves_few & (low > 0), rows - ten, low)
    most = np.where(leaves_few, rows, low + ten)
    return proportion_interval(fewest, rows)[0], proportion_interval(most, rows)[1]
