"""Cosine inversion with total variation (Geiping, Bauermeister, Dröge and Moeller, 2020)."""

from torch import Tensor

from secure_dbfed.attacks.reconstruction.distances import cosine_distance
from secure_dbfed.attacks.reconstruction.observation import Observation
from secure_dbfed.attacks.reconstruction.search import Guess, Search, descend
from secure_dbfed.attacks.reconstruction.spaces import Images, Vectors

K = dict(smooth=0.0, tv=0.02, rate=0.1, colour=0.0, fade=0.0)


def invert(seen: Observation, space: Images | Vectors, iterations: int, seed: int) -> Guess:
    search = Search(seen, space, seed, K["smooth"])
    distance = cosine_distance(seen, search.evidence, search.device)
    pictures = isinstance(space, Images)
    noise = search.noise(*space.shape)
    inputs = (0.5 + 0.02 * noise if pictures else 0.3 * noise).requires_grad_()
    logits = search.cell_logits()

    def loss(done: float) -> Tensor:
        mismatch = distance(search.replica.gradient(inputs, (3 * logits).softmax(1)))
        if not pictures:
            return mismatch
        return mismatch + K["tv"] * (1 - K["fade"] * done) * _roughness(inputs)

    descend(
        loss,
        [inputs, logits],
        rate=K["rate"],
        iterations=iterations,
        project=lambda: inputs.clamp_(0, 1) if pictures else None,
    )
    return Guess(inputs.detach(), logits.argmax(1))


def _roughness(images: Tensor) -> Tensor:
    """Total variation. Colour changes more slowly than brightness, so it counts extra."""
    colour = images - images.mean(1, keepdim=True)
    return _variation(images) + K["colour"] * _variation(colour)


def _variation(images: Tensor) -> Tensor:
    steps = images.diff(dim=-1).abs().sum() + images.diff(dim=-2).abs().sum()
    return steps / images.numel()
