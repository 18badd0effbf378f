"""A client's round again, through the real site code, at a site that nothing can reach."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.aggregation.plain import PlainAdder
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.core.release import DP_SGD
from secure_dbfed.core.rows import ExactRows, PrivateRows, Rows
from secure_dbfed.core.sharing import Cohort
from secure_dbfed.data.examples import Examples
from secure_dbfed.errors import InputError
from secure_dbfed.federation.driver import drive
from secure_dbfed.federation.messages import Turn
from secure_dbfed.federation.session import Session
from secure_dbfed.federation.site import Site, update_name
from secure_dbfed.federation.stage import State
from secure_dbfed.methods.method import Method
from secure_dbfed.models.spec import ModelSpec, Weights
from secure_dbfed.stages.network.model import NetworkModel
from secure_dbfed.stages.network.stage import Training
from secure_dbfed.stages.network.trainer import Trainer


class ThrowawayLedger(Ledger):
    """A ledger that records nothing. That is sound only because no replay leaves the process."""

    def __init__(self, plan: PrivacyPlan) -> None:
        self.client, self.plan = "the replayed site", plan

    def charge_training(self, *rounds: int) -> None:
        pass

    def charge_histogram(
        self, what: str, round_: int, noised: Callable[[], np.ndarray], absent: object = None
    ) -> np.ndarray:
        return noised().ravel()


@dataclass
class Wiretap(Session):
    """A transport that shows every site's reply to `overhear`, with the site's number."""

    overhear: Callable[[Turn, int, Payload], None] = field(kw_only=True)

    def ask(self, turn: Turn, payload: Payload) -> Iterator[Payload]:
        for site, reply in enumerate(super().ask(turn, payload)):
            self.overhear(turn, site, reply)
            yield reply


class _Overheard(Exception):
    """The update has been sent, so the rest of the round is not needed."""


def update_in(reply: Payload, weights: Weights) -> Weights | None:
    if all(update_name(name) in reply for name in weights):
        return {name: reply[update_name(name)] for name in weights}
    return None


@dataclass(frozen=True)
class Replay:
    """One round from given global weights. Without `plans`, nothing is clipped or noised."""

    method: Method
    spec: ModelSpec
    trainer: Trainer
    plans: Sequence[PrivacyPlan]  # one for each client
    start: Weights
    round: int
    sites: int = 1  # that share the noise, if the plans say so
    one_step: bool = False

    def update(self, client: int, rows: Examples) -> Weights:
        """The change that `client` sends when it holds `rows`, without its share of the sum."""
        if self.one_step:  # every row is in the batch, as if each were a sampled person's one
            rows = replace(rows, people=None)
        size = rows.size(private=bool(self.plans))
        site = Site("replay", client, self._rows(client, rows), ExactRows(rows))
        state = State(self.spec, deepcopy(self.start), {site.name: size})
        heard: list[Weights] = []

        def overhear(turn: Turn, site: int, reply: Payload) -> None:
            if update := update_in(reply, self.start):
                heard.append(update)
                raise _Overheard

        stages, model = [Training(self.method, self.trainer)], NetworkModel(self.trainer, state)
        tap = Wiretap(stages, state, model, [site], only_rounds=[self.round], overhear=overhear)
        with suppress(_Overheard):
            drive(tap, tap.adder)
        if not heard:
            raise InputError("The method sends no update of the weights that a replay could read.")
        return self.trainer.as_gradient(heard[0])

    def mean_update(self, senders: Mapping[int, Examples]) -> Weights:
        """The coordinator's sum of these clients' updates, in which each counts by its rows."""
        total = sum(map(len, senders.values()))
        weighted = (
            {name: one * (len(rows) / total) for name, one in self.update(client, rows).items()}
            for client, rows in senders.items()
        )
        return dict(PlainAdder().add(weighted))

    def idle_update(self, rows: Examples) -> Weights:
        """What weight decay alone does in as many steps. Anyone can work it out."""
        nothing = np.zeros((len(self.spec.groups), len(self.spec.classes)))
        return self.undefended().trainer.train(
            self.start, ExactRows(rows), round_=self.round, cell_weights=nothing
        )

    def rates(self, rows: int) -> tuple[float, ...]:
        schedule = self.trainer.schedule
        if schedule.is_summed:  # what is sent is the change of one plain step at a rate of 1
            return (1.0,)
        steps = schedule.steps(rows)
        return tuple(schedule.rate(self.round, step / steps) for step in range(steps))

    def undefended(self) -> "Replay":
        return replace(self, trainer=self.trainer.changed(private=False), plans=())

    def noiseless(self) -> "Replay":
        """Clipped as in the run. Anyone can work that out for rows that they hold."""
        silent = {"noise_multiplier": 0.0, "colluding_sites": None}
        each = ((p, tuple(r.model_copy(update=silent) for r in p.releases)) for p in self.plans)
        return replace(self, plans=[p.model_copy(update={"releases": own}) for p, own in each])

    def as_drawn(self) -> "Replay":
        """A summed step, of which the rows that it is given are the sample."""
        schedule = replace(self.trainer.schedule, common_rate=1.0)
        return replace(self, trainer=self.trainer.changed(schedule), one_step=True)

    def single_batch(self, size: int) -> "Replay":
        """The worst case: one plain gradient step, on rows that are all known to be in it."""
        noise = (plan.release(DP_SGD).noise_multiplier * plan.clip_norm for plan in self.plans)
        shared = any(plan.colluding_sites for plan in self.plans)  # that takes a summed step
        schedule = replace(
            self.trainer.schedule,
            local_epochs=None if shared else 1,
            local_steps=1 if shared else None,
            common_rate=1.0 if shared else None,
            batch_size=size,
            # A long step keeps small gradients from being rounded away. Noise must not diverge.
            lr=1.0 if shared else 1 / max([1.0, *noise]),
            lr_schedule="constant",
            optimizer="sgd",
            weight_decay=0.0,
        )
        return replace(self, trainer=self.trainer.changed(schedule), one_step=True)

    def _rows(self, client: int, rows: Examples) -> Rows:
        plan = self.plans[client] if self.plans else None
        if plan and self.one_step:
            whole = tuple(r.model_copy(update={"sample_rate": 1.0}) for r in plan.releases)
            plan = plan.model_copy(update={"steps_per_round": 1, "releases": whole})
        return replayed_rows(rows, plan, self.sites)


def replayed_rows(rows: Examples, plan: PrivacyPlan | None, sites: int) -> Rows:
    """Clipped and noised as the plan says, however many they are."""
    if plan is None:
        return ExactRows(rows)
    plan = plan.model_copy(update={"rows": rows.size(private=True)})
    return PrivateRows(rows, ThrowawayLedger(plan), Cohort(sites))


def replayed_guard(plan: PrivacyPlan, sites: int) -> PrivacyGuard:
    """The noise alone."""
    return PrivacyGuard(ThrowawayLedger(plan), Cohort(sites))
