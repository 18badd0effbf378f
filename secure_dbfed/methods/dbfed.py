"""DBFed ("Debiasing Federated Learning Framework based on Domain-Independent").

It is FedAvg with one slice of the head for each group. The loss is in `models.objective`.
"""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.privacy.plan import SideRelease
from secure_dbfed.protocol.method import Exchange, Method, SiteView, State
from secure_dbfed.protocol.queries import Answer, Histogram, Total

GROUP_COUNTS = "group-counts"


class DBFed(Method):
    side_releases = (SideRelease(GROUP_COUNTS, count=1, share=0.02),)
    slice_per_group = True

    def opening(self) -> Sequence[Exchange]:
        return (Exchange(GROUP_COUNTS, _count_groups, _choose_slices),)


def _count_groups(site: SiteView) -> Answer:
    return site.ask(Histogram(GROUP_COUNTS, ["group"]))


def _choose_slices(state: State, total: Total) -> None:
    """A slice that no row trains is noise, and would only blur the average."""
    present = np.flatnonzero(total.values > 2 * np.sqrt(total.variance or 0))
    if 0 < len(present) < state.spec.slices:
        state.spec = state.spec.model_copy(update={"active_slices": tuple(present.tolist())})
