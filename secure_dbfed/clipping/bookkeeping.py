"""Per-row clipping in a single backward pass (Bu et al., 2023, "book-keeping").

The pass yields each layer's output gradients. With the layer's inputs they give every row's
gradient norm, and then the clipped sum, mostly without forming any row's gradient.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from secure_dbfed.clipping.contract import (
    RowLosses,
    UnsupportedNetworkError,
    by_owner,
    cleaner,
    clip_factors,
    described,
    trainable,
)
from secure_dbfed.clipping.copies import NetworkCopy
from secure_dbfed.clipping.layer_rules import RULES, Term
from secure_dbfed.clipping.precision import full_precision
from secure_dbfed.clipping.randomness import own_randomness
from secure_dbfed.clipping.row_axes import RowAxis, row_axis
from secure_dbfed.clipping.sorting import OrderCheck

_Hook = Callable[[nn.Module, tuple[Any, ...], Tensor], Tensor | None]


class _Call(NamedTuple):
    layer: nn.Module
    inputs: Tensor
    version: int
    output_shape: torch.Size
    edge: GradientEdge  # it still means this output after a later in-place ReLU


class BookkeepingClipper:
    name = "book-keeping"
    checks_order = False

    def __init__(self, network: nn.Module) -> None:
        self._copy, self._parameters = NetworkCopy(network), trainable(network)
        self._names: dict[nn.Module, str] = {}
        self._axes: dict[nn.Module, RowAxis] | None = None
        self.values_per_row = 1  # known after the first batch
        owners: dict[Tensor, str] = {}
        for name, layer in self._copy.network.named_modules():
            own = {n: p for n, p in layer.named_parameters(recurse=False) if p.requires_grad}
            if not own:
                continue
            self._names[layer] = what = described(name, layer)
            # The exact type: a subclass or a hook may compute something else.
            plain = own.keys() <= {"weight", "bias"} and not layer._forward_hooks
            if type(layer) not in RULES or not plain:
                raise UnsupportedNetworkError(f"{what} has no book-keeping rule")
            for parameter in own.values():
                if parameter in owners:
                    raise UnsupportedNetworkError(f"{what} and {owners[parameter]} share a weight")
                owners[parameter] = what

    def clipped_sum(
        self, inputs: Tensor, losses: RowLosses, clip_norm: float, owners: Tensor | None = None
    ) -> list[Tensor]:
        with full_precision(inputs.device):
            check = self.checks_order and OrderCheck(
                lambda scaled: self._norms(inputs, scaled)[0], losses, inputs
            )
            squared_norms, terms = self._norms(inputs, losses)
            if check:
                check.require(squared_norms)
            squared_norms = by_owner(squared_norms, owners)
            factors, clean = clip_factors(squared_norms, clip_norm), cleaner(squared_norms)
            return [
                terms[p].weighted_sum(factors, clean).reshape_as(p)
                if p in terms
                else torch.zeros_like(p)
                for p in self._parameters
            ]

    def _norms(self, inputs: Tensor, losses: RowLosses) -> tuple[Tensor, dict[Tensor, Term]]:
        terms: dict[Tensor, Term] = {term.parameter: term for term in self._terms(inputs, losses)}
        if not terms:
            raise UnsupportedNetworkError("no trainable layer reaches the output")
        return reduce(torch.add, (term.squared_norms for term in terms.values())), terms

    def _terms(self, inputs: Tensor, losses: RowLosses) -> Iterator[Term]:
        if self._axes is None:
            self._axes = self._find_axes(inputs[:1])
        axes, rows = self._axes, len(inputs)
        calls: list[_Call] = []

        def record(layer: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor | None:
            if not output.requires_grad:
                return None
            if len(arguments) != 1 or layer not in axes or not axes[layer].fits(output, rows):
                raise self._unsupported(layer, "is not called on one batch of rows")
            if output.dtype != layer.weight.dtype:
                raise self._unsupported(layer, "runs in reduced precision")
            seen, output = axes[layer].for_each_row(arguments[0].detach(), output, rows)
            # A change in place rewrites the history of a view, and not that of its base.
            base: Any = output._base if axes[layer].shared is None else None
            edge = get_gradient_edge(base if _is_reshaped(output, base) else output)
            calls.append(_Call(layer, seen, seen._version, output.shape, edge))
            return output

        loss = losses(self._run(inputs, record)).sum()
        if changed := [call.layer for call in calls if call.inputs._version != call.version]:
            raise self._unsupported(changed[0], "has its input changed in place")
        gradients = torch.autograd.grad(loss, [call.edge for call in calls], allow_unused=True)
        by_layer = defaultdict(list)
        for call, gradient in zip(calls, gradients, strict=True):
            if gradient is not None:
                by_layer[call.layer].append((call.inputs, gradient.reshape(call.output_shape)))
        for layer, pairs in by_layer.items():
            yield from RULES[type(layer)].terms(layer, *self._joined(layer, pairs, rows))

    def _joined(
        self, layer: nn.Module, calls: list[tuple[Tensor, Tensor]], rows: int
    ) -> list[Tensor]:
        """The inputs and output gradients of all calls, in the shape that the rule takes."""
        assert self._axes is not None
        axis, features = self._axes[layer], RULES[type(layer)].feature_axes
        if features is None:
            if len(calls) > 1 or axis != RowAxis(0):
                raise self._unsupported(layer, "is not called once, with rows on its first axis")
            return list(calls[0])
        joined = []
        for parts, count in zip(zip(*calls, strict=True), features(layer), strict=True):
            if any(axis.axis >= part.ndim - count for part in parts):
                raise self._unsupported(layer, "takes the rows for features")
            each = [axis.by_position(part, rows, count) for part in parts]
            joined.append(each[0] if len(each) == 1 else torch.cat(each, 1))
        return joined

    def _find_axes(self, row: Tensor) -> dict[nn.Module, RowAxis]:
        """Once and for all. Judged by one batch, a sequence of its length would pass for it."""
        shapes: list[dict[nn.Module, list[torch.Size]]] = []

        def record(layer: nn.Module, _: tuple[Any, ...], output: Tensor) -> None:
            shapes[-1].setdefault(layer, []).append(output.shape)

        with own_randomness(), torch.no_grad():
            for count in 2, 3:
                shapes.append({})
                self._run(torch.cat([row] * count), record)
        two, three = shapes
        self.values_per_row = 2 * sum(shape.numel() for own in two.values() for shape in own)
        if idle := [layer for layer in self._names if layer not in two]:
            raise self._unsupported(idle[0], "is not called")  # but it may be, for other rows
        axes = {}
        for layer, own in two.items():
            found = set(map(row_axis, own, three.get(layer, ())))
            if len(found) != 1 or (axis := found.pop()) is None:
                raise self._unsupported(layer, "has no axis for the rows")
            axes[layer] = axis
        return axes

    def _run(self, inputs: Tensor, hook: _Hook) -> Tensor:
        hooks = [layer.register_forward_hook(hook) for layer in self._names]
        try:
            logits: Tensor = self._copy.ready()(inputs)
            return logits
        finally:
            for one in hooks:
                one.remove()

    def _unsupported(self, layer: nn.Module, fault: str) -> UnsupportedNetworkError:
        return UnsupportedNetworkError(f"{self._names[layer]} {fault}")


def _is_reshaped(view: Tensor, base: Any) -> bool:
    if base is None or base.numel() != view.numel():
        return False
    return bool(base.is_contiguous()) and view.is_contiguous()
