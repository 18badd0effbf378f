"""The rounds of a run, in which a method trains the network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from secure_dbfed.core.answers import Answer, Total
from secure_dbfed.core.queries import ClippedSum, Histogram, Query
from secure_dbfed.errors import InputError, listing
from secure_dbfed.federation.stage import Contribution, Exchange, Rounds, SiteView, State
from secure_dbfed.methods.method import Method
from secure_dbfed.stages.network.curves import EarlyStopping, LearningCurves
from secure_dbfed.stages.network.trainer import Trainer
from secure_dbfed.store.arrays import Arrays, prefixed, under


@dataclass(frozen=True)
class Trained:
    rounds: int  # as planned
    curves: LearningCurves | None
    stopping: EarlyStopping | None

    @property
    def has_stopped(self) -> bool:
        return self.stopping is not None and self.stopping.has_stopped


class NoTraining(Rounds[Trained]):
    """A job without rounds has only its opening and closing sums."""

    result = Trained(0, None, None)


class Training(Rounds[Trained]):
    def __init__(
        self,
        method: Method,
        trainer: Trainer,
        curves: LearningCurves | None = None,
        stopping: EarlyStopping | None = None,
    ) -> None:
        self._method, self._trainer, self.side_releases = method, trainer, method.side_releases
        self.rounds = trainer.schedule.rounds
        self.rounds_per_checkpoint = trainer.schedule.rounds_per_checkpoint
        self._curves, self._stopping = curves, stopping
        self.result = Trained(self.rounds, curves, stopping)

    def init(self, state: State) -> None:
        self._method.init(state)
        self._trainer.begin_rounds()
        # Adam's two moments, and the sites' own weights, appear only with the first round.
        schedule = self._trainer.schedule
        moments = 2 * (schedule.is_summed and schedule.optimizer == "adam")
        self.copies_of_weights = 1 + moments + len(state.spec.clients)

    def opening(self) -> Sequence[Exchange]:
        return [self._adopted(one, 0) for one in self._method.opening()]

    def exchanges(self, round_: int) -> Sequence[Exchange]:
        return [self._adopted(one, round_) for one in self._method.exchanges(round_)]

    def closing(self) -> Sequence[Exchange]:
        return [self._adopted(one, self.rounds + 1) for one in self._method.closing()]

    @property
    def has_stopped(self) -> bool:
        return self.result.has_stopped

    @property
    def last_round(self) -> int:
        return self._stopping.last_round if self._stopping and self.has_stopped else self.rounds

    def may_stop_after(self, round_: int) -> bool:
        return self._stopping is not None and self._stopping.may_stop_after(round_)

    def before_checkpoint(self, state: State, round_: int) -> None:
        if self._trainer.resident:
            self._trainer.resident.save_moments()
        if self._curves and round_:
            self._curves.record(state, round_)
            if self._stopping:
                self._stopping.consider(state.weights, round_)

    def after_rounds(self, state: State) -> None:
        self._trainer.resident = None
        if self._stopping and self._stopping.best_round:
            state.weights = self._stopping.best_weights

    def arrays(self) -> Arrays:
        arrays = prefixed("curves", self._curves.arrays()) if self._curves else {}
        return arrays | (prefixed("best", self._stopping.best_weights) if self._stopping else {})

    def restore(self, arrays: Arrays) -> None:
        self._trainer.begin_rounds()
        if self._curves:
            self._curves.restore(under("curves", arrays))
        if self._stopping:
            self._stopping.best_weights = under("best", arrays)

    def _adopted(self, exchange: Exchange, round_: int) -> Exchange:
        """A method's sum, held to what it has declared, and with the optimiser's shared step."""

        def contribute(site: SiteView) -> Contribution:
            def ask(query: Query) -> Answer:
                self._require_declared(query)
                return site.ask(query)

            return exchange.contribute(replace(site, ask=ask))

        def absorb(state: State, total: Total) -> None:
            is_added = False  # the step, as it is, to the shared weights
            if total.is_update and self._trainer.schedule.is_summed:
                own = self._method.updated_by(exchange.name, state)
                step = self._trainer.step_together(total.values, *own, round_)
                total = replace(total, values=step)
                is_plain = getattr(exchange.absorb, "__func__", None) is Method.absorb
                is_added = is_plain and own[0] is state.weights
            elif self._trainer.resident and self._method.reads_moments:
                self._trainer.resident.save_moments()
            exchange.receive(state, total)
            if self._trainer.resident and round_:
                self._trainer.resident.settle(state.weights, by_last_step=is_added)

        return Exchange(exchange.name, contribute, absorb)

    def _require_declared(self, query: Query) -> None:
        """Also without DP, so that the mistake shows early."""
        declared = [release.what for release in self.side_releases]
        if isinstance(query, Histogram | ClippedSum) and query.name not in declared:
            raise InputError(
                f"The method asks for {query.name!r}, and its side_releases are "
                f"{listing(declared) or 'empty'}. Declare it there, so that it has a budget."
            )
