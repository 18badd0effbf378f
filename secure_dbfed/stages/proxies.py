"""The search for inputs that stand in for the groups: one sum of counts by bin and group."""

import math
from collections.abc import Sequence

import numpy as np

from secure_dbfed.core.answers import Answer, Total
from secure_dbfed.core.outer_sums import OuterSum
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.fairness.proxies import ColumnBins, strongest_proxies
from secure_dbfed.fairness.sections import Proxy
from secure_dbfed.federation.stage import Exchange, SiteView, Stage, State

PROXIES = "proxy-counts"


class FindingProxies(Stage[list[Proxy] | None]):
    side_releases = (SideRelease(PROXIES, 1, share=0.02),)

    def __init__(self, bins: ColumnBins | None) -> None:
        """A plan of the releases needs no `bins`."""
        self._bins = bins

    def closing(self) -> Sequence[Exchange]:
        return (Exchange(PROXIES, self._count, self._keep),)

    def _count(self, site: SiteView) -> Answer:
        assert self._bins is not None
        (groups, classes), norm = (
            site.state.spec.vocabulary.shape,
            math.sqrt(len(self._bins.places)),
        )
        # The last line is for the rows without a group.
        by_cell = np.repeat(np.eye(groups + 1)[:, None], classes, 1)
        return site.ask(OuterSum(PROXIES, self._bins.matrix, norm, by_cell=by_cell, index=0))

    def _keep(self, state: State, total: Total) -> None:
        assert self._bins is not None
        # Rounded, so that the last bits of an encrypted sum do not reach the report.
        counts, variance = total.values.round(2), round(total.variance or 0, 6)
        # Over all rows, they are what a validation measures drift from.
        state.sums[PROXIES] = np.stack(np.broadcast_arrays(counts.sum(1), variance * len(counts.T)))
        tables = {column: counts[place, :-1] for column, place in self._bins.places.items()}
        effect = 1.0 if variance else state.people.design_effect  # under DP a person weighs 1
        self.result = strongest_proxies(tables, self._bins.sides, variance, effect)
