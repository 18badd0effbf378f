"""A network may sort its batch by a key, such as a length, on which made-up rows all tie."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SORTS = {torch.sort, Tensor.sort, torch.argsort, Tensor.argsort, torch.topk, Tensor.topk}


class ReversedTies(TorchFunctionMode):
    """Within it, sorting a vector gives equal keys in the opposite order, which is as valid."""

    has_sorted = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not (func in _SORTS and args and args[0].ndim == 1):
            return func(*args, **(kwargs or {}))
        self.has_sorted, last = True, len(args[0]) - 1
        found = func(args[0].flip(0), *args[1:], **(kwargs or {}))
        if isinstance(found, Tensor):
            return last - found
        return type(found)((found[0], last - found[1]))
