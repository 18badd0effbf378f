"""DBFed ("Debiasing Federated Learning Framework based on Domain-Independent").

It is FedAvg with one slice of the head for each group. The loss is in `models.objective`.
"""

from dataclasses import replace

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.fairness.confusion import count_cells
from secure_dbfed.federation.site import Consensus, Exchange, Site
from secure_dbfed.methods.fedavg import fedavg
from secure_dbfed.methods.method import Method
from secure_dbfed.privacy.plan import SideRelease

GROUP_COUNTS = "group-counts"


def _count_groups(site: Site, round_: int) -> Payload:
    exact = count_cells((site.consensus.spec.slices,), site.examples.groups)
    counts, variance = site.release(GROUP_COUNTS, round_, exact)
    return {"counts": counts, "variance": np.array([variance])}


def _choose_slices(consensus: Consensus, total: Payload) -> None:
    """A slice that no row trains is noise, and would only blur the average."""
    present = np.flatnonzero(total["counts"] > 2 * np.sqrt(total["variance"]))
    if 0 < len(present) < consensus.spec.slices:
        consensus.spec = consensus.spec.model_copy(
            update={"active_slices": tuple(present.tolist())}
        )


def dbfed() -> Method:
    base = fedavg()
    return replace(
        base,
        opening=(*base.opening, Exchange(GROUP_COUNTS, _count_groups, _choose_slices)),
        side_releases=(SideRelease(GROUP_COUNTS, count=1, share=0.02),),
        slice_per_group=True,
    )
