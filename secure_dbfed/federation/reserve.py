"""Under DP a round that cannot be saved is paid for and lost, so room is held for it first."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.core.release import DP_SGD
from secure_dbfed.disk_space import BLOCK, ReservedSpace
from secure_dbfed.federation.journal import Journal
from secure_dbfed.federation.stage import Rounds, State

# Generous sizes, in bytes.
_ARRAY_HEADER = 128
_CHARGE = 80
_CELL = 16
_SITE_MEMORY = 1024
_UNFORESEEN = 2**20  # what a user's method may add in one round


class Reserve:
    def __init__(self, journal: Journal) -> None:
        self._folder, self._ledgers = journal.checkpoints.folder, journal.ledgers
        self._room = ReservedSpace(self._folder.private)

    def hold(
        self, block: Sequence[int], training: Rounds[Any], state: State, saved: Payload
    ) -> None:
        """Room for all that these rounds write. `saved` is what a checkpoint holds by now."""
        folder = self._folder
        groups, classes = state.spec.vocabulary.shape
        cells, weights = groups * classes**2, _stored_size(state.weights)
        arrays = max(_stored_size(saved), weights * training.copies_of_weights)
        described = 2 * len(state.spec.model_dump_json()) + 8 * training.rounds
        checkpoint = arrays + described + len(self._ledgers) * (_SITE_MEMORY + _CELL * cells)
        sizes = {folder.checkpoint: checkpoint + _UNFORESEEN}
        if not folder.first_round.exists():
            sizes[folder.first_round] = weights + _ARRAY_HEADER
        if training.rounds in block:
            sizes[folder.last_round] = weights + _ARRAY_HEADER
        if folder.membership.exists():
            sizes[folder.attendance] = BLOCK + (
                folder.attendance.stat().st_size if folder.attendance.exists() else 0
            )
        # Every ledger grows, and is written beside its older self.
        now = [folder.ledger(place).stat().st_size for place in range(len(self._ledgers))]
        growth = self._growth(len(block), cells)
        sizes[folder.ledger(0)] = max(now) + growth + _UNFORESEEN
        self._room.hold(sizes, besides=sum(now) + 2 * len(now) * (growth + BLOCK))

    def release(self) -> None:
        self._room.release()

    def _growth(self, rounds: int, cells: int) -> int:
        """Of a ledger, in so many rounds. All sites answer the same queries."""
        ledger = self._ledgers[0]
        answered = {charge.what: len(charge.answer or ()) for charge in ledger.charges()}
        growth = rounds * _CHARGE
        for side in (release for release in ledger.plan.releases if release.what != DP_SGD):
            count = min(side.count, rounds * math.ceil(side.count / max(ledger.plan.rounds, 1)))
            growth += count * (_CHARGE + len(side.what) + _CELL * answered.get(side.what, cells))
        return growth


def _stored_size(arrays: Payload) -> int:
    return sum(_ARRAY_HEADER + len(n) + np.asarray(values).nbytes for n, values in arrays.items())
