"""The part of a network that training changes, as arrays."""

import numpy as np
import torch
from torch import Tensor, nn

Weights = dict[str, np.ndarray]


def _changing(network: nn.Module) -> dict[str, Tensor]:
    """Trainable parameters, and running statistics. Batch counters stay where they are."""
    tensors: dict[str, Tensor] = {n: p for n, p in network.named_parameters() if p.requires_grad}
    buffers = {n: b for n, b in network.named_buffers() if b.is_floating_point()}
    stored = network.state_dict() if buffers else {}
    return tensors | {n: b for n, b in buffers.items() if n in stored}


def get_weights(network: nn.Module) -> Weights:
    return {name: t.detach().cpu().numpy().copy() for name, t in _changing(network).items()}


def set_weights(network: nn.Module, weights: Weights) -> None:
    with torch.no_grad():
        for name, tensor in _changing(network).items():
            tensor.copy_(torch.from_numpy(weights[name]))


def buffer_changes(network: nn.Module, start: Weights, *, private: bool) -> Weights:
    """Exactly zero wherever a buffer is as it was, even at the infinities of an attention mask.

    Under DP it is zero everywhere: what a network writes down is neither clipped nor noised.
    """
    changes = {}
    for name, buffer in network.named_buffers():
        if name not in start:
            continue
        before = start[name]
        changes[name] = np.zeros_like(before)
        if not private:
            now = buffer.detach().cpu().numpy()
            moved = (now != before) & ~np.isnan(before)
            np.subtract(now, before, out=changes[name], where=moved)
    return changes
