"""DBFed ("Debiasing Federated Learning Framework based on Domain-Independent").

It is FedAvg with one slice of the head for each group. The loss is in `models.objective`.
"""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.fairness.groups import default_min_group_size
from secure_dbfed.privacy.plan import SideRelease
from secure_dbfed.protocol.method import Exchange, Method, SiteView, State
from secure_dbfed.protocol.queries import Answer, Histogram, Total

GROUP_COUNTS = "group-counts"


class DBFed(Method):
    side_releases = (SideRelease(GROUP_COUNTS, count=1, share=0.02),)
    slice_per_group = True

    def opening(self) -> Sequence[Exchange]:
        return (Exchange(GROUP_COUNTS, _count_groups, self._choose_slices),)

    def _choose_slices(self, state: State, total: Total) -> None:
        """A slice that few rows train is mostly noise, and must not have a vote in the average."""
        least = self.config.min_group_size
        if least is None:
            least = default_min_group_size(sum(state.site_rows.values()), state.spec.slices)
        sizes, deviation = total.values, np.sqrt(total.variance or 0)
        voting = np.flatnonzero((sizes >= least) & (sizes > 2 * deviation))
        if not len(voting):  # someone must vote, so take those that have any rows
            voting = np.flatnonzero(sizes > 2 * deviation)
        if 0 < len(voting) < state.spec.slices:
            state.spec = state.spec.model_copy(update={"active_slices": tuple(voting.tolist())})


def _count_groups(site: SiteView) -> Answer:
    return site.ask(Histogram(GROUP_COUNTS, ["group"]))
