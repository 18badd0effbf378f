"""What a network notes about its rows is neither clipped nor noised, so it may note nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from torch import Tensor, nn

from secure_dbfed.errors import InputError


@contextmanager
def requiring_untouched_buffers(network: nn.Module) -> Iterator[None]:
    """It sees a write that leaves the values as they were, and reads none, so no GPU waits."""

    def marks() -> dict[str, tuple[Tensor, int, int]]:
        return {name: (b, b._version, b.data_ptr()) for name, b in network.named_buffers()}

    before = marks()
    yield
    for name, (buffer, *state) in marks().items():
        if name not in before or buffer is not before[name][0] or state != [*before[name][1:]]:
            raise _refusal(name)


@contextmanager
def requiring_no_writes(network: nn.Module) -> Iterator[None]:
    """Values are compared too, since a write through `.data` leaves no other mark."""

    def state() -> dict[str, Tensor]:
        return dict(chain(network.named_parameters(), network.named_buffers()))

    before = {name: value.detach().clone() for name, value in state().items()}
    with requiring_untouched_buffers(network):
        yield
    for name, now in state().items():
        old = before.get(name)
        if (
            old is None
            or now.shape != old.shape
            or not now.isclose(old, 0, 0, equal_nan=True).all()
        ):
            raise _refusal(name)


def _refusal(name: str) -> InputError:
    return InputError(
        f"This network writes to {name!r} as it runs, which ε would not cover. Remove that update, "
        "as by weight_norm in place of spectral_norm, or train without --dp-epsilon."
    )
