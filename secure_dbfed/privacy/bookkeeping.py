"""Per-row clipping in a single backward pass (Bu et al., 2023, "book-keeping").

The pass yields each layer's output gradients. With the layer's inputs they give every row's
gradient norm, and then the clipped sum, mostly without forming any row's gradient.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from secure_dbfed.privacy.clipping import (
    RowLosses,
    by_owner,
    cleaner,
    clip_factors,
    full_precision,
    trainable,
)
from secure_dbfed.privacy.layer_rules import RULES, Term


class UnsupportedNetworkError(Exception):
    """The network needs Opacus' general path. The message says why."""


class BookkeepingClipper:
    name = "book-keeping"

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._parameters = trainable(network)
        self._layers: list[nn.Module] = []
        owned: list[int] = []
        for name, layer in network.named_modules():
            own = {n: p for n, p in layer.named_parameters(recurse=False) if p.requires_grad}
            if not own:
                continue
            # The exact type: a subclass or a hook may compute something else.
            rule = RULES.get(type(layer))
            plain = own.keys() <= {"weight", "bias"} and not layer._forward_hooks
            if rule is None or not plain or not rule.handles(layer):
                raise UnsupportedNetworkError(f"{name or 'it'} is a {type(layer).__name__}")
            self._layers.append(layer)
            owned += map(id, own.values())
        if len(owned) != len(set(owned)):
            raise UnsupportedNetworkError("two layers share a weight")

    def clipped_sum(
        self, inputs: Tensor, losses: RowLosses, clip_norm: float, owners: Tensor | None = None
    ) -> list[Tensor]:
        with full_precision(inputs.device):
            terms = self._terms(inputs, losses)
            squared_norms = reduce(torch.add, (term.squared_norms for term in terms.values()))
            squared_norms = by_owner(squared_norms, owners)
            factors, clean = clip_factors(squared_norms, clip_norm), cleaner(squared_norms)
            return [
                terms[id(p)].weighted_sum(factors, clean).reshape_as(p) for p in self._parameters
            ]

    def _terms(self, inputs: Tensor, losses: RowLosses) -> dict[int, Term]:
        """By the `id` of each parameter."""
        calls: dict[nn.Module, tuple[Tensor, int, GradientEdge]] = {}

        def record(layer: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> None:
            if layer in calls:
                raise UnsupportedNetworkError(f"a {type(layer).__name__} is called twice")
            if len(arguments) != 1 or output.ndim < 2 or output.shape[0] != inputs.shape[0]:
                raise UnsupportedNetworkError("a layer is not called on one batch of rows")
            if output.dtype != layer.weight.dtype:
                raise UnsupportedNetworkError("a layer runs in reduced precision")
            # The edge still means this output after a later in-place ReLU.
            calls[layer] = arguments[0].detach(), arguments[0]._version, get_gradient_edge(output)

        hooks = [layer.register_forward_hook(record) for layer in self._layers]
        try:
            loss = losses(self._network(inputs)).sum()
        finally:
            for hook in hooks:
                hook.remove()
        if len(calls) != len(self._layers):
            raise UnsupportedNetworkError("a layer is never called")
        if any(seen._version != version for seen, version, _ in calls.values()):
            raise UnsupportedNetworkError("a layer's input is changed in place")
        gradients = torch.autograd.grad(loss, [edge for _, _, edge in calls.values()])
        return {
            id(term.parameter): term
            for (layer, (seen, _, _)), gradient in zip(calls.items(), gradients, strict=True)
            for term in RULES[type(layer)].terms(layer, seen, gradient)
        }
