"""The state after a finished round. Budget lives in the ledgers, and noise is never saved."""

from collections.abc import Sequence
from pathlib import Path

from secure_dbfed.errors import InputError
from secure_dbfed.federation.site import Site
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.models.weights import Weights
from secure_dbfed.runs.arrays import prefixed, read_arrays, under, write_arrays
from secure_dbfed.runs.folder import DAMAGED, RunFolder
from secure_dbfed.storage import Document

NOT_STARTED = -1


class Checkpoint(Document):
    format_version: int = 1
    round: int  # 0 after the opening sums
    forfeited: tuple[int, ...] = ()  # rounds that were paid for and lost
    spec: ModelSpec
    charges: tuple[int, ...]  # the length of each ledger, which can only have grown since


class RoundStart(Document):
    """Describes the global weights as a round began, from which the audit replays it."""

    format_version: int = 1
    round: int


def keep_round_start(folder: RunFolder, weights: Weights, round_: int, last: int) -> None:
    """Call it before the round, so that one which is interrupted and forfeited is kept too."""
    if not folder.first_round.exists():
        write_arrays(folder.first_round, weights, RoundStart(round=round_))
    if round_ == last:
        write_arrays(folder.last_round, weights, RoundStart(round=round_))


def read_round_starts(folder: RunFolder) -> dict[int, Weights]:
    """By round. A run of one round has one entry."""
    kept = (read_arrays(path, RoundStart) for path in (folder.first_round, folder.last_round))
    return {start.round: weights for weights, start in kept}


def save_checkpoint(
    path: Path, sites: Sequence[Site], round_: int, forfeited: Sequence[int] = ()
) -> None:
    consensus = sites[0].consensus
    arrays = prefixed("weights", consensus.weights) | prefixed("sums", consensus.sums)
    for site in sites:
        arrays |= prefixed(f"site-{site.index}", site.memory)
    description = Checkpoint(
        round=round_, forfeited=tuple(forfeited), spec=consensus.spec, charges=_charges(sites)
    )
    write_arrays(path, arrays, description)


def restore_checkpoint(path: Path, sites: Sequence[Site]) -> Checkpoint:
    arrays, checkpoint = read_arrays(path, Checkpoint)
    if len(checkpoint.charges) != len(sites):
        raise InputError(f"{path} belongs to a run with other clients. {DAMAGED}")
    for site, now, then in zip(sites, _charges(sites), checkpoint.charges, strict=True):
        if now < then:
            raise InputError(
                f"The ledger of {site.name} is older than the checkpoint, so it understates the "
                "budget spent. Restore the newest ledger, or start a new run."
            )
        site.memory = under(f"site-{site.index}", arrays)
    consensus, weights = sites[0].consensus, under("weights", arrays)
    if {n: w.shape for n, w in weights.items()} != {
        n: w.shape for n, w in consensus.weights.items()
    }:
        raise InputError(f"The model does not match {path}. Pass the one that the run began with.")
    consensus.spec, consensus.weights = checkpoint.spec, weights
    consensus.sums, consensus.last_topic = under("sums", arrays), ""
    return checkpoint


def _charges(sites: Sequence[Site]) -> tuple[int, ...]:
    return tuple(len(site.guard.ledger.charges()) if site.guard else 0 for site in sites)
