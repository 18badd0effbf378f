"""Where a network runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from secure_dbfed.errors import InputError


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda needs a GPU, and PyTorch sees none. Use --device cpu.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


@contextmanager
def threads_for(network: nn.Module) -> Iterator[None]:
    """A small dense network is fastest on one thread, by far so when the cores are shared."""
    before = torch.get_num_threads()
    small = sum(parameter.numel() for parameter in network.parameters()) < 200_000
    if small and not any(isinstance(layer, nn.Conv2d) for layer in network.modules()):
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
