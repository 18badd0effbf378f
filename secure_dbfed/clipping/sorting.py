"""A network may reorder its batch, and hooks would then clip one row by another's norm.

Made-up rows cannot rule that out, so a network that has the means is checked in every step.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from secure_dbfed.clipping.contract import RowLosses, UnsupportedNetworkError
from secure_dbfed.clipping.randomness import own_randomness

_SORTS = {torch.sort, Tensor.sort, torch.argsort, Tensor.argsort, torch.topk, Tensor.topk}
# Whatever moves values by an index, or hands them to Python.
_MEANS = re.compile(
    r"_*(.*sort.*|topk|nonzero|unique.*|(index|masked)_(select|copy|add|put|scatter)|gather|take.*"
    r"|scatter.*|item|tolist|numpy|array|int|float|bool|index)_*"
)


class RotatedTies(TorchFunctionMode):
    """Within it, sorting a vector gives equal keys in another order, which is as valid.

    They are rotated, since the two reversals of a sort by two keys would cancel.
    """

    may_reorder = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = dict(kwargs or {})
        self.may_reorder |= _may_reorder(func, args)
        if func not in _SORTS:
            return func(*args, **options)
        keys, *others = args or [options.pop("input")]
        if keys.ndim != 1:
            return func(keys, *others, **options)
        order = torch.arange(len(keys), device=keys.device).roll(1)
        found = func(keys[order], *others, **options)
        if isinstance(found, Tensor):
            return order[found]
        return type(found)((found[0], order[found[1]]))


def _may_reorder(func: Callable[..., Any], args: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name == "float" or (args and isinstance(args[0], nn.Parameter)):
        return False
    if name in ("__getitem__", "__setitem__"):
        places = args[1] if isinstance(args[1], tuple) else (args[1],)
        return any(isinstance(place, Tensor | list) for place in places)
    return bool(_MEANS.fullmatch(name))


def with_lengths(probe: Tensor) -> Tensor:
    """The rows padded with zeros, to lengths that neither rise nor fall."""
    ragged, width = probe.clone(), probe.shape[1]
    for row, quarters in zip(ragged, (2, 4, 1, 3), strict=False):
        row[max(1, width * quarters // 4) :] = 0
    return ragged


class OrderCheck:
    """Scaling one row's loss must scale that row's gradient, and no other's.

    Make it just before the pass that it checks, which then draws the same dropout masks.
    """

    def __init__(
        self, squared_norms: Callable[[RowLosses], Tensor], losses: RowLosses, rows: Tensor
    ) -> None:
        self._scales = 4 ** torch.rand(len(rows), device=rows.device)
        with own_randomness():
            self._scaled = squared_norms(lambda logits: losses(logits) * self._scales)

    def require(self, squared_norms: Tensor) -> None:
        expected = squared_norms * self._scales**2
        # A row that overflows is dropped in any case, and one that underflows adds nothing.
        if ((self._scaled - expected).abs() > 1e-2 * expected + 1e-12)[
            self._scaled.isfinite()
        ].any():
            raise UnsupportedNetworkError(
                "a layer does not get the rows in order on its first axis"
            )
