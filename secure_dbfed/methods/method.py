"""What a method is made of: sums over all sites, and what it learns from each."""

from collections.abc import Sequence

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.answers import Total
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import Train
from secure_dbfed.federation.stage import Contribution, Exchange, SiteView, State
from secure_dbfed.models.spec import Weights


class Method:
    """Subclass this and register it. As it stands it is FedAvg.

    This one takes half a step:

        class Cautious(Method):
            def absorb(self, state, total):
                for name, change in total.values.items():
                    state.weights[name] += change / 2

    Simulated sites share one instance, and a resumed run makes a new one. So keep whatever
    changes in `state.sums` or `site.memory`, and never in the instance. Only an exchange's `absorb`
    may change `state.weights`.
    """

    side_releases: Sequence[SideRelease] = ()  # each `Histogram` and `ClippedSum` that it asks for
    slice_per_group = False  # the head has one slice for each group, as DBFed's does
    reads_moments = False  # Adam's, in `state.sums`, where a GPU otherwise leaves them out of date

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

    def updated_by(self, exchange: str, state: State) -> tuple[Weights, Weights]:
        """The weights that a summed step is for, and where the optimiser keeps their moments."""
        return state.weights, state.sums

    def absorb(self, state: State, total: Total) -> None:
        for name, values in state.weights.items():
            values += total.values[name]
