"""The user's own network, fitted to the head that a method needs."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from secure_dbfed.errors import InputError
from secure_dbfed.models.objective import Objective

# A network, or a function from the size of a row's first axis and the number of outputs to one.
CustomModel = nn.Module | Callable[[int, int], nn.Module]


def adopt(model: CustomModel, input_shape: tuple[int, ...], objective: Objective) -> nn.Module:
    """A copy of `model` with `objective.outputs` outputs. The user's own is left as it is."""
    if isinstance(model, nn.Module):
        network = copy.deepcopy(model).cpu()
    else:
        network = model(input_shape[0], objective.outputs)
    outputs = _count_outputs(network, input_shape)
    if outputs == objective.classes != objective.outputs:
        _widen_last_layer(network, objective)
        outputs = _count_outputs(network, input_shape)
    if outputs != objective.outputs:
        raise InputError(
            f"The model gives {outputs} outputs, and this run needs {objective.outputs}. End it "
            f"with nn.Linear(..., {objective.classes}), one logit for each class, or pass a "
            "function (inputs, outputs) that builds it."
        )
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise InputError("The model has no parameter that requires a gradient.")
    return network


def _count_outputs(network: nn.Module, input_shape: tuple[int, ...]) -> int:
    try:
        with torch.no_grad():
            logits = network.eval()(torch.zeros(2, *input_shape))  # also builds lazy layers
    except (RuntimeError, ValueError, TypeError) as error:
        raise InputError(
            f"The model cannot take float32 rows of shape {input_shape}: {error}. For a table, "
            "start it with nn.LazyLinear, or pass a function (inputs, outputs) that builds it."
        ) from error
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != 2:
        raise InputError("The model must return one tensor of logits, [rows, outputs].")
    return logits.shape[1]


def _widen_last_layer(network: nn.Module, objective: Objective) -> None:
    """Give every group a copy of the last layer as its slice."""
    linear = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    if linear and (last := linear[-1]).out_features == objective.classes:
        last.weight = nn.Parameter(last.weight.detach().repeat(objective.slices, 1))
        if last.bias is not None:
            last.bias = nn.Parameter(last.bias.detach().repeat(objective.slices))
        last.out_features = objective.outputs
