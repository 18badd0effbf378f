"""For each kind of layer: the rows' gradient norms, and the weighted sum of their gradients."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from secure_dbfed.privacy.clipping import finite

_ROUNDING = 1e-6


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


def _gram_is_cheaper(positions: int, inputs: int, outputs: int) -> bool:
    """Two Gram matrices and one more product, against forming each row's gradient."""
    return positions * (inputs + outputs) < inputs * outputs


def _over_positions(weight: Tensor, inputs: Tensor, gradients: Tensor) -> Term:
    """A weight that is applied at many positions: inputs [B, T, in], gradients [B, T, out]."""
    if not _gram_is_cheaper(inputs.shape[1], inputs.shape[2], gradients.shape[2]):
        return _from_rows(weight, gradients.mT @ inputs)
    products = (inputs @ inputs.mT) * (gradients @ gradients.mT)
    # These terms can cancel. The margin keeps rounding from understating a norm.
    norms = products.sum((1, 2)).clamp(min=0) + _ROUNDING * products.abs().sum((1, 2))

    def weighted_sum(factors: Tensor) -> Tensor:
        scaled = finite(gradients) * factors[:, None, None]
        return scaled.flatten(0, 1).T @ finite(inputs).flatten(0, 1)

    return Term(weight, norms, weighted_sum)


def _linear(layer: nn.Linear, inputs: Tensor, gradients: Tensor) -> Iterator[Term]:
    if inputs.ndim > 2:
        inputs, gradients = inputs.flatten(1, -2), gradients.flatten(1, -2)
        if _trains(layer.weight):
            yield _over_positions(layer.weight, inputs, gradients)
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


def _patches(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    """What the kernel sees at each position, as a view: [B, H, W, channels, kH, kW]."""
    high, wide = map(int, layer.padding)
    patches = functional.pad(inputs, (wide, wide, high, high))
    for axis, kernel, stride, dilation in zip(
        (2, 3), layer.kernel_size, layer.stride, layer.dilation, strict=True
    ):
        patches = patches.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
    return patches.permute(0, 2, 3, 1, 4, 5)


def _convolution(layer: nn.Conv2d, inputs: Tensor, gradients: Tensor) -> Iterator[Term]:
    rows, outputs, height, width = gradients.shape
    positions, per_output = height * width, layer.weight[0].numel()
    if _trains(layer.weight):
        if layer.groups == 1 and _gram_is_cheaper(positions, per_output, outputs):
            patches = _patches(layer, inputs).reshape(rows, positions, per_output)
            yield _over_positions(layer.weight, patches, gradients.flatten(2).mT)
        else:  # with each row as a group of its own, one call gives all the rows' gradients
            per_row = conv2d_weight(
                inputs.reshape(1, -1, *inputs.shape[2:]),
                (rows * outputs, *layer.weight.shape[1:]),
                gradients.reshape(1, -1, height, width),
                layer.stride,
                layer.padding,
                layer.dilation,
                rows * layer.groups,
            )
            yield _from_rows(layer.weight, per_row.reshape(rows, -1))
    if layer.bias is not None and _trains(layer.bias):
        yield _from_rows(layer.bias, gradients.sum((2, 3)))


def _group_norm(layer: nn.GroupNorm, inputs: Tensor, gradients: Tensor) -> Iterator[Term]:
    def by_channel(values: Tensor) -> Tensor:
        return values.sum(tuple(range(2, values.ndim))) if values.ndim > 2 else values

    if _trains(layer.weight):
        normalised = functional.group_norm(inputs, layer.num_groups, eps=layer.eps)
        yield _from_rows(layer.weight, by_channel(normalised.mul_(gradients)))
    if _trains(layer.bias):
        yield _from_rows(layer.bias, by_channel(gradients))


def _has_zero_padding(layer: nn.Conv2d) -> bool:
    return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


RULES: dict[type[nn.Module], Rule] = {
    nn.Linear: Rule(_linear),
    nn.Conv2d: Rule(_convolution, _has_zero_padding),
    nn.GroupNorm: Rule(_group_norm),
}
