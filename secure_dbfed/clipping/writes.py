"""What a network notes about its rows is neither clipped nor noised, so it may note nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from secure_dbfed.errors import InputError


class WriteWatch:
    """Marks show a write that leaves values as they were, and values show one through `.data`."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._copies: dict[Tensor, tuple[int, Tensor]] = {}

    @contextmanager
    def requiring_no_writes(self, *, trained: bool = False) -> Iterator[None]:
        """Where the network is `trained` meanwhile, its trainable parameters may change."""
        marked = self._marks()
        before = {name: self._copy(value) for name, value in self._state(trained).items()}
        try:
            yield
        finally:  # a write also explains whatever else went wrong
            for name, (tensor, *mark) in self._marks().items():
                if (
                    name not in marked
                    or tensor is not marked[name][0]
                    or mark != [*marked[name][1:]]
                ):
                    raise _refusal(name)
        _require_equal(before, self._state(trained))

    def _marks(self) -> dict[str, tuple[Tensor, *tuple[int, ...]]]:
        # A parameter need only stay the same object, since `flatten_parameters` moves it on a GPU.
        buffers = {n: (b, b._version, b.data_ptr()) for n, b in self._network.named_buffers()}
        return {**{name: (p,) for name, p in self._network.named_parameters()}, **buffers}

    def _state(self, trained: bool) -> dict[str, Tensor]:
        parameters = self._network.named_parameters()
        fixed = {name: p for name, p in parameters if not (trained and p.requires_grad)}
        return fixed | dict(self._network.named_buffers())

    def _copy(self, tensor: Tensor) -> Tensor:
        """Frozen weights can be large, so they are copied again only once they were loaded anew."""
        if tensor.requires_grad or not isinstance(tensor, nn.Parameter):
            return tensor.detach().clone()
        if tensor not in self._copies or self._copies[tensor][0] != tensor._version:
            self._copies[tensor] = tensor._version, tensor.detach().clone()
        return self._copies[tensor][1]


@contextmanager
def requiring_untouched(parameters: Mapping[str, Tensor]) -> Iterator[None]:
    """It reads no values, so it is quick enough for every step."""
    versions = [parameter._version for parameter in parameters.values()]
    yield
    for (name, parameter), version in zip(parameters.items(), versions, strict=True):
        if parameter._version != version:
            raise _refusal(name)


def _require_equal(before: dict[str, Tensor], after: dict[str, Tensor]) -> None:
    for name, now in after.items():
        if name not in before or now.shape != before[name].shape:
            raise _refusal(name)
    # On a CPU this is several times quicker than the comparison below, which allows for NaN.
    after = {n: now for n, now in after.items() if not (now.is_cpu and now.equal(before[n]))}
    same = [now.isclose(before[name], 0, 0, equal_nan=True).all() for name, now in after.items()]
    if same:  # read together, so that a GPU is waited for once
        for name, is_same in zip(after, torch.stack(same).tolist(), strict=True):
            if not is_same:
                raise _refusal(name)


def _refusal(name: str) -> InputError:
    return InputError(
        f"This network writes to {name!r} as it runs, which ε would not cover. Remove that update, "
        "as by weight_norm in place of spectral_norm, or train without --dp-epsilon."
    )
