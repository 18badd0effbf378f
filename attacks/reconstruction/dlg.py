"""Deep Leakage from Gradients (Zhu, Liu and Han, 2019), with labels from the last layer."""

import torch
from torch import Tensor

from secure_dbfed.attacks.reconstruction.distances import nearest_allowed
from secure_dbfed.attacks.reconstruction.observation import CannotAttackError, Observation
from secure_dbfed.attacks.reconstruction.search import Guess, Search
from secure_dbfed.attacks.reconstruction.spaces import Images, Vectors


def deep_leakage(seen: Observation, space: Images | Vectors, iterations: int, seed: int) -> Guess:
    """L-BFGS on the squared distance between gradients, with no prior."""
    search = Search(seen, space, seed, smoothing=0.0)
    if search.evidence.signs_only:
        raise CannotAttackError("DLG needs the gradient's size, which several Adam steps hide")
    nearest = nearest_allowed(search.evidence, search.device)
    unit = float(search.evidence.gradient.square().mean())
    pictures = isinstance(space, Images)
    inputs = (0.1 * search.noise(*space.shape) + (0.5 if pictures else 0)).requires_grad_()
    cells = search.one_hot(search.cells)
    optimizer = torch.optim.LBFGS(
        [inputs], max_iter=iterations, max_eval=iterations, line_search_fn="strong_wolfe"
    )

    def mismatch() -> Tensor:
        gradient = search.replica.gradient(inputs, cells)
        loss = (gradient - nearest(gradient)).square().sum() / unit
        inputs.grad = torch.autograd.grad(loss, inputs)[0].contiguous()
        return loss.detach()

    optimizer.step(mismatch)
    found = inputs.detach()
    return Guess(found.clamp(0, 1) if pictures else found, search.cells)
