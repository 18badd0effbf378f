"""A network may sort its batch by a key, such as a length, on which made-up rows all tie."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SORTS = {torch.sort, Tensor.sort, torch.argsort, Tensor.argsort, torch.topk, Tensor.topk}


class RotatedTies(TorchFunctionMode):
    """Within it, sorting a vector gives equal keys in another order, which is as valid.

    They are rotated, since the two reversals of a sort by two keys would cancel.
    """

    has_sorted = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = dict(kwargs or {})
        if func not in _SORTS:
            return func(*args, **options)
        keys, *others = args or [options.pop("input")]
        if keys.ndim != 1:
            return func(keys, *others, **options)
        self.has_sorted = True
        order = torch.arange(len(keys), device=keys.device).roll(1)
        found = func(keys[order], *others, **options)
        if isinstance(found, Tensor):
            return order[found]
        return type(found)((found[0], order[found[1]]))
