"""A GPU for machines without one: the CPU does the arithmetic, under CUDA's rules of placement.

It finds tensors on the wrong device, counts waits and copies, and rounds products to TF32 where
CUDA would. It says nothing about real kernels, streams, memory or speed.
"""

import importlib
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from tests.gpu.pretend.kernels import Kernels
from tests.gpu.pretend.memory import Record
from tests.gpu.pretend.surface import Surface

_MEMORY = 2**35


@contextmanager
def pretend_gpu():
    """Gives the `Record`, and fails at the end if it holds a fault, even one that was caught."""
    importlib.import_module("torch._dynamo")  # it asks about the real devices as it loads
    record = Record()
    start_autocast, is_autocast_enabled = torch.autocast.__init__, torch.is_autocast_enabled

    def set_sync_debug_mode(mode):
        record.forbids_waiting = mode == "error"

    replaced = {
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.is_bf16_supported": lambda **_: True,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.get_device_name": lambda *_: "pretend GPU",
        "torch.cuda.get_device_capability": lambda *_: (8, 6),  # with TF32, and slow float64
        "torch.cuda.mem_get_info": lambda *_: (_MEMORY, _MEMORY),
        "torch.cuda.set_sync_debug_mode": set_sync_debug_mode,
        "torch.cuda.synchronize": lambda *_: record.wait("synchronize"),
        "torch.accelerator.current_accelerator": lambda **_: None,
        "torch.backends.cudnn.m.is_acceptable": lambda _: False,
        "torch.autocast.__init__": lambda self, device_type, *rest, **options: start_autocast(
            self, "cpu", *rest, **options
        ),
        "torch.is_autocast_enabled": lambda *_: is_autocast_enabled("cpu"),
    }
    with ExitStack() as stack:
        for name, function in replaced.items():
            stack.enter_context(mock.patch(name, function))
        stack.enter_context(Kernels(record))
        stack.enter_context(Surface(record))
        yield record
    assert not record.faults, record.faults[0]
