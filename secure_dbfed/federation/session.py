"""The sites' side of every run: the order of the sums, forfeited rounds and checkpoints."""

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import groupby

import numpy as np

from secure_dbfed.aggregation.base import Adder, Payload, Sealer
from secure_dbfed.aggregation.plain import PlainAdder, PlainSealer
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.queries import Total
from secure_dbfed.core.release import is_spare
from secure_dbfed.errors import InputError, SecureDbfedError, listing
from secure_dbfed.federation.attendance import Attendance
from secure_dbfed.federation.handover import Handover
from secure_dbfed.federation.journal import Saving
from secure_dbfed.federation.messages import (
    NOT_STARTED,
    Begin,
    Progress,
    RefusedError,
    RemainingSums,
    Turn,
)
from secure_dbfed.federation.meter import Meter
from secure_dbfed.federation.reserve import Reserve
from secure_dbfed.federation.site import Site, is_update, packed, unpacked
from secure_dbfed.federation.stage import Contribution, Exchange, SiteView, State
from secure_dbfed.methods.method import Method
from secure_dbfed.stages.network.curves import LearningCurves
from secure_dbfed.stages.network.stopping import EarlyStopping
from secure_dbfed.stages.network.trainer import Trainer
from secure_dbfed.store.arrays import under
from secure_dbfed.store.attendance import Span, extended
from secure_dbfed.store.checkpoint import Checkpoint, Checkpoints

EVALUATION = "evaluation"


