"""What a run is made of: stages, each a list of sums over all sites."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.core.answers import Answer, Total

if TYPE_CHECKING:
    from secure_dbfed.core.plan import SideRelease
    from secure_dbfed.core.queries import Query
    from secure_dbfed.models.spec import ModelSpec, Weights
    from secure_dbfed.store.arrays import Arrays

Result = TypeVar("Result")
RowsRead = Literal["training", "held-back", "test"]  # of a site's rows


@dataclass(frozen=True)
class RowsOfPeople:
    most: int = 1  # that count for one person
    mean: float = 1.0  # that count for each unit in `State.site_rows`
    design_effect: float = 1.0  # how many rows say as much as an independent one, at the worst


@dataclass
class State:
    """What every site has worked out from the same totals. Simulated sites share one."""

    spec: ModelSpec
    weights: Weights
    site_rows: Mapping[str, int]  # the training rows of each site that is here, which is public
    sums: dict[str, np.ndarray] = field(default_factory=dict)  # the method's; checkpointed
    people: RowsOfPeople = RowsOfPeople()  # for the closing sums
    left_out: str | None = None  # a site that is here only to be tested on
    # Sites that everybody knows to have no training rows, or no test rows. They add zeros.
    idle_in_training: frozenset[str] = frozenset()
    idle_in_testing: frozenset[str] = frozenset()

    def training(self, sites: Sequence[str]) -> int:
        """How many of these sites train."""
        return len(set(sites) - {self.left_out})

    @property
    def counted_rows(self) -> int:
        """About how many training rows go into a closing sum."""
        return round(sum(self.site_rows.values()) * self.people.mean)


@dataclass(frozen=True)
class SiteView:
    """All that a method or a stage has of a site. Its rows can be reached only through `ask`."""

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


Contribution = Answer | Mapping[str, Answer | np.ndarray] | np.ndarray | Payload | None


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

    def receive(self, state: State, total: Total) -> None:
        if self.absorb:
            self.absorb(state, total)
        elif isinstance(total.values, np.ndarray):
            state.sums[self.name] = total.values
        else:
            state.sums.update(total.values)


class Stage(Generic[Result]):
    """One part of a run. Each round has the sums of all stages, in the order of their list.

    A stage gets its own settings when it is made, and serves one attempt at a run. Its closing
    sums are not saved, since a resumed run makes them again from the ledgers' answers.
    """

    side_releases: Sequence[SideRelease] = ()  # each `Histogram` and `ClippedSum` that it asks for
    reads: RowsRead = "training"
    result: Result  # once its last sum has come back

    def init(self, state: State) -> None:
        """Before any sum, and before a checkpoint is restored."""

    def opening(self) -> Sequence[Exchange]:
        return ()

    def exchanges(self, round_: int) -> Sequence[Exchange]:
        return ()

    def closing(self) -> Sequence[Exchange]:
        return ()


class Rounds(Stage[Result]):
    """The one stage of a run that has rounds, and so says when a checkpoint is due."""

    rounds = 0
    rounds_per_checkpoint = 1
    copies_of_weights = 1  # that a checkpoint holds once the rounds have begun

    @property
    def has_stopped(self) -> bool:
        """Whether the rounds have ended early."""
        return False

    @property
    def last_round(self) -> int:
        return self.rounds

    def may_stop_after(self, round_: int) -> bool:
        return False

    def before_checkpoint(self, state: State, round_: int) -> None:
        """After the last sum of a round that is saved."""

    def after_rounds(self, state: State) -> None:
        """Before the closing sums."""

    def arrays(self) -> Arrays:
        """What a checkpoint holds beside the state."""
        return {}

    def restore(self, arrays: Arrays) -> None:
        """From all the arrays of a checkpoint."""
