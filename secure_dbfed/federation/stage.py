"""What a method is made of: sums over all sites, and what it learns from each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import Answer, Query, Total, Train
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.models.weights import Weights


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


class Method:
    """Subclass this and register it. As it stands it is FedAvg.

    This one takes half a step:

        class Cautious(Method):
            def absorb(self, state, total):
                for name, change in total.values.items():
                    state.weights[name] += change / 2

    Simulated sites share one instance, and a resumed run makes a new one. So keep whatever
    changes in `state.sums` or `site.memory`, and never in the instance.
    """

    side_releases: Sequence[SideRelease] = ()  # each `Histogram` and `ClippedSum` that it asks for
    slice_per_group = False  # the head has one slice for each group, as DBFed's does

    def __init__(self, config: TrainConfig) -> None:
        """Every default has been filled in."""
        self.config = config

    def init(self, state: State) -> None:
        """Put the method's own arrays into `state.sums`."""

    def opening(self) -> Sequence[Exchange]:
        """The sums before the first round."""
        return ()

    def exchanges(self, round_: int) -> Sequence[Exchange]:
        """The sums of a round, from 1 up. They are listed before the run begins."""
        return (Exchange("update", self.train, self.absorb),)

    def closing(self) -> Sequence[Exchange]:
        """The sums after the last round. The evaluation follows them."""
        return ()

    def train(self, site: SiteView) -> Contribution:
        return site.ask(Train())

    def absorb(self, state: State, total: Total) -> None:
        for name, values in state.weights.items():
            values += total.values[name]
