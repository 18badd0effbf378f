"""What a method is made of: sums over all sites, and what it learns from each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.core.queries import Answer, Query, Total
from secure_dbfed.models.spec import ModelSpec, Weights


@dataclass
class State:
    """What every site has worked out from the same totals. Simulated sites share one."""

    spec: ModelSpec
    weights: Weights
    site_rows: Mapping[str, int]  # the training rows of each site that is here, which is public
    sums: dict[str, np.ndarray] = field(default_factory=dict)  # the method's; checkpointed
    fitting: dict[str, np.ndarray] = field(default_factory=dict)  # the sums behind a fairness rule


@dataclass(frozen=True)
class SiteView:
    """All that a method has of a site. Its rows can be reached only through `ask`."""

    name: str
    round: int
    state: State
    memory: dict[str, np.ndarray]  # checkpointed, and never sent
    ask: Callable[[Query], Answer]
    planned_variance: Callable[[str], float]  # of the noise that a side release's total will have

    @property
    def share(self) -> float:
        """Of all sites' training rows."""
        return self.state.site_rows[self.name] / sum(self.state.site_rows.values())


Contribution = Answer | Mapping[str, Answer] | np.ndarray | Payload | None


@dataclass(frozen=True)
class Exchange:
    """One sum over all sites: what each puts in, and what each does with the total.

    `contribute` returns an `Answer`, several side releases' answers by name, or arrays that it has
    worked out from answers and totals.
    Without `absorb`, the total's values are kept in `state.sums`: a single array under `name`,
    and a mapping under its own keys.
    """

    name: str
    contribute: Callable[[SiteView], Contribution]
    absorb: Callable[[State, Total], None] | None = None
