"""Cosine inversion with total variation (Geiping, Bauermeister, Dröge and Moeller, 2020)."""

from torch import Tensor

from secure_dbfed.attacks.reconstruction.distances import cosine_distance
from secure_dbfed.attacks.reconstruction.observation import Observation
from secure_dbfed.attacks.reconstruction.search import Guess, Search, descend
from secure_dbfed.attacks.reconstruction.spaces import Images, Vectors

_RATE = 0.2
_RELU_SMOOTHING = 0.5
_COLOUR_WEIGHT = 4.0
_PRIOR_WEIGHT = 0.02
_PRIOR_WEIGHT_WITHIN_BOUNDS = 0.01  # bounds are easier to meet than values, so they pull less
_PRIOR_FADE = 0.8  # the prior finds the outline, and would then blur the detail


def invert(seen: Observation, space: Images | Vectors, iterations: int, seed: int) -> Guess:
    search = Search(seen, space, seed, _RELU_SMOOTHING)
    distance = cosine_distance(seen, search.evidence, search.device)
    pictures = isinstance(space, Images)
    noise = search.noise(*space.shape)
    inputs = (0.5 + 0.02 * noise if pictures else 0.3 * noise).requires_grad_()
    logits = search.cell_logits()
    prior = _PRIOR_WEIGHT_WITHIN_BOUNDS if search.evidence.bounds else _PRIOR_WEIGHT

    def loss(done: float) -> Tensor:
        mismatch = distance(search.replica.gradient(inputs, (3 * logits).softmax(1)))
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
    return Guess(inputs.detach(), logits.argmax(1))


def _roughness(images: Tensor) -> Tensor:
    """Total variation. Colour changes more slowly than brightness, so it counts extra."""
    colour = images - images.mean(1, keepdim=True)
    return _variation(images) + _COLOUR_WEIGHT * _variation(colour)


def _variation(images: Tensor) -> Tensor:
    steps = images.diff(dim=-1).abs().sum() + images.diff(dim=-2).abs().sum()
    return steps / images.numel()
