"""What all gradient-matching attacks share: the guessed labels, the distance and the descent."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from secure_dbfed.attacks.reconstruction.labels import head_gradient, likeliest_group, likely_cells
from secure_dbfed.attacks.reconstruction.observation import (
    Evidence,
    Observation,
    by_parameter,
    read_evidence,
)
from secure_dbfed.attacks.reconstruction.replica import Replica
from secure_dbfed.attacks.reconstruction.spaces import Space

Guess = tuple[Tensor, Tensor]  # the inputs, and each row's output number: class + group * classes
_WINDOW, _HURRIED_PACE, _LEAST_GAIN = 25, 6, 0.02
Distance = Callable[[Tensor], Tensor]

_LAYER_BALANCE = 0.75  # at 1, every layer's gradient would be scaled to the same size
_SIGN_SOFTNESS = 0.3  # of a layer's mean gradient size


class Search:
    """One attack on one update."""

    def __init__(self, seen: Observation, space: Space, seed: int, smoothing: float) -> None:
        self.seen = seen
        self.evidence: Evidence = read_evidence(seen)
        self.replica = Replica(seen, self.evidence, smoothing)
        self.device = self.replica.device
        self._distance = _cosine_distance(seen, self.evidence, self.device)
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

    def mismatch(self, inputs: Tensor, cells: Tensor) -> Tensor:
        """How far the gradient of these rows is from what the update shows."""
        return self._distance(self.replica.gradient(inputs, cells))

    def cell_logits(self) -> Tensor:
        """Free to change for the rows whose class and group the head does not prove."""
        # Adam hides the bias gradient's size, and with it how often a cell occurs.
        lead = 1.0 if self.seen.optimizer == "sgd" else 0.0
        logits = lead * functional.one_hot(self.cells, self._open_cells.shape[1])
        return logits.masked_fill(~self._open_cells, -1e4).requires_grad_()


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


def _cosine_distance(seen: Observation, evidence: Evidence, device: torch.device) -> Distance:
    """Blind to scale, and so to clipping and to how sure the model is of a row."""
    if evidence.signs_only:
        return _soft_sign_distance(seen, evidence, device)
    lower, upper = (one.float().to(device) for one in evidence.bounds or [evidence.gradient] * 2)
    # Left alone, the layer with the largest gradient would drown the others.
    parts = by_parameter(seen, evidence.gradient).values()
    overall = evidence.gradient.square().mean().sqrt()
    sizes = [(part.square().mean().sqrt() / overall).clamp(min=0.01) for part in parts]
    scales = [
        size.pow(-_LAYER_BALANCE).expand(p.numel()) for size, p in zip(sizes, parts, strict=True)
    ]
    scale = (torch.cat(scales) / overall).float().to(device)
    if not evidence.bounds:
        wanted = lower * scale
        return lambda guess: _one_less_cosine(guess * scale, wanted)
    # A guess is held against the nearest gradient that would have given the update.
    return lambda guess: _one_less_cosine(guess * scale, guess.detach().clamp(lower, upper) * scale)


def _soft_sign_distance(seen: Observation, evidence: Evidence, device: torch.device) -> Distance:
    """Adam divides each entry by its own size, so the guess is squashed in the same way."""
    signs = evidence.gradient.float().to(device)
    sizes = [parameter.numel() for parameter in seen.trained.values()]

    def distance(gradient: Tensor) -> Tensor:
        parts = gradient.split(sizes)
        soft = [torch.tanh(p / (_SIGN_SOFTNESS * p.detach().abs().mean() + 1e-12)) for p in parts]
        return _one_less_cosine(torch.cat(soft), signs)

    return distance


def _one_less_cosine(guess: Tensor, wanted: Tensor) -> Tensor:
    lengths = (guess.dot(guess) + 1e-20).sqrt() * (wanted.dot(wanted) + 1e-20).sqrt()
    return 1 - guess.dot(wanted) / lengths
