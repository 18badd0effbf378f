"""Choose the attack that fits an update, and run it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from secure_dbfed.attacks.reconstruction.histogram import is_readable, read_rows
from secure_dbfed.attacks.reconstruction.labels import labels_and_groups
from secure_dbfed.attacks.reconstruction.observation import CannotAttackError, Observation
from secure_dbfed.attacks.reconstruction.replica import explaining_failure
from secure_dbfed.attacks.reconstruction.search import Guess, Search, descend
from secure_dbfed.attacks.reconstruction.spaces import Images, Rows, Space, Tokens, Vectors
from secure_dbfed.attacks.reconstruction.tableak import recover_rows
from secure_dbfed.attacks.reconstruction.tokens import recover_tokens
from secure_dbfed.errors import InputError
from secure_dbfed.models.devices import threads_for

DEFAULT_ITERATIONS = {Images: 1000, Rows: 600, Tokens: 300, Vectors: 300}
_RATE = 0.2
_COLOUR_WEIGHT = 4.0
_PRIOR_WEIGHT = 0.02
_PRIOR_WEIGHT_WITHIN_BOUNDS = 0.01  # bounds are easier to meet than values, so they pull less
_PRIOR_FADE = 0.8  # the prior finds the outline, and would then blur the detail


@dataclass(frozen=True)
class Reconstruction:
    """The attacker's guess at the rows, in no particular order."""

    inputs: Tensor
    labels: np.ndarray
    groups: np.ndarray | None  # a plain head does not name them
    method: str


def reconstruct(
    seen: Observation, space: Space, *, iterations: int | None = None, seed: int = 0
) -> Reconstruction:
    """An iteration costs a few training steps on the guessed batch."""
    if iterations is None:
        iterations = DEFAULT_ITERATIONS[type(space)]
    if iterations < 1:
        raise InputError(f"An attack needs at least one iteration, not {iterations}.")
    with torch.enable_grad(), threads_for(seen.network), explaining_failure():
        is_gradient = seen.optimizer == "sgd" and len(seen.rates) == 1
        if isinstance(space, Rows) and is_gradient and is_readable(seen.network, seen.rows):
            name, (inputs, cells) = "taking the histogram apart", read_rows(seen, space)
        elif isinstance(space, Tokens):
            name, search = "a search among the tokens used", Search(seen, space, seed, smoothing=0)
            inputs, cells = recover_tokens(search, space, iterations)
        elif isinstance(space, Rows):
            name, search = "TabLeak-style recovery", Search(seen, space, seed, smoothing=0.2)
            inputs, cells = recover_rows(search, space, iterations)
        else:
            name, search = "cosine inversion", Search(seen, space, seed, smoothing=0.5)
            inputs, cells = _invert(search, space, iterations)
    if not inputs.isfinite().all():
        raise CannotAttackError("the search diverged on this model")
    if len(seen.rates) > 1:
        name += " at the midpoint" if seen.optimizer == "sgd" else " on soft signs"
    labels, groups = labels_and_groups(seen.objective, cells.cpu().numpy())
    return Reconstruction(inputs.cpu(), labels, groups, name)


def _invert(search: Search, space: Images | Vectors, iterations: int) -> Guess:
    """Cosine inversion with total variation (Geiping, Bauermeister, Dröge and Moeller, 2020)."""
    pictures = isinstance(space, Images)
    noise = search.noise(*space.shape)
    inputs = (0.5 + 0.02 * noise if pictures else 0.3 * noise).requires_grad_()
    logits = search.cell_logits()
    prior = _PRIOR_WEIGHT_WITHIN_BOUNDS if search.evidence.bounds else _PRIOR_WEIGHT

    def loss(done: float) -> Tensor:
        mismatch = search.mismatch(inputs, (3 * logits).softmax(1))
        if not pictures:
            return mismatch
        return mismatch + prior * (1 - _PRIOR_FADE * done) * _roughness(inputs)

    descend(
        loss,
        [inputs, logits],
        rate=_RATE,
        iterations=iterations,
        project=lambda: inputs.clamp_(0, 1) if pictures else None,
    )
    return inputs.detach(), logits.argmax(1)


def _roughness(images: Tensor) -> Tensor:
    """Total variation. Colour changes more slowly than brightness, so it counts extra."""
    colour = images - images.mean(1, keepdim=True)
    return _variation(images) + _COLOUR_WEIGHT * _variation(colour)


def _variation(images: Tensor) -> Tensor:
    steps = images.diff(dim=-1).abs().sum() + images.diff(dim=-2).abs().sum()
    return steps / images.numel()
