"""How far a guess's gradient is from what the update shows."""

from collections.abc import Callable

import torch
from torch import Tensor

from secure_dbfed.attacks.reconstruction.evidence import Evidence, by_parameter
from secure_dbfed.attacks.reconstruction.observation import Observation

Distance = Callable[[Tensor], Tensor]

_LAYER_BALANCE = 0.75  # at 1, every layer's gradient would be scaled to the same size
_SIGN_SOFTNESS = 0.3  # of a layer's mean gradient size


def nearest_allowed(evidence: Evidence, device: torch.device) -> Callable[[Tensor], Tensor]:
    """From a gradient to the nearest one that would have given the update."""
    if evidence.bounds is None:
        exact = evidence.gradient.float().to(device)
        return lambda gradient: exact
    lower, upper = (bound.float().to(device) for bound in evidence.bounds)
    return lambda gradient: gradient.detach().clamp(lower, upper)


def cosine_distance(seen: Observation, evidence: Evidence, device: torch.device) -> Distance:
    """Blind to scale, and so to clipping and to how sure the model is of a row."""
    if evidence.signs_only:
        return _soft_sign_distance(seen, evidence, device)
    nearest = nearest_allowed(evidence, device)
    # Left alone, the layer with the largest gradient would drown the others.
    parts = by_parameter(seen, evidence.gradient).values()
    overall = evidence.gradient.square().mean().sqrt()
    sizes = [(part.square().mean().sqrt() / overall).clamp(min=0.01) for part in parts]
    scales = [
        size.pow(-_LAYER_BALANCE).expand(p.numel()) for size, p in zip(sizes, parts, strict=True)
    ]
    scale = (torch.cat(scales) / overall).float().to(device)
    return lambda gradient: _one_less_cosine(gradient * scale, nearest(gradient) * scale)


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
