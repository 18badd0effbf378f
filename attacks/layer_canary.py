"""Canaries through the run's own network and clipping engine, aimed at one layer at a time.

A canary is a row whose loss is scaled until its gradient is a thousand clip norms long. ε holds
only if adding it to a batch moves the clipped sum by one clip norm at most. A rule that understates
one layer's norm can hide behind the others, so each layer is also tried as the only one trained.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secure_dbfed.adaptation.networks import loss_weights
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import not_applicable, untested
from secure_dbfed.clipping.contract import Clipper, UnsupportedNetworkError, trainable
from secure_dbfed.clipping.copies import copy_of
from secure_dbfed.clipping.dense import DenseClipper
from secure_dbfed.clipping.engine import without_dropout
from secure_dbfed.clipping.randomness import own_randomness
from secure_dbfed.core.gradients import sparse_rows
from secure_dbfed.data.examples import Examples
from secure_dbfed.data.pooling import at_most
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.weights import set_weights

MEASURE = "largest influence of a row, in clip norms"
NO_DP_STEP = "The run has no DP step."
_ROWS, _OVERSIZE, _NO_CLIPPING = 4, 1000.0, 1e12
_ROUNDING = 0.01  # a batch of another size rounds differently, which can switch a ReLU


def layer_canary_finding(target: AuditedRun, generator: np.random.Generator) -> dict[str, Any]:
    trainer = target.trainer
    if trainer.clipper is None:
        return not_applicable(NO_DP_STEP)
    set_weights(trainer.network, target.final)
    rows = at_most(_ROWS, target.rows, generator)
    objective = trainer.objective
    if adaptation := target.spec.adaptation:  # with every loss, so that the critic is probed too
        terms = loss_weights(
            0, len(adaptation.domains), task=1, self_training=1, critic=1, invariance=1
        )
        objective = replace(objective, terms=torch.tensor(terms).float().to(trainer.device))
    return probe_layers(trainer.network, trainer.clipper, objective, rows)


def probe_layers(
    network: nn.Module, clipper: Clipper, objective: Objective, rows: Examples
) -> dict[str, Any]:
    probe = partial(_largest_influence, objective=objective, rows=rows)
    with own_randomness():
        influences = {"": probe(network.train(), clipper)}
        control = probe(network, clipper, clip_norm=_NO_CLIPPING)
        # The engine for a plain stack of dense layers has one formula for all of them.
        for name, alone in () if isinstance(clipper, DenseClipper) else _each_layer_alone(network):
            with suppress(UnsupportedNetworkError):  # this engine takes whole networks only
                influences[name] = probe(alone, type(clipper)(alone))  # type: ignore[call-arg]
    layer = max(influences, key=influences.__getitem__)
    if control < 2:
        return untested("No canary had a gradient that was long enough to be clipped.")
    is_broken = influences[layer] > 1 + _ROUNDING
    where = f"the layer {layer!r}" if layer else "the network"
    return {
        "score": influences[layer],
        "null_score": 1.0,
        "control_score": control,
        "verdict": "leak" if is_broken else "no-leak-found",
        "reason": f"One canary moves {where} by more than the clip norm." if is_broken else None,
        "layers": [name for name in influences if name],
    }


def _each_layer_alone(network: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    copy = copy_of(network)
    learnt = set(trainable(copy))
    for name, layer in copy.named_modules():
        if name and (own := learnt.intersection(layer.parameters(recurse=False))):
            for parameter in learnt:
                parameter.requires_grad_(parameter in own)
            yield name, copy


def _largest_influence(
    network: nn.Module,
    clipper: Clipper,
    objective: Objective,
    rows: Examples,
    clip_norm: float = 1.0,
) -> float:
    """Each row in turn is added to the others, and twice as one person where people are known."""
    device, copies = trainable(network)[0].device, 1 if rows.people is None else 2
    inputs = rows.inputs.take(torch.arange(len(rows))).to(device)
    codes = [torch.from_numpy(column).to(device) for column in (rows.labels, rows.groups)]

    def total(chosen: list[int], scales: list[float], clip_norm: float) -> Tensor:
        if not chosen:
            return torch.zeros((), device=device)
        places, factors = (torch.tensor(one, device=device) for one in (chosen, scales))
        owners = [chosen.index(row) for row in chosen]
        seen: Any = sparse_rows(clipper, rows.inputs, places) or inputs[places]
        parts = clipper.clipped_sum(
            seen,
            lambda logits: objective.losses(logits, *(c[places] for c in codes)) * factors,
            clip_norm,
            torch.tensor(owners, device=device) if copies > 1 else None,
        )
        return torch.cat([part.flatten() for part in parts]).double()

    largest = 0.0
    with without_dropout(network):  # a batch of another size would get other masks
        for row in range(len(rows)):
            if (norm := float(total([row], [1.0], _NO_CLIPPING).norm())) > 1e-12:
                others = [other for other in range(len(rows)) if other != row]
                usual, loud = [1.0] * len(others), [_OVERSIZE / norm] * copies
                moved = total(others + [row] * copies, usual + loud, clip_norm)
                moved = moved - total(others, usual, clip_norm)
                largest = max(largest, float(moved.norm().nan_to_num(_OVERSIZE)))
    return largest
