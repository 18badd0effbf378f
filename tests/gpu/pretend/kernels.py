"""CUDA's rules for single operations. This mode lies below autograd, so it sees backward passes."""

import traceback

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.pretend.memory import GPU, HOST, on_gpu, put, tensors_in

# The host needs their result, or its size.
_WAITING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
_CONVOLUTIONS = {"convolution": (0, 1), "convolution_backward": (0, 1, 2)}
_TF32_BITS = 13  # that float32 has and TF32 lacks


class Kernels(TorchDispatchMode):
    def __init__(self, record):
        super().__init__()
        self.record = record

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or each operation would pay for a wrapper

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options, name = options or {}, operation._opname
        given = [(tensor, on_gpu(tensor)) for tensor in tensors_in((arguments, options))]
        if not any(there for _, there in given):
            result = operation(*arguments, **options)
            return put(result, GPU) if self.record.new_tensors_on_gpu and not given else result
        strays = [tensor for tensor, there in given if not there]
        if name == "copy_" and strays:
            target, source, *non_blocking = arguments
            self.record.copy(source, upwards=on_gpu(target), non_blocking=any(non_blocking))
            return operation(*arguments, **options)
        if name == "_pack_padded_sequence":  # its lengths belong on the host
            if on_gpu(arguments[1]):
                self.record.fault("'lengths' argument should be a 1D CPU int64 tensor")
            data, sizes = operation(*arguments, **options)
            return put(data, GPU), put(sizes, HOST)
        self._check_places(name, arguments, strays)
        if name in _WAITING:
            self.record.wait(name)
        if name in _PRODUCTS or name in _CONVOLUTIONS:
            arguments = self._as_multiplied(name, arguments)
        if name == "convolution_backward" and arguments[0].dtype == torch.bfloat16:
            # The CPU's bfloat16 kernel leaves part of the gradient unwritten for a 1 by 1 input.
            parts = operation(*(one.float() for one in arguments[:3]), *arguments[3:], **options)
            return put(tuple(None if one is None else one.bfloat16() for one in parts), GPU)
        if name == "sqrt" and arguments[0].dtype == torch.float32 and not options:
            return put(operation(arguments[0].double()).float(), GPU)  # CUDA rounds it correctly
        return put(operation(*arguments, **options), GPU)

    def _check_places(self, name, arguments, strays):
        if name in _INDEXING and on_gpu(arguments[0]):
            indices = list(tensors_in(arguments[1]))
            if any(index.dtype == torch.bool or not on_gpu(index) for index in indices):
                self.record.wait("indexing by a mask, or from the host")
            strays = [one for one in strays if all(one is not index for index in indices)]
        # A single number may stay on the host, unless it is written to or joined with others.
        is_written = name.endswith("_") and not all(map(on_gpu, tensors_in(arguments[0])))
        if is_written or any(one.ndim or name in ("cat", "stack") for one in strays):
            self.record.fault(f"Expected all tensors to be on the same device, in {name}")

    def _as_multiplied(self, name, arguments):
        places = (_PRODUCTS | _CONVOLUTIONS)[name]
        dtype = arguments[places[0]].dtype
        if not dtype.is_floating_point:
            self.record.fault(f"{name} is not implemented for {dtype} on CUDA")
        self.record.counts["float64 products"] += dtype == torch.float64
        switch = torch.backends.cuda.matmul if name in _PRODUCTS else torch.backends.cudnn.conv
        if dtype != torch.float32 or switch.fp32_precision != "tf32":
            return arguments
        self.record.counts["TF32 products"] += 1
        if _is_clipping():
            self.record.fault(f"{name} ran in TF32 while gradients were clipped")
        return [_in_tf32(one) if place in places else one for place, one in enumerate(arguments)]


def _is_clipping():
    return any(
        frame.f_code.co_name == "clipped_sum"
        and frame.f_globals["__name__"].startswith(("secure_dbfed.core", "secure_dbfed.clipping"))
        for frame, _ in traceback.walk_stack(None)
    )


def _in_tf32(values):
    bits = values.view(torch.int32) + (1 << _TF32_BITS - 1)
    return (bits >> _TF32_BITS << _TF32_BITS).view(torch.float32)