@dataclass
class Session:
    """The sites in this process: all of a simulation, or one of a federation across machines.

    They share one network and one state and reply in turn, so memory does not grow with their
    number. In a simulation the session is itself the driver's transport.
    """

    method: Method
    state: State
    sites: Sequence[Site]
    meter: Meter | None = None  # under encryption
    checkpoints: Checkpoints | None = None  # a replay has none
    only_rounds: Sequence[int] | None = None  # a replay runs these, and no closing sums
    attendance: Attendance = field(default_factory=Attendance)
    curves: LearningCurves | None = field(default=None, init=False)
    stopping: EarlyStopping | None = field(default=None, init=False)
    forfeited: tuple[int, ...] = field(default=(), init=False)
    absences: tuple[Span, ...] = field(default=(), init=False)  # in the rounds so far
    test_counts: Total | None = field(default=None, init=False)  # once the run is complete
    _turns: deque[tuple[Turn, Exchange]] | None = field(default=None, init=False)
    _blocks: dict[int, list[int]] = field(default_factory=dict, init=False)  # by their first round
    _round: int = field(default=NOT_STARTED, init=False)
    _reserve: Reserve | None = field(default=None, init=False)
    _closing: int | None = field(default=None, init=False)
    _topic: str = field(default="", init=False)  # of the sum that is under way

    def __post_init__(self) -> None:
        self.method.init(self.state)

    @property
    def rounds(self) -> int:
        return self._trainer.schedule.rounds

    @property
    def ledgers(self) -> list[Ledger]:
        return [guard.ledger for guard in self._guards]

    @property
    def adder(self) -> Adder:
        return self.meter or PlainAdder()

    def progress(self) -> Mapping[str, Progress]:
        """The sites of one session save together, so the first speaks for all."""
        if not self.checkpoints:
            return {self.sites[0].name: Progress()}
        saved, attendance = tuple(self.checkpoints.by_round()), self.attendance
        newest, is_finished = max(saved, default=NOT_STARTED), self.checkpoints.folder.is_finished
        paid = {round_ for ledger in self.ledgers for round_ in ledger.trained_rounds()}
        past = (
            self.checkpoints.read(newest)[1].absences if saved and attendance.may_lose_sites else ()
        )
        has_spare = all(any(map(is_spare, ledger.plan.releases)) for ledger in self.ledgers)
        progress = Progress(
            checkpoints=saved,
            paid=paid | attendance.rounds_with_others(),
            has_folder=True,
            has_sent=any(self._saving.charges()) or newest > NOT_STARTED,
            absent=next((span.absent for span in past if newest in span.rounds), ()),
            closings=attendance.open_closings(has_spare=has_spare, is_finished=is_finished),
            is_finished=is_finished,
        )
        return {self.sites[0].name: progress}

    def handover(self, after: int) -> Handover:
        state = self.state
        if self.checkpoints is None and after == NOT_STARTED:
            first = Checkpoint(round=after, spec=state.spec, charges=())
            return Handover(first, state.weights, state.sums)
        if self.checkpoints is None or after not in self.checkpoints.by_round():
            raise RefusedError(f"The site has no checkpoint after round {after}.")
        arrays, checkpoint = self.checkpoints.read(after)
        return Handover(checkpoint, under("weights", arrays), under("sums", arrays))

    def begin(self, request: Begin, handover: Handover | None = None) -> RemainingSums:
        after, self._closing = request.after_round, request.closing
        if self._turns is not None:
            raise RefusedError("The coordinator began the run twice.")
        if self.method.config.encrypt and not self.meter:
            raise SecureDbfedError("An encrypted run needs its keys, so nothing was sent.")
        if self.checkpoints:
            self._restore(request, handover)
        for guard in self._guards:
            guard.absent = self.attendance.absent
            if self.meter:
                guard.sites = self.meter.sites
        rounds = [r for r in range(max(after, 0) + 1, self.rounds + 1) if r not in self.forfeited]
        rounds = [] if self.has_stopped else rounds
        if self.checkpoints and self.checkpoints.folder.is_finished:
            if rounds:
                raise RefusedError("The site has finished this run, and trains no further in it.")
            for ledger in self.ledgers:
                ledger.is_closed = True
        size = self._trainer.schedule.rounds_per_checkpoint if self.checkpoints else 1
        blocks = (list(block) for _, block in groupby(rounds, lambda r: (r - 1) // size))
        self._blocks = {block[0]: block for block in blocks}
        self._hold_room_after(after)
        rounds += [self.rounds + 1] * (request.closing is not None)
        rounds = rounds if self.only_rounds is None else [*self.only_rounds]
        sums = [(one, r) for r in [0] * (after < 0) + rounds for one in self._exchanges(r)]
        self._turns = deque(
            (Turn(exchange=exchange.name, round=round_, phase=phase), exchange)
            for exchange, round_ in sums
            for phase in ("send", "receive")
        )
        named = tuple((exchange.name, round_) for exchange, round_ in sums)
        saved = tuple(block[-1] for block in self._blocks.values())
        absences = reduce(self._with_absences, self._blocks.values(), self.absences)
        return RemainingSums(
            rounds=self.rounds, forfeited=self.forfeited, sums=named, saved=saved, absences=absences
        )

    def ask(self, turn: Turn, payload: Payload) -> Iterator[Payload]:
        if not self._turns or self._turns[0][0] != turn:
            raise RefusedError("The coordinator asked for a step out of order.")
        exchange = self._turns.popleft()[1]
        if turn.phase == "send":
            if self._round != turn.round:
                self._begin_round(turn.round)
            # Masks are bound to the model, so sites that hold different ones get no sum.
            self._topic = turn.topic + (f" on {_digest(self.state.weights)}" if self.meter else "")
            return (self._send(site, exchange, turn) for site in self.sites)
        self._receive(exchange, turn, payload)
        if self.checkpoints and self.is_between_blocks:
            self._watch(turn.round)
            with self._noting_shortage():
                self.save(turn.round)
            if self.has_stopped:
                self._turns = deque(one for one in self._turns if one[0].round > self.rounds)
                self._blocks = {}
            # Before the reply, since that lets the other sites pay for the next block.
            self._hold_room_after(turn.round)
        return iter([{}] * len(self.sites))

    def hold_room(self, block: Sequence[int]) -> None:
        """Make sure that these rounds can be saved. Without DP a lost round costs nothing."""
        if self.checkpoints and (ledgers := self.ledgers):
            folder, schedule = self.checkpoints.folder, self._trainer.schedule
            self._reserve = self._reserve or Reserve(folder, ledgers, schedule)
            self._reserve.hold(block, self.state, self._saving.arrays())

    def close(self) -> None:
        if self._reserve:
            self._reserve.release()

    @property
    def is_complete(self) -> bool:
        """Whether the last of the closing sums has come back."""
        return self._turns is not None and not self._turns and self._round > self.rounds

    @property
    def has_stopped(self) -> bool:
        """Whether early stopping has ended the rounds."""
        return self.stopping is not None and self.stopping.has_stopped

    @property
    def is_between_blocks(self) -> bool:
        """A block is the rounds from one checkpoint to the next."""
        following = self._turns[0][0].round if self._turns else self.rounds + 1
        return following != self._round and (following in self._blocks or following > self.rounds)

    def save(self, round_: int) -> None:
        self._saving.save(round_, self.forfeited, self.absences)

    @property
    def _saving(self) -> Saving:
        assert self.checkpoints is not None
        return Saving(
            self.checkpoints,
            self.state,
            self.sites,
            self.ledgers,
            self.meter,
            self.curves,
            self.stopping,
        )

    @property
    def _guards(self) -> list[PrivacyGuard]:
        return [site.mechanism.guard for site in self.sites if site.mechanism.guard]

    def _with_absences(self, spans: tuple[Span, ...], block: Sequence[int]) -> tuple[Span, ...]:
        absent = self.attendance.absent
        return (
            extended(spans, Span(first=block[0], last=block[-1], absent=absent))
            if absent
            else spans
        )

    def _hold_room_after(self, round_: int) -> None:
        if block := next((one for first, one in self._blocks.items() if first > round_), None):
            self.hold_room(block)
        else:  # the closing sums can be repeated, so nothing is left to lose
            self.close()

    def _noting_shortage(self) -> AbstractContextManager[None]:
        return self._reserve.learning() if self._reserve else nullcontext()

    @property
    def _trainer(self) -> Trainer:
        return self.sites[0].mechanism.trainer

    @property
    def _sealer(self) -> Sealer:
        return self.meter or PlainSealer()

    def _exchanges(self, round_: int) -> Sequence[Exchange]:
        method = self.method
        if round_ <= self.rounds:
            exchanges = method.exchanges(round_) if round_ else method.opening()
        elif self.state.spec.clients or self.state.spec.adaptation:  # each site judges by itself
            exchanges = method.closing()
        else:
            exchanges = (*method.closing(), Exchange(EVALUATION, self._count_tests, self._judge))
        names = [exchange.name for exchange in exchanges]
        if len(set(names)) < len(names):
            raise InputError(f"The sums of a round need distinct names, not {listing(names)}.")
        return exchanges

    def _begin_round(self, round_: int) -> None:
        self._round = round_
        self._keep_round_start(round_)
        if round_ > self.rounds and self.stopping and self.stopping.best_round:
            self.state.weights = self.stopping.best_weights
        if block := self._blocks.get(round_):
            self.attendance.note_rounds(block)
            self.absences = self._with_absences(self.absences, block)
            if len(block) > 1:
                PrivacyGuard.prepay_all(self._guards, block)
        elif round_ > self.rounds and self._closing is not None:
            self.attendance.note_closing(self._closing)
            for guard in self._guards:
                guard.closing = self._closing

    def _watch(self, round_: int) -> None:
        if self.curves and round_:
            self.curves.record(self.state, round_)
            if self.stopping:
                self.stopping.consider(self.state.weights, round_)

    def _send(self, site: Site, exchange: Exchange, turn: Turn) -> Payload:
        with self._noting_shortage():
            values, share = packed(exchange.contribute(site.view(self.state, turn.round)))
        return self._sealer.seal(
            values, topic=self._topic, client=site.mechanism.index, share=share
        )

    def _receive(self, exchange: Exchange, turn: Turn, payload: Payload) -> None:
        state, opened = self.state, self._sealer.open(payload, topic=self._topic)
        total = unpacked(opened, tuple(state.site_rows))
        if self._trainer.schedule.is_summed and is_update(opened):
            change = self._trainer.step_together(
                total.values, state.weights, state.sums, turn.round
            )
            total = replace(total, values=change)
        if exchange.absorb:
            exchange.absorb(state, total)
        elif isinstance(total.values, np.ndarray):
            state.sums[exchange.name] = total.values
        else:
            state.sums.update(total.values)

    def _count_tests(self, view: SiteView) -> Contribution:
        site = next(site for site in self.sites if site.name == view.name)
        return site.mechanism.test_counts(
            self.state, noised=bool(self.method.config.noise_test_counts)
        )

    def _judge(self, state: State, total: Total) -> None:
        self.test_counts = total

    def _keep_round_start(self, round_: int) -> None:
        if self.checkpoints and 1 <= round_ <= self.rounds and not self.state.spec.clients:
            ends_block = round_ % self._trainer.schedule.rounds_per_checkpoint == 0
            may_be_last = ends_block and self.stopping and self.stopping.may_stop_after(round_)
            last = round_ if may_be_last else self.rounds
            self.checkpoints.keep_round_start(self.state.weights, round_, last)

    def _restore(self, request: Begin, handover: Handover | None) -> None:
        after, state, saving = request.after_round, self.state, self._saving
        (own,) = self.progress().values()
        if request.closing not in (*own.closings, *[None] * own.is_finished):
            raise RefusedError("The site has begun those closing sums with other sites.")
        if after < 0 and self.attendance.absent:
            raise RefusedError("Every site takes part in the opening sums.")
        if after in own.checkpoints:
            checkpoint = saving.restore(after)
            if handover:
                handover.require_fit(after, state.spec, state.weights, same=True)
                state.weights = {name: handover.weights[name] for name in state.weights}
        elif handover and self.attendance.may_lose_sites and 0 <= after <= self.rounds:
            checkpoint = saving.catch_up(handover, after)
        else:
            raise RefusedError(f"The site has no checkpoint after round {after}.")
        # The site's own records have the last word on what was paid for, whatever it is told.
        lost = sorted(r for r in {*request.forfeited, *own.paid} if after < r <= self.rounds)
        self.forfeited = tuple(sorted({*checkpoint.forfeited, *lost}))
        self.absences = checkpoint.absences
        for round_ in () if own.is_finished else lost:
            self._keep_round_start(round_)


def _digest(weights: Payload) -> str:
    hasher = hashlib.sha256()
    for name in sorted(weights):
        hasher.update(np.ascontiguousarray(weights[name]).reshape(-1).data)
    return hasher.hexdigest()
