"""Simulated sites take a summed step in batches, since small steps cost little but overhead.

The first site's query is taken for that of the sites after it. Whether it is shows as each one
asks, and otherwise that site and the rest train by themselves.
"""

from collections.abc import Callable, Sequence

import numpy as np

from secure_dbfed.clipping.dense import DenseClipper
from secure_dbfed.core.gradients import Loss
from secure_dbfed.core.queries import Train
from secure_dbfed.core.rows import PrivateRows, Rows
from secure_dbfed.models.spec import Weights
from secure_dbfed.stages.network.trainer import Trainer

_MOST_VALUES = 2**20  # in the sums of a batch, which then stay in the processor's cache


class SitesTogether:
    """For a plain stack of layers on the CPU. The sites ask in the order of their list."""

    def __init__(self, trainer: Trainer, sites: Sequence[PrivateRows]) -> None:
        self._trainer, self._sites = trainer, sites
        self._round = self._next = self._clipped = 0
        self._asked: list[bytes | None] = []
        self._are_alike = True

    @staticmethod
    def suits(trainer: Trainer) -> bool:
        clipper = trainer.clipper
        is_dense = isinstance(clipper, DenseClipper) and clipper.takes_sparse_rows
        return is_dense and trainer.schedule.is_summed and not trainer.schedule.augment

    def update(
        self, query: Train, weights: Weights, rows: Rows, round_: int, loss: Callable[[], Loss]
    ) -> Weights | None:
        """None if the site must train by itself."""
        place = self._next if round_ == self._round else 0
        arrays = query.cell_weights, query.cell_offsets, *weights.values()
        asked = [None if one is None else np.asarray(one).tobytes() for one in arrays]
        self._are_alike &= (
            all(one is None for one in (query.start, query.loss, query.penalty, query.terms))
            and place < len(self._sites)
            and rows is self._sites[place]
            and (not place or asked == self._asked)
        )
        if not self._are_alike:
            return None
        if not place:
            PrivateRows.prepay(self._sites, [round_])
            self._round, self._asked, self._clipped = round_, asked, 0
        self._next = place + 1
        if place == self._clipped:
            batch = self._batch_from(place, sum(values.size for values in weights.values()))
            self._clipped += max(1, len(batch))
            if not batch:
                return None
            self._trainer.clip_together(weights, batch, round_, loss())
        return self._trainer.descent_ahead(weights, self._sites[place], round_)

    def _batch_from(self, first: int, values: int) -> Sequence[PrivateRows]:
        """By the sites' public sizes. It is empty if the first site alone is too large."""
        sites = self._sites[first : first + _MOST_VALUES // values]
        rate = self._trainer.schedule.sample_rate
        sampled = np.cumsum([site.plan.rows * rate(site.plan.rows) for site in sites])
        return sites[: int((sampled <= self._trainer.micro_batch_size).sum())]
