"""What Python sees of the pretend GPU: each tensor's device, and the ways on and off it."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.gpu.pretend.memory import GPU, HOST, PINNED, on_gpu, place_of, put, tensors_in

_PROPERTIES = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
_FROM_HOST_DATA = {"tensor", "as_tensor", "new_tensor"}


class _Copy(torch.autograd.Function):
    """Across the bus. The gradient goes back the other way."""

    @staticmethod
    def forward(context, tensor, place, non_blocking, form):
        context.back = HOST if place == GPU else GPU, False, {"dtype": tensor.dtype}
        return put(torch.empty_like(tensor, **form), place).copy_(tensor, non_blocking)

    @staticmethod
    def backward(context, gradient):
        return _Copy.apply(gradient, *context.back), None, None, None


class Surface(TorchFunctionMode):
    def __init__(self, record):
        super().__init__()
        self.record = record

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        if name == "__get__":
            asked = getattr(function.__self__, "__name__", "")
            is_pretended = asked in _PROPERTIES and on_gpu(arguments[0])
            return _PROPERTIES[asked] if is_pretended else function(*arguments)
        if name in ("__set__", "device", "_parse_to"):
            return function(*arguments, **options)
        if name in ("to", "cpu", "cuda"):
            tensor, *target = arguments
            return self._moved(tensor, *(target if name == "to" else [name]), **options)
        has_gpu = any(map(on_gpu, tensors_in((arguments, options))))
        if name == "pin_memory":
            if has_gpu:
                self.record.fault("only dense CPU tensors can be pinned")
            tensor = arguments[0]
            return tensor if place_of(tensor) == PINNED else put(tensor.clone(), PINNED)
        if has_gpu and name in ("numpy", "__array__"):
            self.record.fault("can't convert cuda:0 device type tensor to numpy", TypeError)
        if has_gpu and name == "tolist":
            self.record.wait(name)
        return self._result(function, name, arguments, options, has_gpu)

    def _result(self, function, name, arguments, options, has_gpu):
        if options.get("device") is not None:
            has_gpu = torch.device(options["device"]).type == "cuda"
            options["device"] = "cpu" if has_gpu else options["device"]
        if has_gpu and options.get("generator") is not None:
            self.record.fault("Expected a 'cuda' device type for generator but found 'cpu'")
        is_pinned, before = options.pop("pin_memory", False), self.record.new_tensors_on_gpu
        self.record.new_tensors_on_gpu = has_gpu and name not in {*_FROM_HOST_DATA, "__deepcopy__"}
        try:
            result = function(*arguments, **options)
        finally:
            self.record.new_tensors_on_gpu = before
        if is_pinned:
            return put(result, PINNED)
        if name == "_pad_packed_sequence":
            put(result[1], HOST)
        if has_gpu and name in _FROM_HOST_DATA:
            return self._moved(result, "cuda")
        return put(result, GPU) if has_gpu and ("device" in options or "copy__" in name) else result

    def _moved(self, tensor, *target, copy=False, **options):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*target, **options)
        form = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
        if target and isinstance(target[0], Tensor):
            to_gpu = on_gpu(target[0])
        elif device is not None and device.type == "meta":
            return tensor.to(device, **form)
        else:
            to_gpu = on_gpu(tensor) if device is None else device.type == "cuda"
        if to_gpu == on_gpu(tensor):
            return tensor.to(copy=copy, **form)
        return _Copy.apply(tensor, GPU if to_gpu else HOST, non_blocking, form)
