"""What a network notes about its rows is neither clipped nor noised, so it may note nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from secure_dbfed.errors import InputError


@contextmanager
def requiring_no_writes(network: nn.Module, *, trained: bool = False) -> Iterator[None]:
    """Where the network is `trained` meanwhile, its trainable parameters may change.

    Marks show a write that leaves a buffer's values as they were, and values show a write through
    `.data`. Parameters have no marks, since `flatten_parameters` moves them on a GPU.
    """

    def marks() -> dict[str, tuple[Tensor, int, int]]:
        return {name: (b, b._version, b.data_ptr()) for name, b in network.named_buffers()}

    def state() -> dict[str, Tensor]:
        fixed = {n: p for n, p in network.named_parameters() if not (trained and p.requires_grad)}
        return fixed | dict(network.named_buffers())

    marked, before = marks(), {name: value.detach().clone() for name, value in state().items()}
    yield
    for name, (buffer, *mark) in marks().items():
        if name not in marked or buffer is not marked[name][0] or mark != [*marked[name][1:]]:
            raise _refusal(name)
    _require_equal(before, state())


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
