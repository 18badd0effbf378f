"""What a site learns of its own rows from two releases, and the part of it that goes into a sum."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from scipy import sparse

from secure_dbfed.core.outer_sums import OuterSum
from secure_dbfed.core.queries import Histogram
from secure_dbfed.core.release import CHECKED_BINS, CHECKED_TRENDS
from secure_dbfed.data.bins import BINS, MISSING, bins_in_use
from secure_dbfed.data.schema import Column
from secure_dbfed.federation.stage import SiteView

# Sums of exact fractions with public denominators could be taken apart into each site's counts.
_LEVELS = 256
_FINE = 2.0**-24  # for variances, which are sent as powers of two
_CLEAR = 0.1  # a site whose shares deviate by less than this has a full say
_ROUGH = 0.25  # and with more than this it has none
_RARE = 0.05
_LONG_ROW = 1.3  # the square of its features, over the usual one


@dataclass(frozen=True)
class Summary:
    """Each site counts alike here whatever its size, so a large faulty site hides no others.

    Every field has been multiplied by its weight, and every variance by the square of that.
    """

    weight: np.ndarray  # by column, and last for the outcome's share and for the trends
    shares: np.ndarray  # of the values, by column and bin
    constant: np.ndarray  # by column: whether nearly all values are alike
    positives: np.ndarray  # the outcome's share
    trends: np.ndarray  # how each feature goes with the outcome, with a length of 1
    variance: np.ndarray  # by column, and last the noise and the sampling error in a trend

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {one.name: getattr(self, one.name) * _LEVELS for one in fields(self)}
        powers = np.ceil(np.log2(np.clip(self.variance / _FINE, 1, 2.0**32)))
        return {
            n: np.rint(a).astype(np.int64) for n, a in (arrays | {"variance": 2**powers}).items()
        }

    def taken_from(self, total: dict[str, np.ndarray]) -> Self:
        """The sum of all other sites."""
        rest = {name: total[name] - own for name, own in self.arrays().items()}
        scaled = {name: one / _LEVELS for name, one in rest.items()}
        return type(self)(**scaled | {"variance": rest["variance"] * _FINE})


class Profile:
    """It is made from releases with all of their noise, so the site may act on it."""

    def __init__(self, site: SiteView, columns: Sequence[Column], *, by_person: bool) -> None:
        (groups, classes), count = site.state.spec.vocabulary.shape, len(columns)
        every_row = np.ones((groups + 1, classes, 1))
        each_bin = sparse.eye_array((count + 1) * BINS)
        norm = (count + 1) ** 0.5
        answer = site.ask(OuterSum(CHECKED_BINS, each_bin, norm, by_cell=every_row, of_bins=True))
        counts, noise = answer.values.reshape(-1, BINS), answer.variance or 0.0
        # Under DP a person weighs 1. Otherwise the rows of one person may all say the same.
        is_exact = not noise and site.name not in site.state.idle_in_training
        self._effect = _rows_of_a_person(site) if by_person and is_exact else 1.0
        self.columns, self._noise = columns, noise
        in_use = np.array([bins_in_use(column) for column in columns])
        values = counts[:-1] * in_use
        # Every column counts all rows, so together they tell that number with little noise.
        self.rows = max(
            1.0, (values.sum() + counts[:-1, MISSING].sum() + counts[-1].sum()) / norm**2
        )
        self._present = present = (self.rows - counts[:-1, MISSING]).clip(1)
        self.shares = values / present[:, None]
        # Of any sum of a column's shares.
        self.chance = self._effect / 4 / present
        self.variance = noise * BINS / present**2 + self.chance
        self.is_constant = self.shares.max(1) > 0.9 - 2 * np.sqrt(noise) / present
        self.missing, self.repeats = counts[:-1, MISSING] / self.rows, counts[-1] / self.rows
        self.deviation = noise**0.5 / self.rows  # of each of those two
        self._find_trends(site)

    @property
    def is_clear(self) -> np.ndarray:
        """By column: whether its values are enough to be compared."""
        return np.asarray(self.variance < _ROUGH**2)

    def summary(self) -> Summary:
        own = np.minimum(1, _CLEAR**2 / self.variance) * self.is_clear
        of_share = min(1.0, _CLEAR**2 / self.positives_variance)
        errors = np.array([self.trend_noise, self.trend_error]) * self.clarity**2
        return Summary(
            weight=np.array([*own, of_share, self.clarity]),
            shares=self.shares * own[:, None],
            constant=self.is_constant * own,
            positives=np.array([self.positives * of_share]),
            trends=self.trends * self.clarity,
            variance=np.array([*self.variance * own**2, *errors]),
        )

    def _find_trends(self, site: SiteView) -> None:
        """A number's feature is its rank at this site, which no change of unit alters."""
        (groups, classes), count = site.state.spec.vocabulary.shape, len(self.columns)
        blocks, spreads = zip(*map(self._features, range(count)), strict=True)
        left = sparse.block_diag([*blocks, np.ones((BINS, 1))])  # the last feature counts the rows
        order = np.linspace(0, 1, classes)  # reversing several classes reverses their order
        by_cell = np.broadcast_to(np.stack([1 - order, order], 1), (groups + 1, classes, 2))
        norm = (_LONG_ROW * (count + 1)) ** 0.5
        answer = site.ask(OuterSum(CHECKED_TRENDS, left, norm, by_cell=by_cell, of_bins=True))
        sums, noise = answer.values, answer.variance or 0.0
        rows, self.spreads = max(1, sums[-1].sum()), np.concatenate(spreads)
        self.positives = share = float(np.clip(sums[-1, 1] / rows, 0, 1))
        error = (rows * share * (1 - share) + 1 + noise**0.5) * self._effect
        self.positives_variance = (noise + error) / rows**2
        is_used, noise = self.spreads > 0, noise * (share**2 + (1 - share) ** 2)
        found = sums[:-1] @ [-share, 1 - share] * is_used
        # What noise and chance add to the length says nothing of the outcome.
        whole = max(found @ found, 1e-9)
        signal = max(whole - noise * is_used.sum() - error * (self.spreads**2).sum(), whole / 100)
        # A site without any clear column has no say, or its noise would blind all the others.
        self.trends, self.clarity = found / signal**0.5, signal / whole * is_used.any()
        self.trend_noise, self.trend_error = noise / signal, error / signal

    def _features(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        """By bin, centred and with a variance of about 1 in all; and the deviation of each."""
        column, shares = self.columns[place], self.shares[place]
        seen = shares * (shares * self._present[place] > 2 * self._noise**0.5)
        seen, in_use = seen / max(seen.sum(), 1e-9), bins_in_use(column)
        if column.is_quantity:
            features = (np.cumsum(seen) - seen / 2 - 0.5)[:, None]
        else:
            features = ((np.eye(BINS) - seen) * (seen > _RARE))[:, in_use]
        features = features * in_use[:, None] * self.is_clear[place]
        spreads = np.sqrt(seen @ features**2)
        scale = max(float(np.linalg.norm(spreads)), 0.2)
        return features / scale, spreads / scale


def _rows_of_a_person(site: SiteView) -> float:
    """As a row picked at random finds it."""
    sizes = np.ceil(1.5 ** np.arange(1, 30))
    rows = site.ask(Histogram(CHECKED_BINS, [("rows-of-person", sizes)])).values
    return float(rows @ [1, *sizes] / max(1, rows.sum()))
