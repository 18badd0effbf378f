"""Several sets of rows as one, without a copy of their inputs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from secure_dbfed.data.encoding import TableInputs
from secure_dbfed.data.examples import Examples, Inputs, TensorInputs


@dataclass(frozen=True, eq=False)
class _PooledInputs:
    parts: tuple[Inputs, ...]
    places: np.ndarray  # each row's part, and its number there

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    def __len__(self) -> int:
        return len(self.places)

    def take(self, rows: Tensor) -> Tensor:
        owners, numbers = torch.from_numpy(self.places[rows.cpu().numpy()]).unbind(1)
        batch = torch.empty(len(rows), *self.shape)
        for owner in owners.unique().tolist():
            batch[owners == owner] = self.parts[owner].take(numbers[owners == owner]).cpu()
        return batch

    def select(self, rows: np.ndarray) -> "_PooledInputs":
        return replace(self, places=self.places[rows])

    def to(self, device: torch.device) -> "_PooledInputs":
        return self

    def fingerprint(self) -> str:
        parts = "".join(part.fingerprint() for part in self.parts)
        return hashlib.sha256(parts.encode() + self.places.tobytes()).hexdigest()


def pooled(*sets: Examples) -> Examples:
    owners = np.repeat(np.arange(len(sets)), [len(rows) for rows in sets])
    numbers = np.concatenate([np.arange(len(rows)) for rows in sets])
    people = [rows.people for rows in sets if rows.people is not None]
    bins = [rows.bins for rows in sets if rows.bins is not None]
    return Examples(
        _PooledInputs(tuple(rows.inputs for rows in sets), np.stack([owners, numbers], 1)),
        np.concatenate([rows.labels for rows in sets]),
        np.concatenate([rows.groups for rows in sets]),
        np.concatenate(people) if len(people) == len(sets) else None,
        np.concatenate(bins) if len(bins) == len(sets) else None,
    )


def at_most(count: int, rows: Examples, generator: np.random.Generator) -> Examples:
    """A random choice of `count` rows, or all of them in a random order."""
    chosen = rows.select(generator.permutation(len(rows))[:count])
    if not isinstance(inputs := chosen.inputs, _PooledInputs):
        return chosen
    if not all(isinstance(part, TableInputs) for part in inputs.parts):
        return chosen
    # A table's rows are small, and a copy is far quicker to take from than many parts are.
    owners, numbers = inputs.places.T
    copy = joined([(part, numbers[owners == place]) for place, part in enumerate(inputs.parts)])
    return replace(chosen, inputs=copy.select(owners.argsort(kind="stable").argsort()))


def joined(parts: Sequence[tuple[Inputs, np.ndarray]]) -> Inputs:
    """A copy of these rows of each part, one after another, on the CPU."""
    tables = [(part, rows) for part, rows in parts if isinstance(part, TableInputs)]
    if len(tables) < len(parts):
        taken = [part.take(torch.from_numpy(rows)).cpu() for part, rows in parts]
        return TensorInputs(torch.cat(taken))
    slots = np.concatenate([table.slots.cpu().numpy().take(rows, 0) for table, rows in tables])
    values = np.concatenate([table.values.cpu().numpy().take(rows, 0) for table, rows in tables])
    return TableInputs(torch.from_numpy(slots), torch.from_numpy(values), tables[0][0].width)
