"""A number's bounds and scale, from noised histograms alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from secure_dbfed.core.cell_queries import FRACTION, OCTAVES, TEXTS, WHOLE, ZERO

# In deviations of the noise. Hardly one of hundreds of empty keys is sure, and hardly one of dozens
# is clear. The last bar is for a key where rows are expected.
SURE, CLEAR, LIKELY = 4.5, 3.5, 2.0
_USUAL = (OCTAVES >= 1) & (OCTAVES <= 1024)
_SMALL = (OCTAVES >= 0.5) & (OCTAVES <= 4)
_FEWEST_BINS, _MOST_BINS = 8, 32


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

    def edges(self, numbers: float, deviation: float) -> np.ndarray:
        """As many equal bins as would stand out of the noise."""
        if self == CALENDAR:
            return np.linspace(self.low, self.high, _DECADES + 1)
        bins = int(np.clip(numbers / deviation / 1.5, _FEWEST_BINS, _MOST_BINS))
        if not self.integer:
            return np.linspace(self.low, self.high, bins + 1)
        width = float(math.ceil((self.span + 1) / bins))
        steps = np.arange(math.ceil((self.span + 1) / width) + 1)
        return np.asarray(self.low - 0.5 + width * steps)

    def narrowed(
        self, edges: np.ndarray, counts: np.ndarray, numbers: float, deviation: float
    ) -> "Range":
        """Without the outer bins that hold next to nothing."""
        few = numbers / 2000
        filled = _grown(counts > few + CLEAR * deviation, counts > few + deviation)
        fullest = int(counts.argmax())
        # An outer bin also takes all that lies beyond it, so it says little of where that is.
        overflows = (fullest == 0 and self.low) or (fullest == len(counts) - 1 and self.high)
        if overflows or not filled.any():
            return self
        first, last = np.flatnonzero(filled)[[0, -1]]
        # Tails that are too thin to be seen may well matter.
        are_codes = self.integer and edges[1] - edges[0] == 1 and first < last
        margin = int(deviation > numbers / 100 and not are_codes) + (last - first) // 8
        low, high = edges[max(first - margin, 0)], edges[min(last + margin + 1, len(counts))]
        if self.integer:
            low, high = low + 0.5, max(high - 0.5, low + 1.5)
        return replace(self, low=float(low), high=float(high))

    def counts_rows(self, counts: np.ndarray, units: float, deviation: float) -> bool:
        """Whether whole numbers are spread evenly from nought to about the number of rows."""
        if not (self.integer and 0 <= self.low < units / 8 and units < self.high < 2 * units):
            return False
        inner = counts[counts > counts.max() / 2][1:-1]
        if len(inner) < 4 or inner.sum() < units / 2:
            return False
        chance = math.sqrt(deviation**2 + inner.mean())
        return bool(inner.std() < min(1.5 * chance, inner.mean() / 8))


# Dates are looked for from 1850 to 2250, since some clinical data is moved into the 22nd century.
CALENDAR, _DECADES = Range(-120 * 365.25, 280 * 365.25, integer=False), 40  # in days since 1970


def far_octaves(counts: Mapping[str, int], deviation: float) -> dict[str, float]:
    """The keys of a few magnitudes that lie far beyond all others, with the ends of those."""
    whole, fraction = _by_octave(counts)
    either = np.maximum(whole, fraction) * (OCTAVES != 0)
    seen = _grown(either > SURE * deviation, either > LIKELY * deviation)
    sizes = np.unique(np.abs(OCTAVES[seen]))
    # Small whole numbers get a knot each, so no gap among them does harm.
    least = 0 if fraction[seen].max(initial=0) > SURE * deviation else 32
    beyond = [b for a, b in pairwise(sizes[-4:]) if b >= max(8 * a, least)]
    far = np.flatnonzero(seen & (np.abs(OCTAVES) >= min(beyond, default=np.inf)))
    return {keys[place]: float(OCTAVES[place]) for place in far for keys in (WHOLE, FRACTION)}


def rough_range(
    counts: Mapping[str, int], units: float, deviation: float, *, is_input: bool = True
) -> tuple[Range | None, float]:
    """From a histogram of magnitudes: the range if any number shows, and how many numbers do."""
    whole, fraction = _by_octave(counts)
    texts = [counts[key] for key in TEXTS if key == "missing" or counts[key] > LIKELY * deviation]
    either = np.maximum(whole, fraction)
    seen = either > SURE * deviation
    seen[ZERO] = False
    if not seen.any() and deviation > units / 100:
        explained = whole[ZERO] + sum(max(count, 0) for count in texts)
        best = np.argmax(np.where(_USUAL, either, -np.inf))
        seen[best] = min(either[best], units - explained) > (LIKELY + 0.5) * deviation
    seen = _grown(seen, either > LIKELY * deviation)
    seen[ZERO] = whole[ZERO] > CLEAR * deviation
    if not seen.any():
        return None, 0.0
    integer = fraction[seen].max() < min(CLEAR * deviation, whole[seen].max())
    if is_input and integer and np.abs(OCTAVES[seen]).max() <= 4:
        # What looks like a small code may be a measurement, thinly spread beside many zeros. Then
        # rows are unaccounted for, and the fractions of the nearby octaves stand out together.
        # A target or a group would be refused for that, which takes surer evidence.
        known = [*whole[seen], *texts]
        hidden = (units - sum(known)) / math.sqrt(len(known)) / deviation
        spread = fraction[_SMALL].sum() / math.sqrt(_SMALL.sum()) / deviation
        integer = min(hidden, spread) < 0.5 or hidden + spread < SURE or sum(known) > 0.9 * units
        if not integer or (hidden > CLEAR and sum(known) < 0.75 * units):
            seen = seen | ((OCTAVES >= 1) & (OCTAVES <= 2))
    rows = np.where(seen, (whole + (0 if integer else fraction)).clip(1), 0)
    first, last = np.flatnonzero(seen)[[0, -1]]
    # An octave is named for its end that is further from zero. Thin tails reach one further.
    low, high = min(2 * OCTAVES[first], 0), max(2 * OCTAVES[last], 0)
    if integer and first >= ZERO and high <= (16 if deviation > units / 60 else 2):
        # Small codes end where they are seen to end. Beside zeros, any other number counts as 1.
        low = OCTAVES[first] // 2 + 1 if ZERO < first < last else 0
        high = max(OCTAVES[last], 1)
    quartile = OCTAVES[np.searchsorted(rows.cumsum(), 0.75 * rows.sum())]
    log = high - low > 100 and quartile - low <= (high - low) / 16
    return Range(float(low), float(high), bool(integer), bool(log)), float(rows.sum())


def shared_range(
    least: Mapping[str, int], greatest: Mapping[str, int], units: float, deviation: float
) -> Range | None:
    """For like columns, from the magnitudes of each row's least and greatest number."""
    seen = np.array([_by_octave(least), _by_octave(greatest)]) > max(SURE * deviation, units / 50)
    if not len(ends := OCTAVES[seen.any(axis=(0, 1))]):
        return None
    low, high = min(float(ends[0]), 0.0), max(float(ends[-1]), 0.0)
    return Range(low, high if high > low else 1.0, integer=not seen[:, 1].any())


def _by_octave(counts: Mapping[str, int]) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers and fractions, without the noise in keys that no number can have."""
    whole, fraction = (np.array([counts[key] for key in keys]) for keys in (WHOLE, FRACTION))
    return whole * (np.rint(OCTAVES) == OCTAVES), fraction * (OCTAVES != 0)


def _grown(seen: np.ndarray, likely: np.ndarray) -> np.ndarray:
    """With the likely keys that adjoin those seen."""
    while (beside := likely & ~seen & np.convolve(seen, [True] * 3)[1:-1]).any():
        seen = seen | beside
    return seen
