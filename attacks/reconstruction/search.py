"""What all gradient-matching attacks share: the guessed labels, and the descent."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from secure_dbfed.attacks.reconstruction.evidence import Evidence, read_evidence
from secure_dbfed.attacks.reconstruction.labels import head_gradient, likeliest_group, likely_cells
from secure_dbfed.attacks.reconstruction.observation import Observation
from secure_dbfed.attacks.reconstruction.replica import Replica
from secure_dbfed.attacks.reconstruction.spaces import Space

_WINDOW, _HURRIED_PACE, _LEAST_GAIN = 25, 6, 0.02


@dataclass(frozen=True)
class Guess:
    inputs: Tensor
    cells: Tensor  # each row's output number: class + group * classes


class Search:
    """One attack on one update."""

    def __init__(self, seen: Observation, space: Space, seed: int, smoothing: float) -> None:
        self.seen = seen
        self.evidence: Evidence = read_evidence(seen)
        self.replica = Replica(seen, self.evidence, smoothing)
        self.device = self.replica.device
        self.rows = min(seen.rows, space.most_rows)
        self._generator = torch.Generator().manual_seed(seed)
        cells = likely_cells(seen, self.evidence, self.replica, space, self.rows)
        self.cells = torch.from_numpy(cells).to(self.device)
        pull, present = head_gradient(seen, self.evidence)
        possible = torch.from_numpy(present).repeat_interleave(seen.objective.classes)
        proven = torch.arange(self.rows) < int((pull < 0).sum())
        unproven = (possible & ~proven[:, None]).to(self.device)
        self._open_cells = unproven | functional.one_hot(self.cells, len(possible)).bool()
        if seen.objective.group_outputs > seen.objective.slices:  # only the group head sees groups
            self._open_cells = self._open_cells.repeat(1, seen.objective.group_outputs)
            self.cells = self.cells + seen.objective.classes * likeliest_group(seen, self.evidence)

    def noise(self, *shape: int) -> Tensor:
        """Drawn on the CPU, so that a seed gives the same start on any device."""
        return torch.randn(self.rows, *shape, generator=self._generator).to(self.device)

    def one_hot(self, cells: Tensor) -> Tensor:
        return functional.one_hot(cells, self._open_cells.shape[1]).float()

    def cell_logits(self) -> Tensor:
        """Free to change for the rows whose class and group the head does not prove."""
        # Adam hides the bias gradient's size, and with it how often a cell occurs.
        lead = 1.0 if self.seen.optimizer == "sgd" else 0.0
        return (
            (lead * self.one_hot(self.cells)).masked_fill(~self._open_cells, -1e4).requires_grad_()
        )


def descend(
    loss: Callable[[float], Tensor],
    variables: Sequence[Tensor],
    *,
    rate: float,
    iterations: int,
    project: Callable[[], object] = lambda: None,
    hurry: bool = False,
) -> None:
    """Adam with a cosine decay. `loss` is told the share of the iterations that is done.

    With `hurry`, the decay runs faster while the loss stands still.
    """
    optimizer = torch.optim.Adam(variables, betas=(0.9, 0.99), eps=1e-12, fused=True)
    position, pace, losses = 0, 1, []
    while position < iterations:
        done = position / iterations
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * done)) / 2
        value = loss(done)
        gradients = torch.autograd.grad(value, variables)
        losses.append(value.detach())
        if hurry and len(losses) > _WINDOW and len(losses) % _WINDOW == 0:
            pace = _HURRIED_PACE if _stands_still(torch.stack(losses)) else 1
        position += pace
        for variable, gradient in zip(variables, gradients, strict=True):
            variable.grad = gradient.contiguous().nan_to_num(0, 0, 0)
        optimizer.step()
        with torch.no_grad():
            project()


def _stands_still(losses: Tensor) -> bool:
    """Only where most of the loss is left, as under noise. A search that is close gets its time."""
    before, now = losses[:-_WINDOW].min(), losses.min()
    return bool((now > losses[0] / 2) & (before - now < _LEAST_GAIN * (losses[0] - now)))
