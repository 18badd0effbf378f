"""Tables' cells before there is a schema, and the only way to a histogram of them.

Gaussian releases compose exactly, also when each one's noise is chosen after the last was seen.
So all answers together count as one release, whose 1/σ² is the allowance.

Text is not known beforehand, so it comes out only above a threshold (Wilkins et al., 2024). Leave
aside the values that only the added person holds, and that is a Gaussian release. Those values
stay below their thresholds with probability 1 - δ, whatever else came out. Every outcome thus
keeps at least 1 - δ of its probability, so δ adds to the run's in both directions, without e^ε.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import get_args

import numpy as np

from secure_dbfed.core.cell_queries import Bins, Counts, Extremes, Magnitudes, Units, Values
from secure_dbfed.core.units import People, unit_of
from secure_dbfed.data.table import Table
from secure_dbfed.errors import BudgetError

_Known = Units | Magnitudes | Extremes | Bins


@dataclass(frozen=True)
class Noised:
    counts: dict[str, dict[str, int]]  # by column, and then by key
    deviation: float


class PrivateCells:
    """Cells under ε. Whoever builds this charges for the whole `allowance` and `delta` first."""

    def __init__(
        self, tables: Sequence[Table], people: np.ndarray | None, allowance: float, delta: float
    ) -> None:
        """`people` has the person of each row, one table after another."""
        from secure_dbfed.core import guard  # its noise needs torch

        self.allowance, self.delta, self.unit = allowance, delta, unit_of(people is not None)
        self._unspent, self._unspent_delta = 1.0, 1.0
        self._generator = guard.secure_generator()
        self._tables = list(tables)
        if people is not None:
            drawn = np.zeros(len(people), bool)
            drawn[People(people).one_row_each(self._generator)] = True
            parts = np.split(drawn, np.cumsum([len(table) for table in tables])[:-1])
            self._tables = [t.select(np.flatnonzero(p)) for t, p in zip(tables, parts, strict=True)]

    @property
    def unspent(self) -> float:
        """The share of the allowance that is left."""
        return self._unspent

    def histogram(self, query: _Known, share: float) -> Noised:
        """Every key is known beforehand, and comes out whether or not a row has it."""
        # By exact type: a subclass would be shown the cells, and could misstate its sensitivity.
        if type(query) not in get_args(_Known):
            raise BudgetError(f"{type(query).__name__} is no histogram over known keys.")
        return self._answer(query, share, -math.inf)

    def common_values(self, query: Values, share: float, delta_share: float) -> Noised:
        """The values whose noised count is too high to be one person's."""
        if type(query) is not Values:
            raise BudgetError(f"{type(query).__name__} is no histogram of values.")
        self._unspent_delta = _less(self._unspent_delta, delta_share)
        # A person has one value in each column. Alone it counts 1, and rounding adds up to a half.
        rarity = -NormalDist().inv_cdf(self.delta * delta_share / len(query.names))
        return self._answer(query, share, rarity)

    def _answer(self, query: _Known | Values, share: float, rarity: float) -> Noised:
        self._unspent = _less(self._unspent, share)
        multiplier = 1 / math.sqrt(self.allowance * share)
        exact: Counts = query.count(self._tables)
        deviation = multiplier * query.sensitivity
        counts: dict[str, dict[str, int]] = {name: {} for name in query.names}
        for (name, key), count in self._noised(exact, query.sensitivity, multiplier).items():
            if count >= 1.5 + rarity * deviation:
                counts[name][key] = count
        return Noised(counts, deviation)

    def _noised(self, exact: Counts, sensitivity: float, multiplier: float) -> Counts:
        """In sorted order, which says nothing of the rows', and in whole numbers."""
        noise = np.rint(self._generator.normal(0.0, sensitivity * multiplier, len(exact)))
        return {key: exact[key] + int(one) for key, one in zip(sorted(exact), noise, strict=True)}


def _less(unspent: float, share: float) -> float:
    if not 0 < share <= unspent:
        raise BudgetError("The schema's allowance is spent, so nothing more was released.")
    return unspent - share
