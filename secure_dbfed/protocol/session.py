"""The sites' side of every run: the order of the sums, forfeited rounds and checkpoints."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from secure_dbfed.aggregation.base import Adder, Payload, Sealer
from secure_dbfed.aggregation.plain import PlainAdder, PlainSealer
from secure_dbfed.errors import InputError, listing
from secure_dbfed.privacy.ledger import Ledger
from secure_dbfed.protocol.messages import (
    NOT_STARTED,
    Begin,
    Progress,
    RefusedError,
    RemainingSums,
    Turn,
)
from secure_dbfed.protocol.meter import Meter
from secure_dbfed.protocol.method import Contribution, Exchange, Method, SiteView, State
from secure_dbfed.protocol.queries import Total
from secure_dbfed.protocol.reserve import Reserve
from secure_dbfed.protocol.site import Site, is_update, packed, unpacked
from secure_dbfed.protocol.trainer import Trainer
from secure_dbfed.store.arrays import Arrays, prefixed, under
from secure_dbfed.store.checkpoint import Checkpoint, Checkpoints
from secure_dbfed.store.folder import DAMAGED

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
    forfeited: tuple[int, ...] = field(default=(), init=False)
    test_counts: Total | None = field(default=None, init=False)  # once the run is complete
    _turns: deque[tuple[Turn, Exchange]] | None = field(default=None, init=False)
    _blocks: dict[int, list[int]] = field(default_factory=dict, init=False)  # by their first round
    _round: int = field(default=NOT_STARTED, init=False)
    _reserve: Reserve | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.method.init(self.state)

    @property
    def rounds(self) -> int:
        return self._trainer.schedule.rounds

    @property
    def ledgers(self) -> list[Ledger]:
        return [site.mechanism.guard.ledger for site in self.sites if site.mechanism.guard]

    @property
    def adder(self) -> Adder:
        return self.meter or PlainAdder()

    def progress(self) -> Mapping[str, Progress]:
        """The sites of one session save together, so the first speaks for all."""
        progress = Progress()
        if self.checkpoints:
            saved, charged = tuple(self.checkpoints.by_round()), any(self._charges())
            paid = {round_ for ledger in self.ledgers for round_ in ledger.trained_rounds()}
            has_sent = charged or max(saved, default=NOT_STARTED) > NOT_STARTED
            progress = Progress(checkpoints=saved, paid=paid, has_folder=True, has_sent=has_sent)
        return {self.sites[0].name: progress}

    def begin(self, request: Begin) -> RemainingSums:
        after = request.after_round
        if self._turns is not None:
            raise RefusedError("The coordinator began the run twice.")
        if self.checkpoints:
            self._restore(self.checkpoints, request)
        rounds = [r for r in range(max(after, 0) + 1, self.rounds + 1) if r not in self.forfeited]
        if self.checkpoints and self.checkpoints.folder.is_finished:
            if rounds:
                raise RefusedError("The site has finished this run, and trains no further in it.")
            for ledger in self.ledgers:
                ledger.is_closed = True
        size = self._trainer.schedule.rounds_per_checkpoint if self.checkpoints else 1
        blocks = (list(block) for _, block in groupby(rounds, lambda r: (r - 1) // size))
        self._blocks = {block[0]: block for block in blocks}
        self._hold_room_after(after)
        rounds = [*rounds, self.rounds + 1] if self.only_rounds is None else [*self.only_rounds]
        sums = [(one, r) for r in [0] * (after < 0) + rounds for one in self._exchanges(r)]
        self._turns = deque(
            (Turn(exchange=exchange.name, round=round_, phase=phase), exchange)
            for exchange, round_ in sums
            for phase in ("send", "receive")
        )
        named = tuple((exchange.name, round_) for exchange, round_ in sums)
        saved = tuple(block[-1] for block in self._blocks.values())
        return RemainingSums(rounds=self.rounds, forfeited=self.forfeited, sums=named, saved=saved)

    def ask(self, turn: Turn, payload: Payload) -> Iterator[Payload]:
        if not self._turns or self._turns[0][0] != turn:
            raise RefusedError("The coordinator asked for a step out of order.")
        exchange = self._turns.popleft()[1]
        if turn.phase == "send":
            if self._round != turn.round:
                self._begin_round(turn.round)
            return (self._send(site, exchange, turn) for site in self.sites)
        self._receive(exchange, turn, payload)
        if self.checkpoints and self._turns and self.is_between_blocks:
            with self._noting_shortage():
                self.save(turn.round)
            # Before the reply, since that lets the other sites pay for the next block.
            self._hold_room_after(turn.round)
        return iter([{}] * len(self.sites))

    def hold_room(self, block: Sequence[int]) -> None:
        """Make sure that these rounds can be saved. Without DP a lost round costs nothing."""
        if self.checkpoints and (ledgers := self.ledgers):
            folder, schedule = self.checkpoints.folder, self._trainer.schedule
            self._reserve = self._reserve or Reserve(folder, ledgers, schedule)
            self._reserve.hold(block, self.state, self._arrays())

    def close(self) -> None:
        if self._reserve:
            self._reserve.release()

    @property
    def is_between_blocks(self) -> bool:
        """A block is the rounds from one checkpoint to the next."""
        following = self._turns[0][0].round if self._turns else self.rounds + 1
        return following != self._round and (following in self._blocks or following > self.rounds)

    def save(self, round_: int) -> None:
        """Budget lives in the ledgers, and noise is never saved."""
        assert self.checkpoints is not None
        described = Checkpoint(
            round=round_, forfeited=self.forfeited, spec=self.state.spec, charges=self._charges()
        )
        self.checkpoints.save(self._arrays(), described)

    def _arrays(self) -> Arrays:
        state = self.state
        arrays = prefixed("weights", state.weights) | prefixed("sums", state.sums)
        for site in self.sites:
            arrays |= prefixed(_prefix(site), site.memory)
        if self.meter:  # traffic statistics are saved with the first site, to survive a resume
            totals = self.meter.totals.items()
            arrays |= {f"{_prefix(self.sites[0])}/meter.{name}": total for name, total in totals}
        return arrays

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
        elif self.state.spec.clients:  # each has its own model, and sends nothing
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
        if len(block := self._blocks.get(round_, ())) > 1:
            for guard in filter(None, (site.mechanism.guard for site in self.sites)):
                guard.prepay(block)

    def _send(self, site: Site, exchange: Exchange, turn: Turn) -> Payload:
        with self._noting_shortage():
            values, share = packed(exchange.contribute(site.view(self.state, turn.round)))
        return self._sealer.seal(values, topic=turn.topic, client=site.mechanism.index, share=share)

    def _receive(self, exchange: Exchange, turn: Turn, payload: Payload) -> None:
        state, opened = self.state, self._sealer.open(payload, topic=turn.topic)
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
            self.checkpoints.keep_round_start(self.state.weights, round_, self.rounds)

    def _charges(self) -> tuple[int, ...]:
        return tuple(len(ledger.charges()) for ledger in self.ledgers) or (0,) * len(self.sites)

    def _restore(self, checkpoints: Checkpoints, request: Begin) -> None:
        after, state, where = request.after_round, self.state, checkpoints.folder.checkpoint
        (own,) = self.progress().values()
        if after not in own.checkpoints:
            raise RefusedError(f"The site has no checkpoint after round {after}.")
        arrays, checkpoint = checkpoints.restore(after)
        if len(checkpoint.charges) != len(self.sites):
            raise InputError(f"{where} belongs to a run with other clients. {DAMAGED}")
        for site, now, then in zip(self.sites, self._charges(), checkpoint.charges, strict=True):
            if now < then:
                raise InputError(
                    f"The ledger of {site.name} is older than the checkpoint, so it understates "
                    "the budget spent. Restore the newest ledger, or start a new run."
                )
            site.memory = under(_prefix(site), arrays)
        if self.meter:
            memory, totals = self.sites[0].memory, self.meter.totals
            totals.update({name: memory.pop(f"meter.{name}", totals[name]) for name in totals})
        weights = under("weights", arrays)
        if _shapes(weights) != _shapes(state.weights):
            raise InputError(f"The model does not match {where}. Pass the one that it began with.")
        state.spec, state.weights, state.sums = checkpoint.spec, weights, under("sums", arrays)
        # The site's own ledger has the last word on what was paid for, whatever it is told.
        lost = sorted(r for r in {*request.forfeited, *own.paid} if after < r <= self.rounds)
        self.forfeited = tuple(sorted({*checkpoint.forfeited, *lost}))
        for round_ in () if checkpoints.folder.is_finished else lost:
            self._keep_round_start(round_)


def _prefix(site: Site) -> str:
    return f"site-{site.mechanism.index}"


def _shapes(arrays: Payload) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in arrays.items()}
