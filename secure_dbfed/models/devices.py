"""Where a network runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from secure_dbfed.errors import InputError, SecureDbfedError


def choose_device(name: str) -> torch.device:
    if name not in {"auto", "cpu", "cuda"}:
        raise InputError(f"The device {name!r} is not known. Use auto, cpu or cuda.")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda needs a GPU, and PyTorch sees none. Use --device cpu.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def is_convolutional(network: nn.Module) -> bool:
    return any(isinstance(layer, nn.Conv2d) for layer in network.modules())


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """In page-locked memory if it is bound for a GPU, so that its copy never stalls the host."""
    return tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor


def uploaded(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """A GPU gets one copy for each type of number, and the host waits for none."""
    tensors = [torch.from_numpy(array) for array in arrays]
    if device.type != "cuda":
        return tensors

    def moved(parts: list[Tensor]) -> Tensor:
        block = torch.empty(sum(map(len, parts)), dtype=parts[0].dtype, pin_memory=True)
        return torch.cat(parts, out=block).to(device, non_blocking=True)

    return _in_blocks(tensors, moved)


def downloaded(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """One copy and one wait for each type of number. On the CPU they share the tensors' memory."""
    parts = [tensor.detach() for tensor in tensors]
    if parts and not parts[0].is_cpu:
        parts = _in_blocks(parts, lambda flat: torch.cat(flat).cpu())
    return [part.numpy() for part in parts]


def _in_blocks(tensors: list[Tensor], moved: Callable[[list[Tensor]], Tensor]) -> list[Tensor]:
    pieces = {}
    for dtype in {tensor.dtype for tensor in tensors}:
        flat = [tensor.flatten() for tensor in tensors if tensor.dtype == dtype]
        pieces[dtype] = iter(moved(flat).split_with_sizes([len(part) for part in flat]))
    return [next(pieces[tensor.dtype]).view(tensor.shape) for tensor in tensors]


def mixed_precision(network: nn.Module, device: torch.device) -> AbstractContextManager[object]:
    """bfloat16 for convolutions on a GPU that has it. Its range needs no loss scaling."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if native and is_convolutional(network):
        return torch.autocast(device.type, torch.bfloat16)
    # A caller's own autocast would keep casting the weights of the first step.
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SecureDbfedError(f"The GPU ran out of memory. {remedy}") from error


@contextmanager
def threads_for(network: nn.Module) -> Iterator[None]:
    """A small dense network is fastest on one thread, by far so when the cores are shared."""
    before = torch.get_num_threads()
    small = before > 1 and sum(parameter.numel() for parameter in network.parameters()) < 200_000
    if small and not is_convolutional(network):
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
