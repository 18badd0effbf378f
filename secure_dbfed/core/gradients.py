"""The query of DP-SGD: the sum of the rows' clipped gradients."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secure_dbfed.clipping.contract import Clipper, LossesWithGradients, RowLosses
from secure_dbfed.clipping.dense import DenseClipper
from secure_dbfed.clipping.sparse import SparseRows
from secure_dbfed.clipping.writes import requiring_untouched
from secure_dbfed.core.guard import ClippedGradients
from secure_dbfed.core.units import whole_people
from secure_dbfed.data.encoding import TableInputs
from secure_dbfed.data.examples import Examples, Inputs
from secure_dbfed.data.pooling import joined
from secure_dbfed.models.augmentation import augmented
from secure_dbfed.models.devices import staged, uploaded
from secure_dbfed.models.flat import FlatLayout
from secure_dbfed.models.objective import Objective


@dataclass(frozen=True)
class Loss:
    """Of one row, whatever the other rows are."""

    objective: Objective
    device: torch.device
    cell_weights: np.ndarray | None = None  # [group, label]
    augment: Sequence[str] = ()


@dataclass(frozen=True)
class GradientSum:
    """Its sensitivity is the plan's clip norm, which all the rows of one person share."""

    loss: Loss
    clipper: Clipper
    weights: Mapping[str, Tensor]  # the trainable ones
    layout: FlatLayout
    micro_batch_size: int

    def of(self, examples: Examples) -> ClippedGradients:
        # One tensor serves all steps, since fresh memory is slow to touch.
        batches, total = Batches(examples, self.loss), self.layout.new()
        parts = self.layout.parts(total)

        def clipped_sum(sample: np.ndarray, clip_norm: float) -> Tensor:
            """Rows or people are clipped one by one, so micro-batches add up to the whole sum."""
            if not len(sample):
                return total.zero_()
            with requiring_untouched(self.weights):
                for place, (rows, owners) in enumerate(
                    batches.split(sample, self.micro_batch_size)
                ):
                    sparse = sparse_rows(self.clipper, batches.source, rows)
                    seen: Any = sparse or batches.inputs(rows)
                    sums = self.clipper.clipped_sum(seen, batches.losses(rows), clip_norm, owners)
                    write = Tensor.add_ if place else Tensor.copy_
                    for running, part in zip(parts, sums, strict=True):
                        write(running, part)
            return total

        return clipped_sum

    def of_each(
        self, samples: Sequence[tuple[Examples, np.ndarray]], clip_norm: float
    ) -> list[Tensor]:
        """What `of` gives for each site's sample, with a `DenseClipper` on the CPU."""
        assert isinstance(self.clipper, DenseClipper)
        rows, sizes = _as_one(samples), [len(sample) for _, sample in samples]
        if not len(rows):
            return [self.layout.new().zero_() for _ in samples]
        batches, every = Batches(rows, self.loss), torch.arange(len(rows))
        seen = sparse_rows(self.clipper, rows.inputs, every) or batches.inputs(every)
        owners = None if rows.people is None else torch.from_numpy(rows.people)
        with requiring_untouched(self.weights):
            sums = self.clipper.clipped_sums(seen, batches.losses(every), clip_norm, owners, sizes)
        return [*self.layout.joined_each(sums)]


def _as_one(samples: Sequence[tuple[Any, np.ndarray]]) -> Examples:
    """People are numbered anew, so that no two sites have one in common."""
    labels = np.concatenate([rows.labels[sample] for rows, sample in samples])
    groups = np.concatenate([rows.groups[sample] for rows, sample in samples])
    inputs, people = joined([(rows.inputs, sample) for rows, sample in samples]), None
    if samples[0][0].people is not None:
        own = [np.unique(rows.people[sample], return_inverse=True)[1] for rows, sample in samples]
        firsts = np.cumsum([0, *map(len, own)])
        people = np.concatenate([first + one for first, one in zip(firsts, own, strict=False)])
    return Examples(inputs, labels, groups, people)


def sparse_rows(clipper: Clipper, inputs: Inputs, rows: Tensor) -> SparseRows | None:
    """These rows by their entries alone, where the table and the engine allow it."""
    if not (isinstance(inputs, TableInputs) and inputs.is_sparse):
        return None
    if not (isinstance(clipper, DenseClipper) and clipper.takes_sparse_rows):
        return None
    slots = inputs.slots.index_select(0, rows).long()
    return SparseRows(slots, inputs.values.index_select(0, rows), inputs.width)


class Batches:
    """A site's rows on the way to the device, and their losses."""

    def __init__(self, examples: Examples, loss: Loss) -> None:
        cell_weights, device = loss.cell_weights, loss.device
        self.source, self._objective, self._device = examples.inputs, loss.objective, device
        self._augment = loss.augment
        self._people = examples.people
        self._labels, self._groups = uploaded([examples.labels, examples.groups], device)
        self._weights = None
        if cell_weights is not None:
            weights = np.where(
                examples.groups < 0, 1, cell_weights[examples.groups, examples.labels]
            )
            (self._weights,) = uploaded([weights.astype(np.float32)], device)

    def split(self, sample: np.ndarray, size: int) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Micro-batches of row numbers, and the rows' owners where people are known."""

        def moved(values: np.ndarray) -> Tensor:
            return staged(torch.from_numpy(values), self._device)

        size = math.ceil(len(sample) / math.ceil(len(sample) / size))  # none is nearly empty
        if self._people is None:
            for start in range(0, len(sample), size):
                yield moved(sample[start : start + size]), None
            return
        for rows, owners in whole_people(sample, self._people, size):
            yield moved(rows), moved(owners).to(self._device, non_blocking=True)

    def inputs(self, rows: Tensor) -> Tensor:
        inputs = staged(self.source.take(rows), self._device).to(self._device, non_blocking=True)
        return augmented(inputs, self._augment)

    def losses(self, rows: Tensor) -> RowLosses:
        objective, rows = self._objective, rows.to(self._device, non_blocking=True)
        labels, groups = self._labels.index_select(0, rows), self._groups.index_select(0, rows)
        weights = None if self._weights is None else self._weights.index_select(0, rows)

        def losses(logits: Tensor) -> Tensor:
            found = objective.losses(logits, labels, groups)
            return found if weights is None else found * weights

        def gradients(logits: Tensor) -> Tensor:
            found = objective.gradients(logits, labels, groups)
            return found if weights is None else found.mul_(weights.unsqueeze(1))

        return LossesWithGradients(losses, gradients) if objective.has_known_gradients else losses
