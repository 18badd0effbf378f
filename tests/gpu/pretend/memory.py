"""Where a tensor pretends to be, and the record of what a real GPU would have had to do."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

GPU, PINNED, HOST = "gpu", "pinned", "host"


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)


def _storage(tensor):
    """The place is noted on the storage, so that views and `.data` share it."""
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage()


def place_of(tensor):
    return getattr(_storage(tensor), "pretended", HOST)


def on_gpu(tensor):
    return place_of(tensor) == GPU


def put(value, place):
    for tensor in tensors_in(value):
        _storage(tensor).pretended = place
    return value


@dataclass
class Record:
    # Of synchronisations, uploads, downloads, their bytes, and float64 and TF32 products.
    counts: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)  # kept, since the code under test may catch them
    forbids_waiting: bool = False
    new_tensors_on_gpu: bool = False  # for those that C++ makes beside a call's arguments

    def fault(self, message, kind=RuntimeError):
        self.faults.append(message)
        raise kind(message)

    def wait(self, cause):
        self.counts["synchronisations"] += 1
        if self.forbids_waiting:
            self.fault(f"called a synchronizing CUDA operation: {cause}")

    def copy(self, source, *, upwards, non_blocking):
        """Only a copy to or from page-locked memory lets the host go on."""
        way = "uploads" if upwards else "downloads"
        self.counts.update({way: 1, f"bytes in {way}": source.nbytes})
        if not (upwards and non_blocking):
            self.wait(f"one of the {way}")
        elif place_of(source) != PINNED:
            self.counts["pageable uploads"] += 1
