"""Keep coarse arithmetic away from whatever a privacy bound rests on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

_backends: Any = torch.backends
_PRODUCTS = {"cuda": _backends.cuda.matmul, "cpu": _backends.mkldnn.matmul}
# cuDNN uses TF32 for these unless it is told not to.
_LAYERS = {
    "cuda": (_backends.cudnn.conv, _backends.cudnn.rnn),
    "cpu": (_backends.mkldnn.conv, _backends.mkldnn.rnn),
}
_EXACT = "none", "ieee"

# Data centre cards. On the others, float64 is 32 or 64 times slower than float32.
_QUICK_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """Undo TF32, bfloat16 and autocast, whose rounding could carry a row over the norm."""
    layers = [one for one in _LAYERS[device.type] if one.fp32_precision not in _EXACT]
    products = _PRODUCTS[device.type].fp32_precision not in _EXACT
    products |= torch.is_autocast_enabled(device.type)
    return _forcing_float32(device, layers, products) if layers or products else nullcontext()


def has_quick_float64(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) in _QUICK_FLOAT64


@contextmanager
def _forcing_float32(device: torch.device, layers: list[Any], products: bool) -> Iterator[None]:
    """PyTorch has older switches and newer ones, and raises where they disagree."""
    with ExitStack() as undo:
        backends = [*layers, *(_PRODUCTS.values() if products else ())]
        for backend in backends:
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):  # the caller has let them disagree already
            if device.type == "cuda" and _backends.cudnn.allow_tf32:
                undo.callback(setattr, _backends.cudnn, "allow_tf32", True)
                _backends.cudnn.allow_tf32 = False
        for backend in backends:
            backend.fp32_precision = "ieee"  # with which the older switch can always be read
        if products:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
            undo.enter_context(torch.autocast(device.type, enabled=False))
        yield
