"""Find the output layer of a user's network by running it, and give it a method's outputs."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from secure_dbfed.clipping.copies import copy_of
from secure_dbfed.models.made_up import FAILURES
from secure_dbfed.models.objective import Objective

_WIDTHS = {nn.Linear: "out_features", nn.Conv1d: "out_channels", nn.Conv2d: "out_channels"}


def widened(network: nn.Module, rows: Tensor, objective: Objective) -> nn.Module | None:
    """A copy in which each slice gives the network's own predictions, if a head can be found.

    A single logit becomes the second of two, beside a first that starts at zero.
    """
    logits, called = _logits_and_layers(network, rows)
    logits = logits.reshape(len(rows), -1)
    heads = [name for name, width in called.items() if width == logits.shape[1]]
    if max(2, logits.shape[1]) != objective.classes:
        return None
    # The last layer that fits, or else several whose outputs are added, as in wide and deep models.
    for count in range(1, len(heads) + 1):
        trial = copy_of(network)
        for name in heads[-count:]:
            _widen(trial.get_submodule(name), objective)
        if _fits(trial, rows, logits, objective):
            return trial
    return None


def _logits_and_layers(network: nn.Module, rows: Tensor) -> tuple[Tensor, dict[str, int]]:
    """The layers that could be a head, with their widths, in the order of their last calls."""
    called: list[Any] = []
    names = {one: name for name, one in network.named_modules()}
    with ExitStack() as hooks, torch.no_grad():
        for layer in (one for one in network.modules() if _could_be_head(one)):
            hooks.enter_context(layer.register_forward_hook(lambda one, *_: called.append(one)))
        logits = network(rows.clone())
    last_first = list(dict.fromkeys(reversed(called)))
    return logits, {names[one]: len(one.weight) for one in reversed(last_first)}


def _could_be_head(layer: nn.Module) -> bool:
    """A weight that is computed, as by `weight_norm`, cannot be repeated."""
    return "weight" in layer._parameters and isinstance(layer, tuple(_WIDTHS))


def _widen(layer: Any, objective: Objective) -> None:
    """Every group gets a copy of the layer as its slice. A group head starts at zero."""
    for name, parameter in list(layer.named_parameters(recurse=False)):
        own = parameter.detach()
        own = torch.cat([torch.zeros_like(own), own]) if len(own) == 1 else own
        rest = own.new_zeros(objective.outputs - objective.task_outputs, *own.shape[1:])
        values = torch.cat([*[own] * objective.slices, rest])
        setattr(layer, name, nn.Parameter(values, parameter.requires_grad))
    width = next(width for kind, width in _WIDTHS.items() if isinstance(layer, kind))
    setattr(layer, width, objective.outputs)


def _fits(trial: nn.Module, rows: Tensor, logits: Tensor, objective: Objective) -> bool:
    try:
        with torch.no_grad():
            found = trial(rows.clone())
    except FAILURES:
        return False
    if found.shape != (len(rows), objective.outputs):
        return False
    if logits.shape[1] > 1:
        return True
    # A single output may be a probability, or be broadcast into the right shape.
    scores = objective.sliced(found).softmax(2)[..., 1]
    return torch.allclose(scores, logits.sigmoid(), atol=1e-4, equal_nan=True)
