"""Book-keeping for a plain stack of dense layers, with the backward pass written out.

Such a network is so quick that hooks and autograd's graph would be most of its step.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from secure_dbfed.clipping.contract import (
    LossesWithGradients,
    RowLosses,
    by_owner,
    cleaner,
    clip_factors,
    row_squares,
)
from secure_dbfed.clipping.precision import full_precision
from secure_dbfed.clipping.sparse import SparseRows, outer_sum, outer_sums

_Layers = list[tuple[Tensor, Tensor]]  # each weight with its bias
Factors = list[tuple[Tensor, Tensor | SparseRows]]  # each layer's clipped gradients and inputs


class DenseClipper:
    """For a network and rows of which `is_dense_stack` holds."""

    name = "book-keeping"

    def __init__(self, network: nn.Module) -> None:
        self._preparation, stack = _split(network)
        self._layers = [tuple(layer.parameters()) for layer in stack[::2]]
        self.values_per_row = sum(sum(weight.shape) for weight, _ in self._layers)
        self.takes_sparse_rows = self._layers[0][0].is_cpu and all(
            type(step) is nn.Flatten and step.start_dim == 1 and not _is_altered(step)
            for step in self._preparation
        )

    def clipped_sum(
        self,
        inputs: Tensor | SparseRows,
        losses: RowLosses,
        clip_norm: float,
        owners: Tensor | None = None,
    ) -> list[Tensor]:
        with full_precision(self._layers[0][0].device):
            layers = self._clipped(inputs, losses, clip_norm, owners)
            return self._as_sent([one for g, x in layers for one in (outer_sum(g, x), g.sum(0))])

    def clipped_sums(
        self,
        inputs: Tensor | SparseRows,
        losses: RowLosses,
        clip_norm: float,
        owners: Tensor | None,
        sizes: list[int],
    ) -> list[Tensor]:
        """As `clipped_sum`, with a first axis for sites whose rows follow each other."""
        sums = []
        with full_precision(self._layers[0][0].device):
            for gradients, seen in self._clipped(inputs, losses, clip_norm, owners):
                biases = torch.stack([own.sum(0) for own in gradients.split(sizes)])
                sums += [outer_sums(gradients, seen, sizes), biases]
        return self._as_sent(sums)

    def _as_sent(self, sums: list[Tensor]) -> list[Tensor]:
        return sums

    def _clipped(
        self,
        inputs: Tensor | SparseRows,
        losses: RowLosses,
        clip_norm: float,
        owners: Tensor | None,
    ) -> Factors:
        layers = [(weight.detach(), bias.detach()) for weight, bias in self._layers]
        seen, logits = self._forward(layers, inputs)
        gradients = _backward(layers, seen, logit_gradients(losses, logits))
        # A row's gradient is an outer product, so the norms multiply. The bias sees an input of 1.
        squared_norms = gradients[0].new_zeros(gradients[0].shape[0])
        for values, gradient in zip(seen, gradients, strict=True):
            squared_norms.addcmul_(row_squares(gradient), row_squares(values, plus=1.0))
        squared_norms = by_owner(squared_norms, owners)
        factors, clean = clip_factors(squared_norms, clip_norm).unsqueeze(1), cleaner(squared_norms)
        cleaned: list[Tensor | SparseRows] = [*map(clean, seen)]
        if isinstance(inputs, SparseRows):
            cleaned[0] = inputs._replace(values=clean(inputs.values))
        return [(clean(one) * factors, own) for one, own in zip(gradients, cleaned, strict=True)]

    def _forward(self, layers: _Layers, inputs: Tensor | SparseRows) -> tuple[list[Tensor], Tensor]:
        """Each layer's inputs, and the logits. Of sparse rows, only the values are listed."""
        if isinstance(inputs, SparseRows):
            seen, values = [inputs.values], inputs.linear(*layers[0])
        else:
            values = inputs.detach()
            for step in self._preparation:
                values = step(values)
            seen, values = [values], functional.linear(values, *layers[0])
        for weight, bias in layers[1:]:
            seen.append(values.relu_())
            values = functional.linear(values, weight, bias)
        return seen, values


def logit_gradients(losses: RowLosses, logits: Tensor) -> Tensor:
    if isinstance(losses, LossesWithGradients):
        return losses.gradients(logits)
    return torch.autograd.grad(losses(logits.requires_grad_()).sum(), logits)[0]


def _backward(layers: _Layers, seen: list[Tensor], gradient: Tensor) -> list[Tensor]:
    """Each layer's output gradients."""
    gradients = [gradient]
    for (weight, _), rectified in zip(layers[:0:-1], seen[:0:-1], strict=True):
        gradients.insert(0, torch.mm(gradients[0], weight).mul_(rectified.sign()))
    return gradients


def is_dense_stack(network: nn.Module, rows: Tensor) -> bool:
    """Steps without weights, then Linear layers with ReLU between them, all of which train."""
    if type(network) is not nn.Sequential:
        return False
    preparation, stack = _split(network)
    kinds = [nn.Linear, nn.ReLU] * (len(stack) // 2) + [nn.Linear]
    if [type(layer) for layer in stack] != kinds or any(map(_is_altered, (network, *stack))):
        return False
    names = [[name for name, _ in layer.named_parameters()] for layer in stack[::2]]
    parameters = list(network.parameters())  # lists a shared one once
    with torch.no_grad():
        prepared = nn.Sequential(*preparation)(rows.clone())
    return (
        all(own == ["weight", "bias"] for own in names)
        and len(parameters) == 2 * len(names)
        and all(parameter.requires_grad for parameter in parameters)
        and prepared.ndim == 2
    )


def _split(network: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """Before the first layer with weights, and from it on."""
    assert isinstance(network, nn.Sequential)
    steps = list(network)
    first = next((i for i, step in enumerate(steps) if list(step.parameters())), len(steps))
    return steps[:first], steps[first:]


def _is_altered(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks
    return any(
        (*hooks, module._backward_hooks, module._backward_pre_hooks, "forward" in vars(module))
    )
