"""Canaries through the run's own network and clipping engine, aimed at one layer at a time.

A canary is a row whose loss is scaled until its gradient is a thousand clip norms long. ε holds
only if adding it to a batch moves the clipped sum by one clip norm at most. A rule that understates
one layer's norm can hide behind the others, so each layer is also tried as the only one trained.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import not_applicable, untested
from secure_dbfed.data.examples import Examples
from secure_dbfed.data.pooling import at_most
from secure_dbfed.models.disentangler import loss_weights
from secure_dbfed.models.objective import Objective
from secure_dbfed.models.weights import set_weights
from secure_dbfed.privacy.clipping import Clipper, UnsupportedNetworkError, trainable
from secure_dbfed.privacy.noise import own_randomness, seed_torch

MEASURE = "largest influence of a row, in clip norms"
NO_DP_STEP = "The run has no DP step."
_ROWS, _OVERSIZE = 4, 1000.0
_ROUNDING = 1e-3  # of a difference between two sums in float32


def layer_canary_finding(target: AuditedRun, generator: np.random.Generator) -> dict[str, Any]:
    trainer = target.simulation.learner.trainer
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
    with own_randomness():
        influences = {"": _largest_influence(network.train(), clipper, objective, rows)}
        for name, alone in _each_layer_alone(network):
            try:
                engine = type(clipper)(alone)  # type: ignore[call-arg]
                influences[name] = _largest_influence(alone, engine, objective, rows)
            except UnsupportedNetworkError:  # this engine takes whole networks only
                continue
    layer = max(influences, key=influences.__getitem__)
    if influences[layer] < 1 - 0.1:
        return untested("No canary had a gradient that was long enough to be clipped.")
    is_broken = influences[layer] > 1 + _ROUNDING
    where = f"the layer {layer!r}" if layer else "the network"
    return {
        "score": influences[layer],
        "null_score": 1.0,
        "control_score": _OVERSIZE,
        "verdict": "leak" if is_broken else "no-leak-found",
        "reason": f"One row moves {where} by more than the clip norm." if is_broken else None,
        "layers": [name for name in influences if name],
    }


def _each_layer_alone(network: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    copy = deepcopy(network)
    learnt = set(trainable(copy))
    for name, layer in copy.named_modules():
        if name and (own := learnt.intersection(layer.parameters(recurse=False))):
            for parameter in learnt:
                parameter.requires_grad_(parameter in own)
            yield name, copy


def _largest_influence(
    network: nn.Module, clipper: Clipper, objective: Objective, rows: Examples
) -> float:
    """With a clip norm of 1. Each row in turn is the canary, among the others as they are."""
    device = trainable(network)[0].device
    inputs = rows.inputs.take(torch.arange(len(rows))).to(device)
    codes = [torch.from_numpy(column).to(device) for column in (rows.labels, rows.groups)]

    def total(scales: Tensor, clip_norm: float) -> Tensor:
        seed_torch(0)  # the same dropout masks in every sum
        parts = clipper.clipped_sum(
            inputs.clone(), lambda logits: objective.losses(logits, *codes) * scales, clip_norm
        )
        return torch.cat([part.flatten() for part in parts]).double()

    largest = 0.0
    for only in torch.eye(len(rows), device=device):
        if (norm := float(total(only, 1e12).norm())) > 1e-12:
            moved = total(1 - only + only * _OVERSIZE / norm, 1.0) - total(1 - only, 1.0)
            largest = max(largest, float(moved.norm().nan_to_num(_OVERSIZE)))
    return largest
