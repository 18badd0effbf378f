"""The sites' side of every run: the order of the sums, forfeited rounds and checkpoints."""

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import groupby
from typing import Any

import numpy as np

from secure_dbfed.aggregation.base import Adder, Payload
from secure_dbfed.aggregation.plain import PlainAdder, PlainSealer
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.queries import Model
from secure_dbfed.core.rows import PrivateRows
from secure_dbfed.errors import InputError, listing
from secure_dbfed.federation.attendance import Attendance
from secure_dbfed.federation.handover import Handover
from secure_dbfed.federation.journal import (
    FINISHED,
    Journal,
    arrays_of,
    memory_prefix,
    no_checkpoint,
)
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
from secure_dbfed.federation.site import Site, Upload
from secure_dbfed.federation.stage import Exchange, Result, Rounds, Stage, State
from secure_dbfed.store.arrays import Arrays
from secure_dbfed.store.attendance import Span, extended

_Sum = tuple[Stage[Any], Exchange]


@dataclass
class Session:
    """The sites in this process: all of a simulation, or one of a federation across machines.

    They share one model and one state and reply in turn, so memory does not grow with their number.
    """

    stages: Sequence[Stage[Any]]
    state: State
    model: Model  # of that state
    sites: Sequence[Site]
    meter: Meter | None = None  # under encryption
    journal: Journal | None = None  # a replay has none
    only_rounds: Sequence[int] | None = None  # a replay runs these, and no others
    forfeited: tuple[int, ...] = field(default=(), init=False)
    absences: tuple[Span, ...] = field(default=(), init=False)  # in the rounds so far

    def __post_init__(self) -> None:
        (self.training,) = (stage for stage in self.stages if isinstance(stage, Rounds))
        self.rounds = self.training.rounds
        self._attendance = self.journal.attendance if self.journal else Attendance()
        self._sealer = self.meter or PlainSealer()
        # Without DP a round that cannot be saved costs nothing.
        self._reserve = Reserve(self.journal) if self.journal and self.journal.ledgers else None
        self._turns: deque[tuple[Turn, _Sum]] | None = None
        self._blocks: dict[int, list[int]] = {}  # by their first round
        self._round = NOT_STARTED
        self._closing: int | None = None
        self._sent = "", Upload()  # the topic and the form of the sum that is under way
        for stage in self.stages:
            stage.init(self.state)

    @property
    def adder(self) -> Adder:
        return self.meter or PlainAdder()

    @property
    def is_complete(self) -> bool:
        """Whether the last of the closing sums has come back."""
        return self._turns is not None and not self._turns and self._round > self.rounds

    @property
    def is_between_blocks(self) -> bool:
        """A block is the rounds from one checkpoint to the next."""
        following = self._turns[0][0].round if self._turns else self.rounds + 1
        return following != self._round and (following in self._blocks or following > self.rounds)

    @property
    def sums(self) -> int:
        """Of the whole run so far as it was trained, whatever attempts that took."""
        rounds = (r for r in range(1, self.training.last_round + 1) if r not in self.forfeited)
        return sum(len(self._sums(round_)) for round_ in (0, *rounds, self.rounds + 1))

    def result(self, kind: type[Stage[Result]]) -> Result | None:
        """None if the run has no such stage, or has not finished it."""
        found = (stage for stage in self.stages if isinstance(stage, kind))
        return getattr(next(found, None), "result", None)

    def progress(self) -> Mapping[str, Progress]:
        return {self.sites[0].name: self.journal.progress() if self.journal else Progress()}

    def begin(self, request: Begin, handover: Handover | None = None) -> RemainingSums:
        after, self._closing = request.after_round, request.closing
        if self.journal:
            self._restore(self.journal, request, handover)
        rounds = [r for r in range(max(after, 0) + 1, self.rounds + 1) if r not in self.forfeited]
        rounds = [] if self.training.has_stopped else rounds
        if rounds and self.journal and self.journal.is_finished:
            raise RefusedError(FINISHED)
        size = self.training.rounds_per_checkpoint if self.journal else 1
        blocks = (list(block) for _, block in groupby(rounds, lambda r: (r - 1) // size))
        self._blocks = {block[0]: block for block in blocks}
        self._hold_room_after(after)
        rounds += [self.rounds + 1] * (request.closing is not None)
        rounds = rounds if self.only_rounds is None else [*self.only_rounds]
        sums = [(one, r) for r in [0] * (after < 0) + rounds for one in self._sums(r)]
        self._turns = deque(
            (Turn(exchange=one[1].name, round=round_, phase=phase), one)
            for one, round_ in sums
            for phase in ("send", "receive")
        )
        named = tuple((exchange.name, round_) for (_, exchange), round_ in sums)
        saved = tuple(block[-1] for block in self._blocks.values())
        absences = reduce(self._with_absences, self._blocks.values(), self.absences)
        return RemainingSums(
            rounds=self.rounds, forfeited=self.forfeited, sums=named, saved=saved, absences=absences
        )

    def ask(self, turn: Turn, payload: Payload) -> Iterator[Payload]:
        if not self._turns or self._turns[0][0] != turn:
            raise RefusedError("The coordinator asked for a step out of order.")
        stage, exchange = self._turns.popleft()[1]
        if turn.phase == "send":
            if self._round != turn.round:
                self._begin_round(turn.round)
            # Masks are bound to the model, so sites that hold different ones get no sum.
            topic = turn.topic + (f" on {_digest(self.state.weights)}" if self.meter else "")
            return (self._sealed(*one, topic) for one in self._uploads(stage, exchange))
        (topic, upload), state = self._sent, self.state
        summed = self._sealer.open(payload, topic=topic)
        exchange.receive(state, upload.total(summed, tuple(state.site_rows)))
        if self.journal and self.is_between_blocks:
            self.training.before_checkpoint(state, turn.round)
            self.save(turn.round)
            if self.training.has_stopped:
                self._turns = deque(one for one in self._turns if one[0].round > self.rounds)
                self._blocks = {}
            # Before the reply, since that lets the other sites pay for the next block.
            self._hold_room_after(turn.round)
        return iter([{}] * len(self.sites))

    def save(self, round_: int) -> None:
        assert self.journal is not None
        state, sites = self.state, self.sites
        self.journal.save(self._arrays(), state, sites, round_, self.forfeited, self.absences)

    def hold_room(self, block: Sequence[int]) -> None:
        """Make sure that these rounds can be saved."""
        if self._reserve:
            self._reserve.hold(block, self.training, self.state, self._arrays())

    def close(self) -> None:
        if self._reserve:
            self._reserve.release()

    def _sums(self, round_: int) -> list[_Sum]:
        def of(stage: Stage[Any]) -> Sequence[Exchange]:
            if round_ > self.rounds:
                return stage.closing()
            return stage.exchanges(round_) if round_ else stage.opening()

        sums = [(stage, exchange) for stage in self.stages for exchange in of(stage)]
        names = [exchange.name for _, exchange in sums]
        if len(set(names)) < len(names):
            raise InputError(f"The sums of a round need distinct names, not {listing(names)}.")
        return sums

    def _begin_round(self, round_: int) -> None:
        self._round = round_
        self._keep_round_start(round_)
        if block := self._blocks.get(round_):
            self._attendance.note_rounds(block)
            self.absences = self._with_absences(self.absences, block)
            if len(block) > 1:
                private = (site.rows for site in self.sites if isinstance(site.rows, PrivateRows))
                PrivateRows.prepay(private, block)
        elif round_ > self.rounds and self._closing is not None:
            self.training.after_rounds(self.state)
            self._attendance.note_closing(self._closing)

    def _uploads(self, stage: Stage[Any], exchange: Exchange) -> Iterator[tuple[Site, Upload]]:
        """Outside the rounds they are small, so the sites' ledgers are written together."""
        ledgers = self.journal.all_ledgers if self.journal else []
        uploads = ((site, self._upload(site, stage, exchange)) for site in self.sites)
        if 1 <= self._round <= self.rounds or not ledgers:
            yield from uploads
            return
        with Ledger.together(ledgers):
            paid = list(uploads)
        yield from paid

    def _upload(self, site: Site, stage: Stage[Any], exchange: Exchange) -> Upload:
        view = site.view(self.state, self.model, self._round, stage.reads)
        return Upload.of(exchange.contribute(view))

    def _sealed(self, site: Site, upload: Upload, topic: str) -> Payload:
        if upload.shared:  # the masks cancel only if all sites put in the same releases
            topic += f" with {sorted(upload.shared.items())}"
        self._sent = topic, Upload(counts=upload.counts)
        return self._sealer.seal(upload.arrays, topic=topic, client=site.index, share=upload.share)

    def _arrays(self) -> Arrays:
        arrays = arrays_of(self.state, self.sites) | self.training.arrays()
        if self.meter:  # traffic statistics are saved with the first site, to survive a resume
            prefix = memory_prefix(self.sites[0])
            arrays |= {f"{prefix}/meter.{name}": one for name, one in self.meter.totals.items()}
        return arrays

    def _restore(self, journal: Journal, request: Begin, handover: Handover | None) -> None:
        after, own = request.after_round, journal.progress()
        if after > self.rounds:
            raise no_checkpoint(after)
        arrays, history = journal.restore(request, handover, self.state, self.sites)
        self.training.restore(arrays)
        if self.meter:
            memory, totals = self.sites[0].memory, self.meter.totals
            totals.update({name: memory.pop(f"meter.{name}", totals[name]) for name in totals})
        self.forfeited, self.absences = history.forfeited, history.absences
        if after not in own.checkpoints:  # it has caught up with the others
            self.save(after)
            # The one before it may be of a round that the others went on without.
            journal.checkpoints.folder.earlier_checkpoint.unlink(missing_ok=True)
        # The site's own records have the last word on what was paid for, whatever it is told.
        lost = sorted(r for r in {*request.forfeited, *own.paid} if after < r <= self.rounds)
        self.forfeited = tuple(sorted({*self.forfeited, *lost}))
        for round_ in () if own.is_finished else lost:
            self._keep_round_start(round_)

    def _with_absences(self, spans: tuple[Span, ...], block: Sequence[int]) -> tuple[Span, ...]:
        if absent := self._attendance.absent:
            return extended(spans, Span(first=block[0], last=block[-1], absent=absent))
        return spans

    def _hold_room_after(self, round_: int) -> None:
        if block := next((one for first, one in self._blocks.items() if first > round_), None):
            self.hold_room(block)
        else:  # the closing sums can be repeated, so nothing is left to lose
            self.close()

    def _keep_round_start(self, round_: int) -> None:
        if self.journal and 1 <= round_ <= self.rounds and not self.state.spec.clients:
            ends_block = round_ % self.training.rounds_per_checkpoint == 0
            last = round_ if ends_block and self.training.may_stop_after(round_) else self.rounds
            self.journal.checkpoints.keep_round_start(self.state.weights, round_, last)


def _digest(weights: Payload) -> str:
    hasher = hashlib.sha256()
    for name in sorted(weights):
        hasher.update(np.ascontiguousarray(weights[name]).reshape(-1).data)
    return hasher.hexdigest()
