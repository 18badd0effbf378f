"""What a new private run spends before it is planned: on counting its rows, and on its schema."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secure_dbfed.core.counts import common_names, noisy_counts
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.survey import Survey
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError
from secure_dbfed.notices import Notice

_COUNT_SHARE, _MOST_FOR_COUNTS = 0.04, 0.2  # of ε; at the most, a count is off by about 7
_NAME_FACTOR = 4  # a site must stand out from the noise to be named
_DELTA_OF_NAMES = 1e-9


@dataclass(frozen=True)
class PrivateSurveyor:
    epsilon: float
    delta: float | None  # unless it is to follow from the counts

    def count(self, names: Sequence[str], sites: np.ndarray) -> Survey:
        counts = noisy_counts(sites, len(names), self._for_counts).clip(1).tolist()
        return Survey(sizes=dict(zip(names, counts, strict=True)), epsilon=self._for_counts)

    def find_sites(self, names: Sequence[str], sites: np.ndarray) -> Survey:
        epsilon = _NAME_FACTOR * self._for_counts
        delta = min(_DELTA_OF_NAMES, (self.delta or 1) / 100)
        if not (sizes := common_names(names, sites, epsilon, delta)):
            raise InputError(
                f"Under this ε, a site needs about {math.log(1 / delta) / epsilon:,.0f} rows "
                "to be found, and none was. List the sites as their column's categories in a "
                "schema, or give each site a file of its own."
            )
        return Survey(sizes=sizes, epsilon=epsilon, delta=delta)

    def draft(
        self, survey: Survey, schema: Schema, tables: Sequence[Table], people: np.ndarray | None
    ) -> tuple[Survey, Schema, Sequence[Notice]]:
        from secure_dbfed.data.drafting import complete
        from secure_dbfed.data.examples import Notices
        from secure_dbfed.data.faults import Faults

        return survey, complete(schema, tables, Notices(), Faults()), ()  # TEMPORARY

    def find_shape(
        self, survey: Survey, labels: np.ndarray, groups: np.ndarray, people: np.ndarray | None
    ) -> Survey:
        return survey  # TEMPORARY

    @property
    def _for_counts(self) -> float:
        return float(f"{min(_COUNT_SHARE * self.epsilon, _MOST_FOR_COUNTS):.3g}")
