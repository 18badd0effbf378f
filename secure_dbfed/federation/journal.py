"""What a session keeps in a checkpoint, and how it comes back: from its own, or from a handover."""

from collections.abc import Sequence
from dataclasses import dataclass

from secure_dbfed.core.ledger import Ledger
from secure_dbfed.errors import InputError
from secure_dbfed.federation.handover import Handover, forms
from secure_dbfed.federation.messages import RefusedError
from secure_dbfed.federation.meter import Meter
from secure_dbfed.federation.site import Site
from secure_dbfed.federation.stage import State
from secure_dbfed.stages.network.curves import LearningCurves
from secure_dbfed.stages.network.stopping import EarlyStopping
from secure_dbfed.store.arrays import Arrays, prefixed, under
from secure_dbfed.store.attendance import Span
from secure_dbfed.store.checkpoint import Checkpoint, Checkpoints
from secure_dbfed.store.folder import DAMAGED


@dataclass(frozen=True)
class Saving:
    """Budget lives in the ledgers, and neither noise nor any secret is saved."""

    checkpoints: Checkpoints
    state: State
    sites: Sequence[Site]
    ledgers: Sequence[Ledger]
    meter: Meter | None
    curves: LearningCurves | None
    stopping: EarlyStopping | None

    def charges(self) -> tuple[int, ...]:
        return tuple(len(ledger.charges()) for ledger in self.ledgers) or (0,) * len(self.sites)

    def arrays(self) -> Arrays:
        arrays = prefixed("weights", self.state.weights) | prefixed("sums", self.state.sums)
        for site in self.sites:
            arrays |= prefixed(_prefix(site), site.memory)
        if self.meter:  # traffic statistics are saved with the first site, to survive a resume
            totals = self.meter.totals.items()
            arrays |= {f"{_prefix(self.sites[0])}/meter.{name}": total for name, total in totals}
        if self.curves:
            arrays |= prefixed("curves", self.curves.arrays())
        if self.stopping:
            arrays |= prefixed("best", self.stopping.best_weights)
        return arrays

    def save(self, round_: int, forfeited: tuple[int, ...], absences: tuple[Span, ...]) -> None:
        described = Checkpoint(
            round=round_,
            forfeited=forfeited,
            absences=absences,
            spec=self.state.spec,
            charges=self.charges(),
        )
        self.checkpoints.save(self.arrays(), described)

    def restore(self, round_: int) -> Checkpoint:
        state, where = self.state, self.checkpoints.folder.checkpoint
        arrays, checkpoint = self.checkpoints.restore(round_)
        if len(checkpoint.charges) != len(self.sites):
            raise InputError(f"{where} belongs to a run with other sites. {DAMAGED}")
        for site, now, then in zip(self.sites, self.charges(), checkpoint.charges, strict=True):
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
        if forms(weights) != forms(state.weights):
            raise InputError(f"The model does not match {where}. Pass the one that it began with.")
        if self.curves:
            self.curves.restore(under("curves", arrays))
        if self.stopping:
            self.stopping.best_weights = under("best", arrays)
        state.spec, state.weights, state.sums = checkpoint.spec, weights, under("sums", arrays)
        return checkpoint

    def catch_up(self, handover: Handover, round_: int) -> Checkpoint:
        """Take the others' state. The site keeps its own memory, from its newest checkpoint."""
        (site,), state, history = self.sites, self.state, handover.checkpoint
        if self.checkpoints.folder.is_finished:
            raise RefusedError("The site has finished this run, and trains no further in it.")
        self.restore(max(self.checkpoints.by_round()))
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
        self.save(round_, history.forfeited, history.absences)
        # The one before it may be of a round that the others went on without.
        self.checkpoints.folder.earlier_checkpoint.unlink(missing_ok=True)
        return history


def _prefix(site: Site) -> str:
    return f"site-{site.mechanism.index}"
