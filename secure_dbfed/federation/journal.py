"""What the sites in this process keep on disk, and how a session comes back from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.release import is_spare
from secure_dbfed.errors import InputError
from secure_dbfed.federation.attendance import Attendance
from secure_dbfed.federation.handover import Handover, forms
from secure_dbfed.federation.messages import NOT_STARTED, Begin, Progress, RefusedError
from secure_dbfed.federation.site import Site
from secure_dbfed.federation.stage import State
from secure_dbfed.store.arrays import Arrays, prefixed, under
from secure_dbfed.store.attendance import Span
from secure_dbfed.store.checkpoint import Checkpoint, Checkpoints
from secure_dbfed.store.folder import DAMAGED, Part

FINISHED = "The site has finished this run, and trains no further in it."

# The ledgers of rows that are not trained on: each site's test rows, and all validation rows.
HeldOut = Mapping[Part, Sequence[Ledger]]


@dataclass(frozen=True)
class Journal:
    """Budget lives in the ledgers, and neither noise nor any secret is saved."""

    checkpoints: Checkpoints
    ledgers: Sequence[Ledger]  # one for each site, or none without DP
    attendance: Attendance
    held_out: HeldOut = field(default_factory=dict)

    @property
    def is_finished(self) -> bool:
        return self.checkpoints.folder.is_finished

    @property
    def all_ledgers(self) -> list[Ledger]:
        return [*self.ledgers, *chain(*self.held_out.values())]

    def progress(self) -> Progress:
        """The sites of one process save together, so this holds for all of them."""
        saved, attendance = tuple(self.checkpoints.by_round()), self.attendance
        newest, is_finished = max(saved, default=NOT_STARTED), self.is_finished
        paid = {round_ for ledger in self.ledgers for round_ in ledger.trained_rounds()}
        past = (
            self.checkpoints.read(newest)[1].absences if saved and attendance.may_lose_sites else ()
        )
        # Without noise, two sums that differ by one site would show that site's exact counts.
        closing = self.held_out.get("test") or self.ledgers
        spares = [any(map(is_spare, ledger.plan.releases)) for ledger in closing]
        has_spare = bool(spares) and all(spares)
        return Progress(
            checkpoints=saved,
            paid=paid | attendance.rounds_with_others(),
            has_folder=True,
            has_sent=any(ledger.charges() for ledger in self.ledgers) or newest > NOT_STARTED,
            absent=next((span.absent for span in past if newest in span.rounds), ()),
            closings=attendance.open_closings(has_spare=has_spare, is_finished=is_finished),
            is_finished=is_finished,
        )

    def handover(self, after: int) -> Handover:
        if after not in self.checkpoints.by_round():
            raise no_checkpoint(after)
        arrays, checkpoint = self.checkpoints.read(after)
        return Handover(checkpoint, under("weights", arrays), under("sums", arrays))

    def save(
        self,
        arrays: Arrays,
        state: State,
        sites: Sequence[Site],
        round_: int,
        forfeited: tuple[int, ...],
        absences: tuple[Span, ...],
    ) -> None:
        charges = self._charges(sites)
        described = Checkpoint(
            round=round_, forfeited=forfeited, absences=absences, spec=state.spec, charges=charges
        )
        self.checkpoints.save(arrays, described)

    def restore(
        self, request: Begin, handover: Handover | None, state: State, sites: Sequence[Site]
    ) -> tuple[Arrays, Checkpoint]:
        """Bring the state and the sites' memories to the round that the request names.

        It returns the site's own newest arrays, and the history up to that round.
        """
        after, own = request.after_round, self.progress()
        if request.closing not in (*own.closings, *[None] * own.is_finished):
            raise RefusedError("The site has begun those closing sums with other sites.")
        if after < 0 and self.attendance.absent:
            raise RefusedError("Every site takes part in the opening sums.")
        if after in own.checkpoints:
            arrays, checkpoint = self._load(after, state, sites)
            if handover:
                handover.require_fit(after, state.spec, state.weights, same=True)
                state.weights = {name: handover.weights[name] for name in state.weights}
            return arrays, checkpoint
        if not (handover and self.attendance.may_lose_sites and after >= 0):
            raise no_checkpoint(after)
        if own.is_finished:
            raise RefusedError(FINISHED)
        arrays, _ = self._load(max(own.checkpoints), state, sites)
        self._catch_up(handover, after, state, *sites)
        return arrays, handover.checkpoint

    def _load(self, round_: int, state: State, sites: Sequence[Site]) -> tuple[Arrays, Checkpoint]:
        where = self.checkpoints.folder.checkpoint
        arrays, checkpoint = self.checkpoints.restore(round_)
        if len(checkpoint.charges) != len(sites):
            raise InputError(f"{where} belongs to a run with other sites. {DAMAGED}")
        for site, now, then in zip(sites, self._charges(sites), checkpoint.charges, strict=True):
            if now < then:
                raise InputError(
                    f"The ledger of {site.name} is older than the checkpoint, so it understates "
                    "the budget spent. Restore the newest ledger, or start a new run."
                )
            site.memory = under(memory_prefix(site), arrays)
        weights = under("weights", arrays)
        if forms(weights) != forms(state.weights):
            raise InputError(f"The model does not match {where}. Pass the one that it began with.")
        state.spec, state.weights, state.sums = checkpoint.spec, weights, under("sums", arrays)
        return arrays, checkpoint

    def _catch_up(self, handover: Handover, round_: int, state: State, site: Site) -> None:
        """Take the others' state. The site keeps its own memory, from its newest checkpoint."""
        history = handover.checkpoint
        handover.require_fit(round_, state.spec, state.weights, same=False)
        away = {r for span in history.absences if site.name in span.absent for r in span.rounds}
        trained = set(range(1, round_ + 1)) - away - set(history.forfeited)
        if any(trained - set(ledger.trained_rounds()) for ledger in self.ledgers):
            raise InputError(
                f"The ledger of {site.name} lacks rounds that the other sites had it in, so it "
                "understates the budget spent. Restore the newest run folder."
            )
        state.spec = history.spec.model_copy(update={"images": state.spec.images})
        state.weights = {name: handover.weights[name] for name in state.weights}
        state.sums = handover.sums

    def _charges(self, sites: Sequence[Site]) -> tuple[int, ...]:
        return tuple(len(ledger.charges()) for ledger in self.ledgers) or (0,) * len(sites)


def arrays_of(state: State, sites: Sequence[Site]) -> Arrays:
    arrays = prefixed("weights", state.weights) | prefixed("sums", state.sums)
    for site in sites:
        arrays |= prefixed(memory_prefix(site), site.memory)
    return arrays


def memory_prefix(site: Site) -> str:
    return f"site-{site.index}"


def no_checkpoint(after: int) -> RefusedError:
    return RefusedError(f"The site has no checkpoint after round {after}.")
