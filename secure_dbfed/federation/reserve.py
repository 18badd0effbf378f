"""Under DP a round that cannot be saved is paid for and lost, so room is held for it first."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.release import DP_SGD
from secure_dbfed.disk_space import BLOCK, ReservedSpace
from secure_dbfed.errors import InputError, WriteError
from secure_dbfed.federation.stage import State
from secure_dbfed.stages.network.schedule import Schedule
from secure_dbfed.storage import Document, read_document, write_atomically
from secure_dbfed.store.folder import RunFolder

# Generous sizes, in bytes.
_ARRAY_HEADER = 128
_CHARGE = 80
_CELL = 16
_SITE_MEMORY = 1024


class _Shortage(Document):
    """The sizes at which writes have failed. A user's method can grow in ways that none foresee."""

    format_version: int = 1
    checkpoint: int = 0
    ledger: int = 0


class Reserve:
    def __init__(self, folder: RunFolder, ledgers: Sequence[Ledger], schedule: Schedule) -> None:
        self._folder, self._ledgers, self._schedule = folder, ledgers, schedule
        self._room, self._shortage = ReservedSpace(folder.path), _Shortage()
        with suppress(InputError):
            self._shortage = read_document(folder.shortage, _Shortage, "")

    def hold(self, block: Sequence[int], state: State, saved: Mapping[str, np.ndarray]) -> None:
        """Room for all that these rounds write. `saved` is what a checkpoint holds by now."""
        folder, schedule = self._folder, self._schedule
        groups, classes = state.spec.vocabulary.shape
        cells, weights = groups * classes**2, _stored_size(state.weights)
        # Adam's two moments, and the clients' own weights, appear only with the first round.
        moments = 2 * (schedule.is_summed and schedule.optimizer == "adam")
        arrays = max(_stored_size(saved), weights * (1 + moments + len(state.spec.clients)))
        described = 2 * len(state.spec.model_dump_json()) + 8 * schedule.rounds
        checkpoint = arrays + described + len(self._ledgers) * (_SITE_MEMORY + _CELL * cells)
        sizes = {folder.checkpoint: max(checkpoint, self._shortage.checkpoint + BLOCK)}
        if not folder.first_round.exists():
            sizes[folder.first_round] = weights + _ARRAY_HEADER
        if schedule.rounds in block:
            sizes[folder.last_round] = weights + _ARRAY_HEADER
        if folder.membership.exists():
            sizes[folder.attendance] = BLOCK + (
                folder.attendance.stat().st_size if folder.attendance.exists() else 0
            )
        # Every ledger grows, and one at a time is written beside its older self.
        now = [folder.ledger(place).stat().st_size for place in range(len(self._ledgers))]
        growth = max(self._growth(len(block), cells), self._shortage.ledger - min(now))
        sizes[folder.ledger(0)] = max(now) + growth
        self._room.hold(sizes, besides=len(now) * (growth + BLOCK))

    def release(self) -> None:
        self._room.release()

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Note a file that outgrew its room, so that a resumed run holds enough."""
        try:
            yield
        except WriteError as error:
            kind = "checkpoint" if error.filename == str(self._folder.checkpoint) else "ledger"
            size = max(error.size, getattr(self._shortage, kind))
            with suppress(WriteError):
                noted = self._shortage.model_copy(update={kind: size})
                write_atomically(self._folder.shortage, noted.model_dump_json())
            raise

    def _growth(self, rounds: int, cells: int) -> int:
        """Of a ledger, in so many rounds. All sites answer the same queries."""
        ledger = self._ledgers[0]
        answered = {charge.what: len(charge.answer or ()) for charge in ledger.charges()}
        growth = rounds * _CHARGE
        for side in (release for release in ledger.plan.releases if release.what != DP_SGD):
            count = min(side.count, rounds * math.ceil(side.count / self._schedule.rounds))
            growth += count * (_CHARGE + len(side.what) + _CELL * answered.get(side.what, cells))
        return growth


def _stored_size(arrays: Mapping[str, np.ndarray]) -> int:
    return sum(_ARRAY_HEADER + len(n) + np.asarray(values).nbytes for n, values in arrays.items())
