"""Each row's gradient norm for a weight at many positions, from two Gram matrices.

Positions can cancel, which leaves of a float32 norm only its rounding. So the matrices are formed
in float64, or else the most that their rounding can hide is added to the norm.
"""

import torch
from torch import Tensor

from secure_dbfed.clipping.precision import has_quick_float64

_ROUNDING = 1e-6
_VALUES_AT_ONCE = 2**17  # in float64, this many stay in a core's cache


def squared_norms_by_gram(inputs: Tensor, gradients: Tensor) -> Tensor:
    """Of `gradients.mT @ inputs`, and never less. Both are [B, positions, features]."""
    dtype, is_exact = inputs.dtype, has_quick_float64(inputs.device)
    first, second = (
        _gram(one) if is_exact else (one @ one.mT).double() for one in (inputs, gradients)
    )
    norms = (first * second).sum((1, 2))
    if not is_exact:
        norms += _most_hidden(first, second, inputs.shape[2], gradients.shape[2])
    # The margin is for the weighted sum's rounding. It is not finite for a row too large to scale.
    margin = (first.to(dtype) * second.to(dtype)).abs_().sum((1, 2))
    return norms.clamp_(min=0).to(dtype).add_(margin, alpha=_ROUNDING)


def _gram(values: Tensor) -> Tensor:
    at_once = max(1, _VALUES_AT_ONCE // values[0].numel()) if values.is_cpu else len(values)
    parts = (part.double() for part in values.split(at_once))
    return torch.cat([part @ part.mT for part in parts])


def _most_hidden(first: Tensor, second: Tensor, inputs: int, outputs: int) -> Tensor:
    """In any order, a float32 dot product of n terms errs by at most n·u / (1 − n·u) times the
    product of the two norms (Higham, 2002, section 3.1), and by what underflows in its 2n steps.
    """
    limits = torch.finfo(torch.float32)
    steps = (inputs + outputs) * limits.eps / 2
    relative = steps / (1 - steps) if steps < 0.25 else torch.inf
    lost, other_lost = 2 * inputs * limits.tiny, 2 * outputs * limits.tiny
    # No position's true norm is above these.
    sizes, other_sizes = (
        ((gram.diagonal(dim1=1, dim2=2) + underflow) * (1 + 2 * relative)).sqrt()
        for gram, underflow in ((first, lost), (second, other_lost))
    )
    rounding = relative * (sizes * other_sizes).sum(1).square()
    return rounding + 2 * (lost * other_sizes.sum(1).square() + other_lost * sizes.sum(1).square())
