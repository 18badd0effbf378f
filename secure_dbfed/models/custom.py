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
    network = _instance(model, input_shape[0], objective.outputs).cpu()
    outputs = _count_outputs(network, input_shape)
    if outputs == objective.classes != objective.outputs:
        _widen_last_layer(network, objective)
        outputs = _count_outputs(network, input_shape)
    if outputs != objective.outputs:
        raise InputError(
            f"The model gives {outputs} output(s), which does not fit {objective.classes} classes. "
            f"End it with nn.Linear(..., {objective.classes}), or pass a function "
            f"(inputs, outputs) that builds it, here with {objective.outputs} outputs."
        )
    if _ends_in_probabilities(network):
        raise InputError(
            "The model ends in a softmax or a sigmoid, and training needs raw logits. "
            "Remove that last layer."
        )
    for parameter in network.parameters():  # the fused optimiser pairs values by their memory order
        parameter.data = parameter.data.contiguous()
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise InputError("The model has no parameter that requires a gradient. Unfreeze one.")
    return network


def _instance(model: CustomModel, inputs: int, outputs: int) -> nn.Module:
    if isinstance(model, nn.Module):
        return copy.deepcopy(model)
    wanted = "model= takes an nn.Module, or a function (inputs, outputs) that returns one"
    if not callable(model):
        raise InputError(f"{wanted}, not {model!r}. Name a built-in network in the config.")
    try:
        network = model(inputs, outputs)
    except TypeError as error:
        raise InputError(f"{wanted}. Calling it failed: {error}.") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{wanted}. This one returned {type(network).__name__}.")
    return network


def _ends_in_probabilities(network: nn.Module) -> bool:
    """Only a Sequential shows its order. A log-softmax is harmless: it shifts all logits alike."""
    while isinstance(network, nn.Sequential) and len(network):
        network = network[-1]
    return isinstance(network, nn.Softmax | nn.Sigmoid)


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
    """Give every group a copy of the last layer as its slice. A group head starts at zero."""
    linear = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    if linear and (last := linear[-1]).out_features == objective.classes:
        last.weight = _repeated(last.weight, objective)
        if last.bias is not None:
            last.bias = _repeated(last.bias, objective)
        last.out_features = objective.outputs


def _repeated(parameter: Tensor, objective: Objective) -> nn.Parameter:
    head = parameter.new_zeros(objective.group_outputs, *parameter.shape[1:])
    parts = [*[parameter.detach()] * objective.slices, head]
    return nn.Parameter(torch.cat(parts), parameter.requires_grad)
