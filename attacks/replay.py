"""A client's round again, through the real site code, at a site that nothing can reach."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.aggregation.plain import PlainAdder, PlainSealer
from secure_dbfed.data.examples import Examples
from secure_dbfed.federation.coordinator import Coordinator, Federation, InProcess
from secure_dbfed.federation.site import Consensus, Site
from secure_dbfed.federation.step import Step
from secure_dbfed.federation.trainer import Trainer
from secure_dbfed.methods.fedavg import update_name
from secure_dbfed.methods.method import Method
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.models.weights import Weights
from secure_dbfed.privacy.guard import PrivacyGuard
from secure_dbfed.privacy.ledger import Ledger
from secure_dbfed.privacy.plan import PrivacyPlan
from secure_dbfed.privacy.release import DP_SGD


class ThrowawayLedger(Ledger):
    """A plan with no book. It is sound only because no replayed message leaves the process."""

    def __init__(self, plan: PrivacyPlan) -> None:
        self.client, self.plan = "the replayed client", plan

    def charge_training(self, round_: int) -> None:
        pass

    def charge_histogram(
        self, what: str, round_: int, noised: Callable[[], np.ndarray]
    ) -> np.ndarray:
        return noised().ravel()


@dataclass(frozen=True)
class _Wiretap:
    """A federation that keeps a copy of the update that crosses it."""

    federation: Federation
    updates: list[Payload] = field(default_factory=list)

    def ask(self, step: Step, payload: Payload) -> Iterator[Payload]:
        for reply in self.federation.ask(step, payload):
            if (step.exchange, step.phase) == ("update", "send"):
                self.updates.append(reply)
            yield reply


@dataclass(frozen=True)
class Replay:
    """One round from given global weights. Without `plans`, nothing is clipped or noised."""

    method: Method
    spec: ModelSpec
    trainer: Trainer
    plans: Sequence[PrivacyPlan]  # one for each client
    start: Weights
    round: int
    one_step: bool = False

    def update(self, client: int, rows: Examples) -> Weights:
        """The change that `client` sends when it holds `rows`, without its share of the sum."""
        site = Site(
            name="replay",
            index=client,
            examples=rows,
            test=rows,
            trainer=self.trainer,
            consensus=Consensus(self.spec, {n: w.copy() for n, w in self.start.items()}),
            sealer=PlainSealer(),
            exchanges=self.method.exchanges,
            guard=self._guard(client, len(rows)),
        )
        tap = _Wiretap(InProcess([site]))
        coordinator = Coordinator(tap, PlainAdder())
        for round_, exchanges in (0, self.method.opening), (self.round, self.method.each_round):
            for exchange in exchanges:
                coordinator.exchange(exchange.name, round_)
        (message,) = tap.updates
        return {name: message[update_name(name)] for name in self.start}

    def idle_update(self, rows: Examples) -> Weights:
        """What weight decay alone does in as many steps. Anyone can work it out."""
        nothing = np.zeros((len(self.spec.groups), len(self.spec.classes)))
        return self.undefended().trainer.train(
            self.start, rows, round_=self.round, client=0, cell_weights=nothing
        )

    def rates(self, rows: int) -> tuple[float, ...]:
        schedule = self.trainer.schedule
        steps = schedule.steps(rows)
        return tuple(schedule.rate(self.round, step / steps) for step in range(steps))

    def undefended(self) -> "Replay":
        trainer = Trainer(self.trainer.network, self.trainer.objective, self.trainer.schedule)
        return replace(self, trainer=trainer, plans=())

    def single_batch(self, size: int) -> "Replay":
        """The worst case: one plain gradient step, on rows that are all known to be in it."""
        noise = (plan.release(DP_SGD).noise_multiplier * plan.clip_norm for plan in self.plans)
        schedule = replace(
            self.trainer.schedule,
            local_epochs=1,
            batch_size=size,
            # A long step keeps small gradients from being rounded away. Noise must not diverge.
            lr=1 / max([1.0, *noise]),
            lr_schedule="constant",
            optimizer="sgd",
            weight_decay=0.0,
        )
        trainer = self.trainer
        trainer = Trainer(trainer.network, trainer.objective, schedule, trainer.clipper)
        return replace(self, trainer=trainer, one_step=True)

    def _guard(self, client: int, rows: int) -> PrivacyGuard | None:
        if not self.plans:
            return None
        plan = self.plans[client]
        if self.one_step:
            whole = tuple(r.model_copy(update={"sample_rate": 1.0}) for r in plan.releases)
            plan = plan.model_copy(update={"rows": rows, "steps_per_round": 1, "releases": whole})
        return PrivacyGuard(ThrowawayLedger(plan))


def mean_update(updates: Iterable[Weights], rows: Sequence[int]) -> Weights:
    """The coordinator's sum, in which each update counts by its rows."""
    shares = (count / sum(rows) for count in rows)
    weighted = (
        {name: values * share for name, values in update.items()}
        for update, share in zip(updates, shares, strict=True)
    )
    return dict(PlainAdder().add(weighted))
