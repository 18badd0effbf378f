"""The part of a network that training changes, as arrays."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from secure_dbfed.clipping.contract import named_trainable
from secure_dbfed.models.devices import downloaded, uploaded
from secure_dbfed.models.spec import Weights


def _changing(network: nn.Module) -> dict[str, Tensor]:
    """Trainable parameters, and stored buffers such as running means. Counters are left out."""
    tensors = named_trainable(network)
    buffers = {n: b for n, b in network.named_buffers() if b.is_floating_point()}
    stored = network.state_dict() if buffers else {}
    return tensors | {n: b for n, b in buffers.items() if n in stored}


def get_weights(network: nn.Module) -> Weights:
    tensors = _changing(network)
    arrays = downloaded([*tensors.values()])
    return {name: values.copy() for name, values in zip(tensors, arrays, strict=True)}


def set_weights(network: nn.Module, weights: Weights, held: Mapping[str, Tensor] = {}) -> None:
    """Those of the `weights` that are `held` on the device already are not sent again."""
    if not (tensors := _changing(network)):
        return
    sent = [name for name in tensors if name not in held]
    moved = uploaded([weights[name] for name in sent], next(iter(tensors.values())).device)
    sources = {**held, **dict(zip(sent, moved, strict=True))}
    with torch.no_grad():
        for name, tensor in tensors.items():
            tensor.copy_(sources[name])


def buffer_changes(network: nn.Module, start: Weights, *, private: bool) -> Weights:
    """Exactly zero wherever a buffer is as it was, even at the infinities of an attention mask.

    Under DP it is zero everywhere: what a network writes down is neither clipped nor noised.
    """
    buffers = {name: buffer for name, buffer in network.named_buffers() if name in start}
    changes = {name: np.zeros_like(start[name]) for name in buffers}
    if not private:
        for name, now in zip(buffers, downloaded([*buffers.values()]), strict=True):
            moved = (now != start[name]) & ~np.isnan(start[name])
            np.subtract(now, start[name], out=changes[name], where=moved)
    return changes
