"""Queries on a table's cells as they were read, for a cohort table. Each answer is by class.

A person counts once, with or without DP, and their rows share that weight.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from secure_dbfed.core.queries import Model, Sample, positive_norm
from secure_dbfed.core.units import row_weights


@dataclass(frozen=True)
class CellCounts:
    """For each column of `edges` in turn: the missing cells, and the others between its edges."""

    name: str
    edges: Mapping[int, np.ndarray]  # by a column's place
    index: int = 0

    @property
    def sensitivity(self) -> float:
        """A row falls in one bin of each column."""
        return positive_norm(self.name, math.sqrt(len(self.edges)))

    def total(self, sample: Sample, model: Model) -> np.ndarray:
        cells, labels, weights = _parts(sample)
        classes, found = model.names.shape[1], []
        for place, edges in self.edges.items():
            own, bins = cells[:, int(place)], len(edges) + 2
            codes = 1 + np.digitize(own, np.sort(np.array(edges, float)))
            codes = np.where(np.isnan(own), 0, codes) + labels * bins
            found.append(np.bincount(codes, weights, classes * bins).reshape(classes, bins))
        return np.concatenate(found, 1, dtype=float)


@dataclass(frozen=True)
class CellMoments:
    """[class, column, power]: sums of (cell - centre) / reach, cut to ±`limit`, and its square."""

    name: str
    scales: Mapping[int, tuple[float, float]]  # a centre and a reach, by a column's place
    limit: float = 1.0
    index: int = 0

    @property
    def sensitivity(self) -> float:
        """A row adds two values for each column, and none for a missing cell."""
        limit = positive_norm(self.name, self.limit)
        return positive_norm(self.name, math.sqrt(len(self.scales) * (limit**2 + limit**4)))

    def total(self, sample: Sample, model: Model) -> np.ndarray:
        cells, labels, weights = _parts(sample)
        classes, limit = model.names.shape[1], float(self.limit)
        found = np.zeros((classes, len(self.scales), 2))
        for column, (place, (centre, reach)) in enumerate(self.scales.items()):
            scaled = (cells[:, int(place)] - float(centre)) / float(reach)
            scaled = np.nan_to_num(scaled).clip(-limit, limit)
            for power in (1, 2):
                found[:, column, power - 1] = np.bincount(labels, weights * scaled**power, classes)
        return found


def _parts(sample: Sample) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows = sample.rows
    assert rows.cells is not None
    weights = np.ones(len(rows)) if rows.people is None else row_weights(rows.people, 1)
    return rows.cells, rows.labels, weights
