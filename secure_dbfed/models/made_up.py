"""Made-up rows that a user's network accepts. Trying it on real rows would be a release."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from secure_dbfed.errors import InputError
from secure_dbfed.models.tokens import tables_of, takes_integers

FAILURES = RuntimeError, ValueError, TypeError, IndexError, AssertionError

# Padded rows are in no order of length, so that a network which sorts them gives itself away.
_FILLED = 0.5, 1.0, 0.25, 0.75
_MOST_TOKENS = 8  # so few that they repeat within a row


def made_up_rows(network: nn.Module, shape: tuple[int, ...]) -> Tensor:
    """Four different rows. The network must be on the CPU, where a wrong token is only an error."""
    failure = None
    for rows, *others in _candidates(network.eval(), shape):
        try:
            with torch.no_grad():
                for tried in rows, *others:
                    network(tried.clone())
        except FAILURES as error:
            failure = failure or error
        else:
            return rows
    raise InputError(
        f"The model must be checked on made-up rows, and fails on them: {failure}. Let it take "
        "any numbers, or any tokens from 0 up."
    ) from failure


def _candidates(network: nn.Module, shape: tuple[int, ...]) -> Iterator[tuple[Tensor, ...]]:
    """Each with any other rows that the network must take too."""
    generator, size = torch.Generator().manual_seed(0), (len(_FILLED), *shape)
    tables = tables_of(network).values()
    if not takes_integers(network):
        numbers = torch.randn(size, generator=generator)
        # A column of tokens could pass by luck, but never with a negative number in it.
        negative = [-1 - numbers.abs()] if tables else []
        if any(isinstance(one, nn.RNNBase | nn.MultiheadAttention) for one in network.modules()):
            yield _padded(numbers, 0), *negative
        yield numbers, *negative
    padding = next((table.padding_idx for table in tables if table.padding_idx is not None), 0)
    for count in min([_MOST_TOKENS, *(table.num_embeddings for table in tables)]), 2:
        tokens = torch.randint(count, size, generator=generator).float()
        tokens.view(len(tokens), -1)[:, 0] = torch.arange(len(tokens)) % count
        if count > 2:
            yield (_padded(tokens.where(tokens != padding, count - 1 - padding), padding),)
        yield (tokens,)


def _padded(rows: Tensor, padding: int) -> Tensor:
    rows = rows.clone()
    for row, filled in zip(rows, _FILLED, strict=True):
        row[max(1, round(filled * len(row))) :] = padding
    return rows
