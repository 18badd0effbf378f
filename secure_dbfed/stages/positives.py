"""One closing sum of the positive rows by their scores. It is made only without DP."""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.core.answers import Answer, Total
from secure_dbfed.core.queries import Histogram
from secure_dbfed.fairness.confusion import Axis
from secure_dbfed.fairness.overfitting import EDGES
from secure_dbfed.federation.stage import Exchange, RowsRead, SiteView, Stage, State


class CountingPositives(Stage[np.ndarray]):
    def __init__(self, part: RowsRead) -> None:
        self.reads, self._name = part, f"{part}-positives"

    def closing(self) -> Sequence[Exchange]:
        return (Exchange(self._name, self._count, self._keep),)

    def _count(self, site: SiteView) -> Answer:
        positive = site.state.spec.positive
        axes: list[Axis] = [("log-odds", positive, EDGES), ("label", positive)]
        return site.ask(Histogram(self._name, axes, index=0))

    def _keep(self, state: State, total: Total) -> None:
        self.result = total.values[:, 1]
