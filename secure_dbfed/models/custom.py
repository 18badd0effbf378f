"""The user's own network, fitted to the head that a method needs."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from secure_dbfed.clipping.copies import copy_of
from secure_dbfed.errors import InputError
from secure_dbfed.models.heads import widened
from secure_dbfed.models.made_up import FAILURES, made_up_rows
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.tokens import feed_integers, tables_of

# A network, or a function from the size of a row's first axis and the number of outputs to one.
CustomModel = nn.Module | Callable[[int, int], nn.Module]


def adopt(model: CustomModel, input_shape: tuple[int, ...], objective: Objective) -> nn.Module:
    """A copy of `model` with `objective.outputs` outputs. The user's own is left as it is."""
    network = _instance(model, input_shape[0], objective.outputs).cpu()
    if any(hasattr(layer, "autograd_grad_sample_hooks") for layer in network.modules()):
        raise InputError(
            "The model is wrapped by Opacus. Pass model.to_standard_module(), and ask for privacy "
            "with dp_epsilon."
        )
    if _ends_in_probabilities(network):
        raise InputError(
            "The model ends in a softmax or a sigmoid, and training needs raw logits. "
            "Remove that last layer."
        )
    rows = _accepted_rows(network.eval(), input_shape)
    with torch.no_grad():
        logits = network(rows.clone())
    if not isinstance(logits, Tensor) or logits.ndim not in (1, 2) or len(logits) != len(rows):
        raise InputError("The model must return one tensor of logits, [rows, outputs].")
    if logits.shape[1:] != (objective.outputs,):
        wider = widened(network, rows, objective)
        if wider is None:
            raise InputError(_misfit(logits[0].numel(), objective))
        network = wider
    for table in tables_of(network).values():  # sums and noise are dense in any case
        table.sparse = False
    for parameter in network.parameters():  # the fused optimiser pairs values by their memory order
        parameter.data = parameter.data.contiguous()
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise InputError("The model has no parameter that requires a gradient. Unfreeze one.")
    return network


def _instance(model: CustomModel, inputs: int, outputs: int) -> nn.Module:
    if isinstance(model, nn.Module):
        return copy_of(model)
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


def _accepted_rows(network: nn.Module, shape: tuple[int, ...]) -> Tensor:
    """Running the network also builds its lazy layers. One that needs integers is fed them."""
    failures: list[BaseException] = []
    for as_integers in False, True:
        if as_integers:
            feed_integers(network)
        try:
            return made_up_rows(network, shape)
        except InputError as error:
            failures.append(error.__cause__ or error)
        try:  # enough to find the head, though not to check the network for privacy
            with torch.no_grad():
                network(torch.zeros(2, *shape))
            return torch.zeros(2, *shape)
        except FAILURES:
            continue
    failure = failures[bool(tables_of(network))]
    raise InputError(
        f"The model cannot take rows of shape {shape}, as float32 or as integers: {failure}. For a "
        "table, start it with nn.LazyLinear, or pass a function (inputs, outputs) that builds it."
    ) from failure


def _misfit(outputs: int, objective: Objective) -> str:
    build = f"a function (inputs, outputs) that builds it, here with {objective.outputs} outputs"
    if outputs != objective.classes:
        return (
            f"The model gives {outputs} output(s), which does not fit {objective.classes} classes. "
            f"End it with nn.Linear(..., {objective.classes}) and no sigmoid, or pass {build}."
        )
    return (
        f"This run needs {objective.outputs} outputs for its groups, and the model's {outputs} are "
        f"not those of a plain Linear or Conv layer that could be repeated. Pass {build}."
    )
