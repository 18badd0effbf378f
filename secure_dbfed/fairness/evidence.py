"""What evaluated rows can show of a target's metric, and how many more would show enough."""

from dataclasses import dataclass, replace

import numpy as np

from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.bootstrap import CONFIDENCE, RESAMPLES
from secure_dbfed.fairness.confusion import ratio
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.fairness.noised import rate_interval

_MOST_GROWTH = 1000.0


@dataclass(frozen=True)
class Evidence:
    """Arrays are [rate, group, class], of the target's rates and classes, in independent rows."""

    target: Target
    hits: np.ndarray
    rows: np.ndarray
    compared: np.ndarray  # marks the rates that count
    deviation: float | np.ndarray = 0.0  # as `rate_interval` takes it
    classes: int = 2

    @property
    def rates(self) -> np.ndarray:
        return np.where(self.compared, ratio(self.hits, self.rows).clip(0, 1), np.nan)

    def interval(self) -> tuple[float, float]:
        """Every pair of groups gets Newcombe's interval from exact Clopper–Pearson limits, on a
        log scale for a ratio. All hold together, by Bonferroni. An empty cell could have any rate.
        """
        first, second = np.nonzero(~np.eye(self.rows.shape[-2], dtype=bool))
        by_group, setting = np.moveaxis(self.compared, -2, 0), self.target.setting
        pairs = by_group[first] & by_group[second]
        if not pairs.any():
            return 0.0, 1.0
        count = self.compared.sum() if setting == "min_group_recall" else pairs.sum() // 2
        confidence = 1 - (1 - CONFIDENCE) / count
        low, high = rate_interval(self.hits, self.rows, self.deviation, self.classes, confidence)
        if setting == "min_group_recall":
            return float(low[self.compared].min()), float(high[self.compared].min())
        rates = np.nan_to_num(ratio(self.hits, self.rows), nan=0.5).clip(0, 1)
        ends = [np.moveaxis(one, -2, 0) for one in (low, rates, high)]
        with np.errstate(divide="ignore", invalid="ignore"):
            low, rates, high = np.log(ends) if setting == "min_ratio" else ends
            up, down, difference = high - rates, rates - low, rates[first] - rates[second]
            least = (difference - np.hypot(down[first], up[second]))[pairs]
            most = (difference + np.hypot(up[first], down[second]))[pairs]
            # A rate of 0 has no logarithm, and the limits themselves then give the bounds.
            least = np.fmax(least, (low[first] - high[second])[pairs])
            most = np.fmin(most, (high[first] - low[second])[pairs])
        least, most = max(0.0, float(least.max())), float(most.max())
        is_whole = (self.rows > 0)[self.compared].all()
        if setting == "min_ratio":
            return float(np.exp(-most) * is_whole), float(np.exp(-least))
        return least, min(1.0, most) if is_whole else 1.0

    def verdict(self) -> str:
        """Of the compared rates alone."""
        best, worst = sorted(map(self.target.excess, self.interval()))
        return "met" if worst <= 0 else "missed" if best > 0 else "inconclusive"

    def if_fair(self) -> "Evidence":
        """Every group has the rate of all of them together."""
        hits, rows = (np.sum(a * self.compared, 1, keepdims=True) for a in (self.hits, self.rows))
        return replace(self, hits=self.rows * (hits / rows.clip(1e-9)).clip(0, 1))

    def by_chance(self) -> float | None:
        """The mean of what a perfectly fair rule shows, through sampling and any noise."""
        generator = np.random.default_rng(0)  # the same counts always get the same figure
        rate, shape = np.nan_to_num(self.if_fair().rates), (RESAMPLES, *self.rows.shape)
        rows, cells = self.rows.round().clip(1).astype(int), self.classes
        noise = self.deviation * np.sqrt(cells * ((1 - rate) ** 2 + (cells - 1) * rate**2))
        hits = generator.binomial(rows, rate, shape) + generator.normal(0, noise, shape)
        drawn = np.where(self.compared, (hits / rows).clip(0, 1), np.nan)
        figures = metrics.of_target(self.target, drawn)
        return None if np.isnan(figures).all() else round(float(np.nanmean(figures)), 3)

    def rows_to_settle(self, rows: float) -> int | None:
        """How many, in place of these `rows`, if the rates and the noise stayed as they are."""

        def settles(growth: float) -> bool:
            grown = replace(self, hits=self.hits * growth, rows=self.rows * growth)
            return grown.verdict() != "inconclusive"

        if settles(1) or not settles(_MOST_GROWTH):
            return None
        low, high = 1.0, _MOST_GROWTH
        for _ in range(10):
            middle = (low * high) ** 0.5
            low, high = (low, middle) if settles(middle) else (middle, high)
        unit = 10 ** max(int(np.log10(max(rows * high, 1))) - 1, 0)
        return int(np.ceil(rows * high / unit) * unit)
