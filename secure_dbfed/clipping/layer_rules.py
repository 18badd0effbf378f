"""For each kind of layer: the rows' gradient norms, and the weighted sum of their gradients."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from secure_dbfed.clipping.contract import Clean, row_squares
from secure_dbfed.clipping.gram import squared_norms_by_gram

_FEW_POSITIONS = 256  # up to here, products of patches beat a CPU's grouped convolution
_COLOURS, _FEW_PIXELS = 3, 4096  # and up to here, for the layer that takes an image
_MOST_IN_PATCHES = 2**27  # values at once


class Term(NamedTuple):
    parameter: Tensor
    squared_norms: Tensor  # [B]
    weighted_sum: Callable[[Tensor, Clean], Tensor]  # from one factor for each row


class LayerRule(NamedTuple):
    """A layer that works on each position alike says how many last axes of its input and of its
    output are features. Its tensors then come as [B, positions, *features], from all its calls.
    """

    terms: Callable[[Any, Tensor, Tensor], Iterator[Term]]  # layer, inputs, output gradients
    feature_axes: Callable[[Any], tuple[int, int]] | None = None


RULES: dict[type[nn.Module], LayerRule] = {}


def _rule(
    *kinds: type[nn.Module], feature_axes: Callable[[Any], tuple[int, int]] | None = None
) -> Callable[[Callable[[Any, Tensor, Tensor], Iterator[Term]]], None]:
    return lambda terms: RULES.update(dict.fromkeys(kinds, LayerRule(terms, feature_axes)))


def _trains(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.requires_grad


def _from_rows(parameter: Tensor, rows: Tensor) -> Term:
    """The term for per-row gradients that are small enough to hold."""
    rows = rows.flatten(1)
    return Term(parameter, row_squares(rows), lambda factors, clean: factors @ clean(rows))


def _gram_is_cheaper(positions: int, inputs: int, outputs: int) -> bool:
    """Two Gram matrices in float64 and one more product, against forming each row's gradient."""
    return 2 * positions * (inputs + outputs) < inputs * outputs


def _over_positions(weight: Tensor, inputs: Tensor, gradients: Tensor) -> Term:
    """A weight that is applied at many positions: inputs [B, T, in], gradients [B, T, out]."""
    if not _gram_is_cheaper(inputs.shape[1], inputs.shape[2], gradients.shape[2]):
        return _from_rows(weight, gradients.mT @ inputs)

    def weighted_sum(factors: Tensor, clean: Clean) -> Tensor:
        scaled = clean(gradients) * factors[:, None, None]
        return scaled.flatten(0, 1).T @ clean(inputs).flatten(0, 1)

    return Term(weight, squared_norms_by_gram(inputs, gradients), weighted_sum)


@_rule(nn.Linear, feature_axes=lambda _: (1, 1))
def _linear(layer: nn.Linear, inputs: Tensor, gradients: Tensor) -> Iterator[Term]:
    if inputs.shape[1] > 1:
        if _trains(layer.weight):
            yield _over_positions(layer.weight, inputs, gradients)
        if _trains(layer.bias):
            yield _from_rows(layer.bias, gradients.sum(1))
        return
    inputs, gradients = inputs[:, 0], gradients[:, 0]
    norms = row_squares(gradients)
    if _trains(layer.weight):  # a row's gradient is an outer product, so the norms multiply
        yield Term(
            layer.weight,
            norms * row_squares(inputs),
            lambda factors, clean: (clean(gradients).T * factors) @ clean(inputs),
        )
    if _trains(layer.bias):
        yield Term(layer.bias, norms, lambda factors, clean: factors @ clean(gradients))


@_rule(nn.Embedding, feature_axes=lambda _: (0, 1))
def _embedding(layer: nn.Embedding, tokens: Tensor, gradients: Tensor) -> Iterator[Term]:
    """A row's gradient has one line for each distinct token, in which its repeats add up."""
    rows, positions = tokens.shape
    tokens = tokens.long().contiguous()
    if layer.padding_idx is not None:
        gradients = gradients.masked_fill((tokens == layer.padding_idx)[..., None], 0)
    ordered = tokens.sort(1).values
    starts = torch.arange(0, rows * positions, positions, device=tokens.device)
    first = (torch.searchsorted(ordered, tokens) + starts[:, None]).flatten()
    lines = gradients.new_zeros(rows * positions, layer.embedding_dim)
    lines = lines.index_add_(0, first, gradients.flatten(0, 1)).view(rows, -1)

    def weighted_sum(factors: Tensor, clean: Clean) -> Tensor:
        scaled = (clean(lines) * factors[:, None]).view(rows * positions, -1)
        return torch.zeros_like(layer.weight).index_add_(0, ordered.flatten(), scaled)

    yield Term(layer.weight, row_squares(lines), weighted_sum)


