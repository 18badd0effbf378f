"""The attacker's copy of the network, which gives gradients that can be differentiated."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm

from secure_dbfed.attacks.reconstruction.observation import (
    CannotAttackError,
    Evidence,
    Observation,
    by_parameter,
)
from secure_dbfed.clipping.copies import copy_of
from secure_dbfed.models.devices import explaining_memory
from secure_dbfed.models.objective import GROUP_LOSS_WEIGHT


class _TellingReLU(nn.Module):
    """A ReLU in value and slope, whose second derivative is that of a smooth one.

    Much of a gradient is decided by which units are on. A true ReLU gives the search no hint of
    how to switch one.
    """

    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width

    def forward(self, inputs: Tensor) -> Tensor:
        fixed = inputs.detach()
        width = self.width * fixed.square().mean().sqrt() + 1e-12
        gate = torch.sigmoid(fixed / width)
        offset = inputs - fixed  # zero, but with a derivative
        slope = torch.addcmul(fixed.sign().relu_(), offset, gate * (1 - gate) / (2 * width))
        return torch.addcmul(fixed.relu(), offset, slope)


class Replica:
    def __init__(self, seen: Observation, evidence: Evidence, smoothing: float = 0.0) -> None:
        self.objective = seen.objective
        # Dropout's masks are secret, so their mean has to do. Batch statistics can be redone.
        self.network = copy_of(seen.network).eval()
        for layer in list(self.network.modules()):
            if isinstance(layer, _BatchNorm):
                layer.train()
            for name, child in layer.named_children():
                if smoothing and type(child) is nn.ReLU:
                    setattr(layer, name, _TellingReLU(smoothing))
        self.parameters = [self.network.get_parameter(name) for name in seen.trained]
        weights = by_parameter(seen, evidence.weights).values()
        for parameter, values in zip(self.parameters, weights, strict=True):
            parameter.detach().copy_(values)
        self.device = self.parameters[0].device
        self._is_recurrent = any(isinstance(one, nn.RNNBase) for one in self.network.modules())

    def log_probabilities(self, inputs: Tensor) -> Tensor:
        """[rows, groups * classes], each slice with a softmax of its own."""
        return self._within_slices(self._logits(inputs)).flatten(1)

    def _logits(self, inputs: Tensor) -> Tensor:
        # Fused attention and cuDNN's recurrent layers have no second derivative.
        recurrence = torch.backends.cudnn.flags(False) if self._is_recurrent else nullcontext()
        with sdpa_kernel(SDPBackend.MATH), recurrence:
            logits: Tensor = self.network(inputs)
        if logits.shape != (len(inputs), self.objective.outputs):
            raise CannotAttackError(
                f"the model gives logits of shape {tuple(logits.shape[1:])} for a row, "
                f"and the loss takes {self.objective.outputs}"
            )
        return logits

    def _within_slices(self, logits: Tensor) -> Tensor:
        sliced, priors = self.objective.sliced(logits), self.objective.offsets
        if priors is not None and self.objective.slices > 1:  # else no cell names a group
            sliced = sliced + priors.to(sliced)
        return sliced.log_softmax(2)

    def gradient(self, inputs: Tensor, cells: Tensor) -> Tensor:
        """Flat, of the mean loss. `cells` holds each row's share in every (group, class)."""
        logits, shares = self._logits(inputs), cells.view(len(cells), -1, self.objective.classes)
        loss = -(shares * self._within_slices(logits)).sum() / len(inputs)
        if self.objective.group_outputs:  # the head that --fair adds
            head = self.objective.group_logits(logits).log_softmax(1)
            loss = loss - GROUP_LOSS_WEIGHT * (shares.sum(2) * head).sum() / len(inputs)
        parts = torch.autograd.grad(
            loss, self.parameters, create_graph=True, materialize_grads=True
        )
        return torch.cat([part.flatten() for part in parts])


@contextmanager
def explaining_failure() -> Iterator[None]:
    """A user's network can fail in any way on made-up rows, or lack a second derivative."""
    try:
        with explaining_memory("Audit with a smaller --batch-size, or with --device cpu."):
            yield
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        reason = str(error).partition("\n")[0]
        raise CannotAttackError(
            f"the model's gradient cannot be differentiated with respect to its inputs ({reason})"
        ) from error
