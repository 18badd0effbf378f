"""Several sets of rows as one, without a copy of their inputs."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from secure_dbfed.data.examples import Examples, Inputs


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
    return rows.select(generator.permutation(len(rows))[:count])
