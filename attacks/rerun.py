"""A whole run again from its first weights, through the real driver, on rows of the audit's choice.

Training stores no site's messages. A rerun sends ones that are distributed as those were.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np

from secure_dbfed.adaptation.method import PLAIN_UPDATE
from secure_dbfed.aggregation.base import Payload
from secure_dbfed.attacks.reconstruction.observation import CannotAttackError
from secure_dbfed.attacks.replay import Wiretap, replayed_rows, update_in
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.core.answers import Answer
from secure_dbfed.core.outer_sums import OuterSum
from secure_dbfed.core.queries import Histogram, Model, Query
from secure_dbfed.core.rows import ExactRows
from secure_dbfed.data.examples import Examples
from secure_dbfed.federation.driver import drive
from secure_dbfed.federation.messages import Turn
from secure_dbfed.federation.site import Site, Upload
from secure_dbfed.federation.stage import RowsRead, SiteView, State
from secure_dbfed.methods.local import own_weights
from secure_dbfed.models.spec import Weights
from secure_dbfed.runs.assembly import stages_after
from secure_dbfed.stages.cut_off import PlacingCutOff
from secure_dbfed.stages.network.model import NetworkModel
from secure_dbfed.stages.network.stage import Training
from secure_dbfed.stages.proxies import PROXIES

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
class _WatchedSite(Site):
    by_group: list[tuple[SentCounts, np.ndarray]] = field(default_factory=list)

    def view(
        self, state: State, model: Model, round_: int, part: RowsRead = "training"
    ) -> SiteView:
        view = super().view(state, model, round_, part)

        def ask(query: Query) -> Answer:
            answer = view.ask(query)
            if isinstance(query, Histogram) and any(
                axis in ("group", "group-or-none") for axis in query.by
            ):
                values, index = Upload.of(answer).arrays["values"], query.index
                cells = values.size // (len(state.spec.groups) + ("group-or-none" in query.by))
                counts = SentCounts(query.name, round_ if index is None else index, cells)
                self.by_group.append((counts, values))
            elif isinstance(query, OuterSum) and query.name == PROXIES:
                # All its columns together tell a group's size no better than two cells would.
                values = Upload.of(answer).arrays["values"]
                self.by_group.append((SentCounts(PROXIES, 0, cells=2), values))
            return answer

        return replace(view, ask=ask)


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
    simulation, trainer = target.simulation, target.trainer
    plans = target.plans if defended else []
    if not plans:
        trainer = trainer.changed(private=False)
    names = [f"site {n}" for n in range(len(sites))]
    if target.spec.adaptation:  # its method tells the sources from the targets by name
        if target.is_one_of_many:
            raise CannotAttackError("An adaptation cannot be repeated from one site's rows.")
        names = list(target.spec.adaptation.domains)
    sizes = {name: rows.size(private=bool(plans)) for name, rows in zip(names, sites, strict=True)}
    parties, no_rows = [], ExactRows(simulation.test.select(np.arange(0)))
    for index, (name, rows) in enumerate(zip(names, sites, strict=True)):
        own = replayed_rows(rows, plans[index] if plans else None, len(sites))
        parties.append(_WatchedSite(name, index, own, no_rows))
    state = State(target.spec, deepcopy(target.first), sizes)
    sent: dict[SentCounts, None] = {}

    def overhear(turn: Turn, site: int, reply: Payload) -> None:
        sent.update(dict.fromkeys(_counts_in(reply, parties[site])))
        if (
            listener
            and turn.exchange != PLAIN_UPDATE
            and (update := update_in(reply, state.weights))
        ):
            listener(turn.round, state.weights, site, trainer.as_gradient(update))

    # The search for a cut-off counts nothing by group, and earlier releases planned none.
    after = stages_after(
        simulation.config, len(target.spec.classes), schema=simulation.dataset.schema
    )
    after = [stage for stage in after if not isinstance(stage, PlacingCutOff)]
    stages = [Training(simulation.method, trainer), *(s for s in after if s.reads != "test")]
    rounds = [*range(1, target.rounds + 1), *[trainer.schedule.rounds + 1] * closing]
    model = NetworkModel(trainer, state)
    tap = Wiretap(stages, state, model, parties, only_rounds=rounds, overhear=overhear)
    drive(tap, tap.adder)
    return Rerun(own_weights(state.weights, parties[0].memory), list(sent))


def _counts_in(reply: Payload, site: _WatchedSite) -> Iterator[SentCounts]:
    """A method may also keep an answer at the site, and then nobody can attack it."""
    while site.by_group:
        counts, values = site.by_group.pop(0)
        if any(np.array_equal(values.ravel(), part.ravel()) for part in reply.values()):
            yield counts
