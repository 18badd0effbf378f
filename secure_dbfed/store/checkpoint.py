"""The state after a finished round, and the weights from which the audit replays a round."""

from dataclasses import dataclass
from pathlib import Path

from secure_dbfed.migrations.runs import CHECKPOINT
from secure_dbfed.models.spec import ModelSpec, Weights
from secure_dbfed.storage import Document
from secure_dbfed.store.arrays import Arrays, read_arrays, write_arrays
from secure_dbfed.store.attendance import Span
from secure_dbfed.store.folder import RunFolder


class Checkpoint(Document):
    upgrades = CHECKPOINT

    format_version: int = 3
    round: int  # 0 after the opening sums, and -1 before them
    forfeited: tuple[int, ...] = ()  # rounds that were paid for and lost
    spec: ModelSpec
    charges: tuple[int, ...]  # the length of each ledger, which can only have grown since
    absences: tuple[Span, ...] = ()  # the rounds so far that lacked a site


class RoundStart(Document):
    """Describes the shared weights as a round began."""

    format_version: int = 1
    round: int


@dataclass(frozen=True)
class Checkpoints:
    folder: RunFolder
    # Across machines a crash can leave one site a checkpoint ahead, so each keeps two.
    keep_earlier: bool = False

    def by_round(self) -> dict[int, Path]:
        folder = self.folder
        paths = [folder.checkpoint]
        if self.keep_earlier:
            # A finished run may help others to finish, but not go back.
            paths = paths if folder.is_finished else [folder.earlier_checkpoint, *paths]
            paths = [path for path in paths if path.exists()]
        return {read_arrays(path, Checkpoint)[1].round: path for path in paths}

    def read(self, round_: int) -> tuple[Arrays, Checkpoint]:
        return read_arrays(self.by_round()[round_], Checkpoint)

    def restore(self, round_: int) -> tuple[Arrays, Checkpoint]:
        self.folder.forget_start()
        if self.keep_earlier and (path := self.by_round()[round_]) != self.folder.checkpoint:
            path.replace(self.folder.checkpoint)  # another site did not finish the later one
        return read_arrays(self.folder.checkpoint, Checkpoint)

    def save(self, arrays: Arrays, checkpoint: Checkpoint) -> None:
        if self.keep_earlier and checkpoint.round >= 0:
            self.folder.checkpoint.replace(self.folder.earlier_checkpoint)
        write_arrays(self.folder.checkpoint, arrays, checkpoint)

    def keep_round_start(self, weights: Weights, round_: int, last: int) -> None:
        """Call it before the round, so that one which is interrupted and forfeited is kept too."""
        if not self.folder.first_round.exists():
            write_arrays(self.folder.first_round, weights, RoundStart(round=round_))
        if round_ == last:
            write_arrays(self.folder.last_round, weights, RoundStart(round=round_))


def read_round_starts(folder: RunFolder) -> dict[int, Weights]:
    """By round. A run of one round has one entry."""
    kept = (read_arrays(path, RoundStart) for path in (folder.first_round, folder.last_round))
    return {start.round: weights for weights, start in kept}
