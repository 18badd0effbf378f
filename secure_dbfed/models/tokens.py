"""Networks that take whole numbers, such as tokens for an embedding.

Rows are kept as float32 everywhere, and become integers on their way into such a network.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from secure_dbfed.errors import InputError

_EXACT_BELOW = 2**24  # from here on, float32 skips whole numbers

Table = nn.Embedding | nn.EmbeddingBag


def _as_integers(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return arguments[0].long(), *arguments[1:]


def feed_integers(network: nn.Module) -> None:
    network.register_forward_pre_hook(_as_integers, prepend=True)


def takes_integers(network: nn.Module) -> bool:
    return any(_as_integers in layer._forward_pre_hooks.values() for layer in network.modules())


def tables_of(network: nn.Module) -> dict[str, Table]:
    return {name: layer for name, layer in network.named_modules() if isinstance(layer, Table)}


@contextmanager
def checking_tokens(network: nn.Module) -> Iterator[None]:
    """A fraction would be cut without a word, and on a GPU an unknown token ends the process.

    Each check waits for the GPU, so they are no part of a training step.
    """
    with ExitStack() as hooks:
        if takes_integers(network):
            hooks.enter_context(network.register_forward_pre_hook(_require_whole, prepend=True))
        for name, table in tables_of(network).items():
            if type(table).forward in (nn.Embedding.forward, nn.EmbeddingBag.forward):
                hooks.enter_context(table.register_forward_pre_hook(partial(_require_known, name)))
        yield


def _require_whole(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    rows = arguments[0]
    if not ((rows == rows.round()) & (rows.abs() < _EXACT_BELOW)).all():
        raise InputError(
            f"The model takes whole numbers below {_EXACT_BELOW:,}, and the inputs hold others. "
            "Number the tokens from 0. To mix them with fractions, let the model call .long() on "
            "the columns that hold tokens."
        )


def _require_known(name: str, table: Any, arguments: tuple[Tensor, ...]) -> None:
    for tokens in arguments[:1]:
        if ((tokens < 0) | (tokens >= table.num_embeddings)).any():
            raise InputError(
                f"The embedding {name!r} has the tokens 0 to {table.num_embeddings - 1}, and the "
                "inputs hold others. Enlarge it, or map unknown tokens to one that it has."
            )
