"""A number's bounds and scale, from noised histograms alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from secure_dbfed.core.cell_queries import FRACTION, OCTAVES, WHOLE, ZERO

# In deviations of the noise. Among hundreds of empty keys, hardly one passes the first bar.
# The second is for a few keys where rows are expected.
SURE, LIKELY = 4.5, 2.3
_USUAL = (OCTAVES >= 1) & (OCTAVES <= 1024)
_MOST_BINS = 32


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    integer: bool
    log: bool = False

    @property
    def span(self) -> float:
        return self.high - self.low

    @property
    def is_settled(self) -> bool:
        """Whether closer bounds would hardly change the inputs."""
        return self.log or self.span <= (4 if self.integer else abs(self.high) * 1e-9)

    def edges(self, units: float, deviation: float) -> np.ndarray:
        """As many equal bins as would stand out of the noise."""
        bins = int(np.clip(units / deviation / 1.5, 8, _MOST_BINS))
        if not self.integer:
            return np.linspace(self.low, self.high, bins + 1)
        width = math.ceil((self.span + 1) / bins)
        return np.asarray(
            self.low - 0.5 + width * np.arange(math.ceil((self.span + 1) / width) + 1)
        )

    def narrowed(
        self, edges: np.ndarray, counts: np.ndarray, units: float, deviation: float
    ) -> "Range":
        """Without the outer bins that hold next to nothing."""
        first, last = (_first_filled(one, units, deviation) for one in (counts, counts[::-1]))
        if first + last >= len(counts):
            return self
        margin = int(_hides_tails(units, deviation))
        low, high = edges[max(first - margin, 0)], edges[-1 - max(last - margin, 0)]
        if self.integer:
            low, high = low + 0.5, max(high - 0.5, low + 1.5)
        return replace(self, low=max(float(low), self.low), high=float(high))

    def counts_rows(self, counts: np.ndarray, units: float, deviation: float) -> bool:
        """Whether whole numbers are spread evenly from nought to about the number of rows."""
        if not self.integer or not 0 <= self.low < units / 8 or not units < self.high < 2 * units:
            return False
        inner = counts[np.flatnonzero(counts > counts.max() / 2)[0] :][1:]
        inner = inner[: max(0, round(units / max(counts.max(), 1)) - 2)]
        chance = math.sqrt(deviation**2 + max(counts.max(), 0))
        return len(inner) >= 4 and float(inner.std()) < min(1.5 * chance, inner.mean() / 4)


def rough_range(
    counts: Mapping[str, int], units: float, deviation: float
) -> tuple[Range | None, float]:
    """From a histogram of magnitudes: the range if any number shows, and how many numbers do."""
    whole, fraction = (np.array([counts[key] for key in keys]) for keys in (WHOLE, FRACTION))
    either = np.maximum(whole, fraction)
    seen = either > SURE * deviation
    if not np.delete(seen, ZERO).any():
        best = np.argmax(np.where(_USUAL, either, -np.inf))
        others = sum(n for key in ("missing", "word") if (n := counts[key]) > LIKELY * deviation)
        unexplained = units - others - whole[ZERO]
        seen[best] = min(either[best], unexplained) > LIKELY * deviation and _hides_tails(
            units, deviation
        )
    if not seen.any():
        return None, 0.0
    likely = either > LIKELY * deviation
    seen[ZERO] |= whole[ZERO] > 3 * deviation
    while (beside := likely & ~seen & (np.roll(seen, 1) | np.roll(seen, -1))).any():
        seen |= beside
    integer = not (
        fraction[seen] > np.minimum(whole[seen].clip(LIKELY * deviation), 3 * deviation)
    ).any()
    rows = np.where(seen, (whole + (0 if integer else fraction)).clip(1), 0)
    first, last = np.flatnonzero(seen)[[0, -1]]
    # An octave is named for its end that is further from zero. Thin tails reach one further.
    low = OCTAVES[first] / 4 if first > ZERO else OCTAVES[first] * 2
    high = OCTAVES[last] / 4 if last < ZERO else OCTAVES[last] * 2
    if integer and first >= ZERO and high <= 8:  # small codes end where they are seen to end
        low, high = 0, max(high / 2, 1)  # of nothing but zeros, any other number stands out as 1
    if integer:
        low, high = math.floor(low), math.ceil(high)
    quartile = OCTAVES[np.searchsorted(rows.cumsum(), 0.75 * rows.sum())]
    log = high - low > 100 and quartile - low <= (high - low) / 16
    return Range(float(low), float(high), integer, bool(log)), float(rows.sum())


def shared_range(
    least: Mapping[str, int], greatest: Mapping[str, int], units: float, deviation: float
) -> Range | None:
    """For like columns, from the magnitudes of each row's least and greatest number."""
    ends, integer = [], True
    for counts in least, greatest:
        whole, fraction = (np.array([counts[key] for key in keys]) for keys in (WHOLE, FRACTION))
        bar = max(SURE * deviation, units / 50)
        ends.append(OCTAVES[np.maximum(whole, fraction) > bar])
        integer &= bool(fraction.max() <= bar)
    if not all(map(len, ends)):
        return None
    low, high = min(ends[0][0], 0.0), max(ends[1][-1], 0.0)
    return Range(float(low), float(high if high > low else 1), integer)


def _first_filled(counts: np.ndarray, units: float, deviation: float) -> int:
    """The first bin that stands out of the noise, alone or with those just before it."""
    bar = units / 2000 + 2.7 * deviation
    with_earlier = np.convolve(counts, np.ones(3))[: len(counts)] / math.sqrt(3)
    filled = np.flatnonzero(np.maximum(counts, with_earlier) > bar)
    return int(filled[0]) if len(filled) else len(counts)


def _hides_tails(units: float, deviation: float) -> bool:
    return deviation > units / 100
