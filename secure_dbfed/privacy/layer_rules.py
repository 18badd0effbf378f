"""For each kind of layer: the rows' gradient norms, and the weighted sum of their gradients."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from secure_dbfed.privacy.clipping import finite


class Term(NamedTuple):
    parameter: Tensor
    squared_norms: Tensor  # [B]
    weighted_sum: Callable[[Tensor], Tensor]  # from one factor for each row


class Rule(NamedTuple):
    terms: Callable[[Any, Tensor, Tensor], Iterator[Term]]  # layer, inputs, output gradients
    handles: Callable[[Any], bool] = lambda layer: True


def _trains(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.requires_grad


def _squared_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows.flatten(1), dim=1).square()  # type: ignore[no-any-return]


def _from_rows(parameter: Tensor, rows: Tensor) -> Term:
    """The term for per-row gradients that are small enough to hold."""
    return Term(parameter, _squared_norms(rows), lambda factors: factors @ finite(rows).flatten(1))


def _linear(layer: nn.Linear, inputs: Tensor, gradients: Tensor) -> Iterator[Term]:
    if inputs.ndim > 2:
        inputs, gradients = inputs.flatten(1, -2), gradients.flatten(1, -2)
        if _trains(layer.weight):
            yield _from_rows(layer.weight, gradients.mT @ inputs)
        if _trains(layer.bias):
            yield _from_rows(layer.bias, gradients.sum(1))
        return
    norms, safe = _squared_norms(gradients), finite(gradients)
    if _trains(layer.weight):  # a row's gradient is an outer product, so the norms multiply
        yield Term(
            layer.weight,
            norms * _squared_norms(inputs),
            lambda factors: (safe * factors[:, None]).T @ finite(inputs),
        )
    if _trains(layer.bias):
        yield Term(layer.bias, norms, lambda factors: factors @ safe)


RULES: dict[type[nn.Module], Rule] = {nn.Linear: Rule(_linear)}