@_rule(nn.LayerNorm, nn.RMSNorm, feature_axes=lambda layer: (len(layer.normalized_shape),) * 2)
def _layer_norm(layer: Any, inputs: Tensor, gradients: Tensor) -> Iterator[Term]:
    normalise = functional.layer_norm if type(layer) is nn.LayerNorm else functional.rms_norm
    if _trains(layer.weight):
        normalised = normalise(inputs, layer.normalized_shape, eps=layer.eps)
        yield _from_rows(layer.weight, normalised.mul_(gradients).sum(1))
    if _trains(getattr(layer, "bias", None)):
        yield _from_rows(layer.bias, gradients.sum(1))


class _Window(NamedTuple):
    """How a kernel moves, by height and width. A sequence is an image of height 1."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]


def _patches(window: _Window, inputs: Tensor) -> Tensor:
    """What the kernel sees at each position: [B, positions, kH·kW·channels].

    The copy moves long runs of memory: the channels, or where they are few, the image's lines.
    """
    (high, wide), by_lines = window.padding, inputs.shape[1] <= _COLOURS
    if by_lines:
        patches = functional.pad(inputs, (wide, wide, high, high)).contiguous().permute(0, 2, 3, 1)
    else:
        patches = functional.pad(inputs.permute(0, 2, 3, 1), (0, 0, wide, wide, high, high))
        patches = patches.contiguous()
    for axis, kernel, stride, dilation in zip((1, 2), *window[:3], strict=True):
        patches = patches.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
    if by_lines:
        return patches.permute(0, 4, 5, 3, 1, 2).contiguous().flatten(4).flatten(1, 3).mT
    return patches.permute(0, 1, 2, 4, 5, 3).flatten(3).flatten(1, 2)


def _over_patches(weight: Tensor, window: _Window, inputs: Tensor, gradients: Tensor) -> Term:
    gradients, per_output = gradients.flatten(2), weight[0].numel()
    _, outputs, positions = gradients.shape
    size = max(1, _MOST_IN_PATCHES // (positions * per_output))
    if size >= len(inputs) or _gram_is_cheaper(positions, per_output, outputs):
        term = _over_positions(weight, _patches(window, inputs), gradients.mT)
    else:  # the patches of large images take far more memory than the rows' gradients
        parts = zip(gradients.split(size), inputs.split(size), strict=True)
        term = _from_rows(weight, torch.cat([own @ _patches(window, seen) for own, seen in parts]))

    def weighted_sum(factors: Tensor, clean: Clean) -> Tensor:
        channels_last = term.weighted_sum(factors, clean)
        return channels_last.view(len(weight), *window.size, -1).permute(0, 3, 1, 2)

    return term._replace(weighted_sum=weighted_sum)


@_rule(nn.Conv1d, nn.Conv2d)
def _convolution(layer: Any, inputs: Tensor, gradients: Tensor) -> Iterator[Term]:
    padding = layer.padding
    if layer.padding_mode != "zeros" or isinstance(padding, str):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        inputs = functional.pad(inputs, layer._reversed_padding_repeated_twice, mode)
        padding = (0,) * len(layer.kernel_size)
    window = _Window(layer.kernel_size, layer.stride, layer.dilation, padding)
    if type(layer) is nn.Conv1d:
        window = _Window(*((one, *own) for one, own in zip((1, 1, 1, 0), window, strict=True)))
        inputs, gradients = inputs[:, :, None], gradients[:, :, None]
    rows, outputs, height, width = gradients.shape
    positions, per_output = height * width, layer.weight[0].numel()
    if _trains(layer.weight):
        most = _FEW_PIXELS if inputs.shape[1] <= _COLOURS else _FEW_POSITIONS
        few = positions <= most or _gram_is_cheaper(positions, per_output, outputs)
        # A GPU is slow with as many groups as a batch has rows.
        if layer.groups == 1 and (few or not inputs.is_cpu):
            yield _over_patches(layer.weight, window, inputs, gradients)
        else:  # with each row as a group of its own, one call gives all the rows' gradients
            per_row = conv2d_weight(
                inputs.reshape(1, -1, *inputs.shape[2:]),
                (rows * outputs, layer.weight.shape[1], *window.size),
                gradients.reshape(1, -1, height, width),
                window.stride,
                window.padding,
                window.dilation,
                rows * layer.groups,
            )
            yield _from_rows(layer.weight, per_row.reshape(rows, -1))
    if _trains(layer.bias):
        yield _from_rows(layer.bias, gradients.sum((2, 3)))


@_rule(nn.GroupNorm)
def _group_norm(layer: nn.GroupNorm, inputs: Tensor, gradients: Tensor) -> Iterator[Term]:
    def by_channel(values: Tensor) -> Tensor:
        return values.sum(tuple(range(2, values.ndim))) if values.ndim > 2 else values

    if _trains(layer.weight):
        normalised = functional.group_norm(inputs, layer.num_groups, eps=layer.eps)
        yield _from_rows(layer.weight, by_channel(normalised.mul_(gradients)))
    if _trains(layer.bias):
        yield _from_rows(layer.bias, by_channel(gradients))
