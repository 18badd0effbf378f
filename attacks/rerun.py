"""A whole run again from its first weights, through the real driver, on rows of the audit's choice.

Training stores no site's messages. A rerun sends ones that are distributed as those were.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.attacks.reconstruction.observation import CannotAttackError
from secure_dbfed.attacks.replay import Wiretap, replayed_guard, update_in
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.core.queries import Answer, Histogram, Query
from secure_dbfed.core.rows import Mechanism
from secure_dbfed.data.examples import Examples
from secure_dbfed.federation.driver import drive
from secure_dbfed.federation.messages import Turn
from secure_dbfed.federation.site import Site, packed
from secure_dbfed.federation.stage import State
from secure_dbfed.methods.local import own_weights
from secure_dbfed.models.spec import Weights
from secure_dbfed.stages.network.trainer import Trainer

# The round, the weights that it began with, the site's number, and the update that it sent.
Listener = Callable[[int, Weights, int, Weights], None]


@dataclass(frozen=True)
class SentCounts:
    """A histogram that leaves a site, and that has `cells` cells for each sensitive group."""

    name: str
    index: int
    cells: int


@dataclass(frozen=True)
class Rerun:
    final: Weights  # in a local run, the first site's
    counts: list[SentCounts]


@dataclass
class _WatchedMechanism(Mechanism):
    by_group: list[tuple[SentCounts, np.ndarray]] = field(default_factory=list)

    def answer(self, query: Query, state: State, round_: int, share: float) -> Answer:
        answer = super().answer(query, state, round_, share)
        if isinstance(query, Histogram) and any(_splits_groups(axis) for axis in query.by):
            values, index = packed(answer)[0]["values"], query.index
            cells = values.size // len(state.spec.groups)
            counts = SentCounts(query.name, round_ if index is None else index, cells)
            self.by_group.append((counts, values))
        return answer


def rerun(
    target: AuditedRun,
    sites: Sequence[Examples],
    *,
    defended: bool,
    closing: bool = False,
    listener: Listener | None = None,
) -> Rerun:
    """If `defended`, `sites` stand for the run's own, in order, and clip and noise as those did.

    With `closing`, the sums for calibration and for a fairness rule follow the rounds.
    """
    session, trainer = target.simulation.session, target.simulation.learner.trainer
    plans = target.plans if defended else []
    if not plans:
        trainer = Trainer(trainer.network, trainer.objective, trainer.schedule)
    names = [f"site {n}" for n in range(len(sites))]
    if target.spec.adaptation:  # its method tells the sources from the targets by name
        if target.is_one_of_many:
            raise CannotAttackError("An adaptation cannot be repeated from one site's rows.")
        names = list(target.spec.adaptation.domains)
    sizes = {name: rows.size(private=bool(plans)) for name, rows in zip(names, sites, strict=True)}
    mechanisms, no_rows = [], target.simulation.test.select(np.arange(0))
    for index, (rows, size) in enumerate(zip(sites, sizes.values(), strict=True)):
        plan = plans[index].model_copy(update={"rows": size}) if plans else None
        guard = replayed_guard(plan, len(sites)) if plan else None
        releases = session.method.side_releases
        mechanisms.append(_WatchedMechanism(index, rows, no_rows, trainer, releases, guard))
    state = State(target.spec, deepcopy(target.first), sizes)
    sent: dict[SentCounts, None] = {}

    def overhear(turn: Turn, site: int, reply: Payload) -> None:
        sent.update(dict.fromkeys(_counts_in(reply, mechanisms[site])))
        if listener and (update := update_in(reply, state.weights)):
            listener(turn.round, state.weights, site, update)

    parties = [Site(name, one) for name, one in zip(sizes, mechanisms, strict=True)]
    rounds = [*range(1, target.rounds + 1), *[session.rounds + 1] * closing]
    tap = Wiretap(session.method, state, parties, only_rounds=rounds, overhear=overhear)
    drive(tap, tap.adder)
    return Rerun(own_weights(state.weights, parties[0].memory), list(sent))


def _splits_groups(axis: object) -> bool:
    return axis[0] == "band" if isinstance(axis, tuple) else axis == "group"


def _counts_in(reply: Payload, mechanism: _WatchedMechanism) -> Iterator[SentCounts]:
    """A method may also keep an answer at the site, and then nobody can attack it."""
    while mechanism.by_group:
        counts, values = mechanism.by_group.pop(0)
        if any(np.array_equal(values.ravel(), part.ravel()) for part in reply.values()):
            yield counts
