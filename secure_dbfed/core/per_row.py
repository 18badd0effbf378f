"""Apply a method's function to rows that it never sees."""

from collections.abc import Callable

import torch
from torch import Tensor

from secure_dbfed.errors import InputError


def per_row(function: Callable[..., Tensor], *made_up: Tensor) -> Callable[..., Tensor]:
    """`function` of one row as a function of a batch, in which no row can affect another.

    It is called once, on the `made_up` row, and only the tensor operations that it performed are
    applied to real rows. So it can neither keep a row nor look at a batch.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    try:
        batched: Callable[..., Tensor] = torch.vmap(make_fx(lambda *row: function(*row))(*made_up))
        batched(*(torch.stack([part, part]) for part in made_up))
    except (RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(
            "A function in a query must work out a tensor from one row with PyTorch operations "
            f"alone, without branching on its values or writing to other tensors: {reason}"
        ) from error
    return batched
