"""For each kind of layer: the rows' gradient norms, and the weighted sum of their gradients."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from secure_dbfed.privacy.clipping import Clean, row_squares

_ROUNDING = 1e-6
_GRAM_VALUES_AT_ONCE = 2**17  # in float64, this many stay in a core's cache
_FEW_POSITIONS = 256  # up to here, products of patches beat a grouped convolution


class Term(NamedTuple):
    parameter: Tensor
    squared_norms: Tensor  # [B]
    weighted_sum: Callable[[Tensor, Clean], Tensor]  # from one factor for each row


class LayerRule(NamedTuple):
    terms: Callable[[Any, Tensor, Tensor], Iterator[Term]]  # layer, inputs, output gradients
    handles: Callable[[Any], bool] = lambda layer: True


def _trains(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.requires_grad


def _from_rows(parameter: Tensor, rows: Tensor) -> Term:
    """The term for per-row gradients that are small enough to hold."""
    rows = rows.flatten(1)
    return Term(parameter, row_squares(rows), lambda factors, clean: factors @ clean(rows))


def _gram_is_cheaper(positions: int, inputs: int, outputs: int) -> bool:
    """Two Gram matrices and one more product, against forming each row's gradient."""
    return positions * (inputs + outputs) < inputs * outputs


def _gram(values: Tensor) -> Tensor:
    """In float64. Positions can cancel, which leaves of a float32 norm only its rounding."""
    at_once = max(1, _GRAM_VALUES_AT_ONCE // values[0].numel()) if values.is_cpu else len(values)
    parts = (part.double() for part in values.split(at_once))
    return torch.cat([part @ part.mT for part in parts])


def _over_positions(weight: Tensor, inputs: Tensor, gradients: Tensor) -> Term:
    """A weight that is applied at many positions: inputs [B, T, in], gradients [B, T, out]."""
    if not _gram_is_cheaper(inputs.shape[1], inputs.shape[2], gradients.shape[2]):
        return _from_rows(weight, gradients.mT @ inputs)
    first, second, dtype = _gram(inputs), _gram(gradients), inputs.dtype
    # The margin is for the weighted sum's rounding. It is not finite for a row too large to scale.
    margin = (first.to(dtype) * second.to(dtype)).abs_().sum((1, 2))
    norms = (first * second).sum((1, 2)).clamp_(min=0).to(dtype).add_(margin, alpha=_ROUNDING)

    def weighted_sum(factors: Tensor, clean: Clean) -> Tensor:
        scaled = clean(gradients) * factors[:, None, None]
        return scaled.flatten(0, 1).T @ clean(inputs).flatten(0, 1)

    return Term(weight, norms, weighted_sum)


def _linear(layer: nn.Linear, inputs: Tensor, gradients: Tensor) -> Iterator[Term]:
    if inputs.ndim > 2:
        inputs, gradients = inputs.flatten(1, -2), gradients.flatten(1, -2)
        if _trains(layer.weight):
            yield _over_positions(layer.weight, inputs, gradients)
        if _trains(layer.bias):
            yield _from_rows(layer.bias, gradients.sum(1))
        return
    norms = row_squares(gradients)
    if _trains(layer.weight):  # a row's gradient is an outer product, so the norms multiply
        yield Term(
            layer.weight,
            norms * row_squares(inputs),
            lambda factors, clean: (clean(gradients).T * factors) @ clean(inputs),
        )
    if _trains(layer.bias):
        yield Term(layer.bias, norms, lambda factors, clean: factors @ clean(gradients))


def _patches(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    """What the kernel sees at each position: [B, positions, kH·kW·channels].

    With the channels last, the copy moves long runs of memory.
    """
    high, wide = map(int, layer.padding)
    patches = functional.pad(inputs.permute(0, 2, 3, 1), (0, 0, wide, wide, high, high))
    patches = patches.contiguous()
    for axis, kernel, stride, dilation in zip(
        (1, 2), layer.kernel_size, layer.stride, layer.dilation, strict=True
    ):
        patches = patches.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
    return patches.permute(0, 1, 2, 4, 5, 3).flatten(3).flatten(1, 2)


def _over_patches(layer: nn.Conv2d, inputs: Tensor, gradients: Tensor) -> Term:
    term = _over_positions(layer.weight, _patches(layer, inputs), gradients.flatten(2).mT)

    def weighted_sum(factors: Tensor, clean: Clean) -> Tensor:
        channels_last = term.weighted_sum(factors, clean)
        return channels_last.view(layer.out_channels, *layer.kernel_size, -1).permute(0, 3, 1, 2)

    return term._replace(weighted_sum=weighted_sum)


def _convolution(layer: nn.Conv2d, inputs: Tensor, gradients: Tensor) -> Iterator[Term]:
    rows, outputs, height, width = gradients.shape
    positions, per_output = height * width, layer.weight[0].numel()
    if _trains(layer.weight):
        few = positions <= _FEW_POSITIONS or _gram_is_cheaper(positions, per_output, outputs)
        if layer.groups == 1 and few:
            yield _over_patches(layer, inputs, gradients)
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


RULES: dict[type[nn.Module], LayerRule] = {
    nn.Linear: LayerRule(_linear),
    nn.Conv2d: LayerRule(_convolution, _has_zero_padding),
    nn.GroupNorm: LayerRule(_group_norm),
}
