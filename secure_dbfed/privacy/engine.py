"""Check that a network can be trained privately, and choose how its rows are clipped."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from secure_dbfed.errors import InputError
from secure_dbfed.privacy.bookkeeping import BookkeepingClipper, UnsupportedNetworkError
from secure_dbfed.privacy.clipping import Clipper, OpacusClipper, RowLosses, trainable
from secure_dbfed.privacy.dense import DenseClipper, is_dense_stack
from secure_dbfed.privacy.noise import own_randomness, seed_torch

_log = logging.getLogger(__name__)

_MIXES_ROWS = (
    "This network's output for one row depends on the other rows of the batch, "
    "which breaks the privacy guarantee. Remove operations over the batch axis."
)


def choose_clipper(network: nn.Module, probe: Tensor, *, force_opacus: bool = False) -> Clipper:
    """`probe` is a few made-up rows: a check on real ones would be a release."""
    _require_no_batch_statistics(network)
    with _shaken(network):
        with _requiring_no_writes(network):
            probe = _with_finite_outputs(network, probe)
            _require_independent_rows(network, probe)
        return _fastest_clipper(network, probe, force_opacus)


def _fastest_clipper(network: nn.Module, probe: Tensor, force_opacus: bool) -> Clipper:
    if not force_opacus:
        try:
            kind = DenseClipper if is_dense_stack(network, probe) else BookkeepingClipper
            return _verified(kind(network), network, probe)
        except (UnsupportedNetworkError, RuntimeError) as reason:
            _log.warning("Using Opacus' slower per-row gradients for this network: %s.", reason)
    try:
        return _verified(OpacusClipper(network), network, probe)
    except (UnsupportedNetworkError, RuntimeError, ValueError, TypeError, AttributeError) as reason:
        raise InputError(
            f"Opacus cannot clip this network's gradients row by row: {reason}. Remove in-place "
            "operations, use each parameter only inside its own layer, and take recurrent and "
            "attention layers from opacus.layers."
        ) from reason


def _require_no_batch_statistics(network: nn.Module) -> None:
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (
            layer.max_norm is not None or layer.scale_grad_by_freq
        ):
            raise InputError(
                f"The embedding {name!r} changes with the rows of each batch, which ε would not "
                "cover. Remove its max_norm and scale_grad_by_freq."
            )
        if not isinstance(layer, _NormBase):
            continue
        collects = layer.training and layer.track_running_stats
        if collects or (isinstance(layer, _BatchNorm) and layer.running_mean is None):
            raise InputError(
                f"The layer {name!r} ({type(layer).__name__}) takes statistics over the batch, "
                "which ε would not cover, even when frozen. Use GroupNorm or LayerNorm."
            )


def _logits(network: nn.Module, inputs: Tensor) -> Tensor:
    seed_torch(0)  # the same dropout masks on every pass
    logits: Tensor = network(inputs.clone())
    return logits


def _with_finite_outputs(network: nn.Module, probe: Tensor) -> Tensor:
    """NaN would pass every comparison below. A logarithm or a root needs positive rows."""
    for rows in probe, probe.sigmoid():
        with torch.no_grad():
            if _logits(network, rows).isfinite().all():
                return rows
    raise InputError(
        "This network gives NaN or infinity for made-up rows between 0 and 1, so it cannot be "
        "checked for privacy. Clamp what goes into its logarithms, roots and divisions."
    )


def _require_independent_rows(network: nn.Module, probe: Tensor) -> None:
    """Clipping bounds a row's influence only if the row touches no other row."""
    with torch.no_grad():
        # Copies of one row keep its place in the batch, and so its dropout masks.
        together = _logits(network, probe)
        pairs = [
            (_logits(network, row.expand_as(probe))[i], together[i]) for i, row in enumerate(probe)
        ]
        together = _logits(network.eval(), probe)
        try:
            pairs += [(_logits(network, row[None])[0], together[i]) for i, row in enumerate(probe)]
        except (ValueError, RuntimeError, IndexError) as error:
            raise InputError(f"{_MIXES_ROWS} It fails on a single row: {error}") from error
        network.train()
    tolerance = 1e-2 if probe.is_cuda else 1e-3  # a GPU's convolutions round more coarsely
    if any((alone - among).norm() > tolerance * among.norm() + 1e-6 for alone, among in pairs):
        raise InputError(_MIXES_ROWS)


@contextmanager
def _requiring_no_writes(network: nn.Module) -> Iterator[None]:
    """What a network notes down about its rows is neither clipped nor noised."""

    def state() -> dict[str, Tensor]:
        return dict(chain(network.named_parameters(), network.named_buffers()))

    before = {name: value.detach().clone() for name, value in state().items()}
    yield
    for name, value in state().items():
        if name not in before or not torch.equal(value, before[name]):
            raise InputError(
                f"This network writes to {name!r} as it runs, which ε would not cover. "
                "Remove that update, or train without --dp-epsilon."
            )


@contextmanager
def _shaken(network: nn.Module) -> Iterator[None]:
    """Move the weights off their start, where a layer of zeros would hide what lies below it."""
    start = [parameter.detach().clone() for parameter in trainable(network)]
    with own_randomness():
        seed_torch(0)
        for parameter in trainable(network):
            fan_in = parameter[0].numel() if parameter.ndim else 1
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.1 * fan_in**-0.5)
        try:
            yield
        finally:
            for parameter, values in zip(trainable(network), start, strict=True):
                parameter.detach().copy_(values)


def _verified(clipper: Clipper, network: nn.Module, probe: Tensor) -> Clipper:
    """The clipper must give autograd's own sum, with no row clipped and with every row clipped."""

    def losses(logits: Tensor) -> Tensor:
        return logits.logsumexp(1) - logits[:, 0]

    parameters = trainable(network)
    whole = [torch.zeros_like(parameter) for parameter in parameters]
    clipped = [torch.zeros_like(parameter) for parameter in parameters]
    scales = torch.zeros(len(probe), device=probe.device)
    for row, loss in enumerate(losses(_logits(network, probe))):
        parts = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        norm = torch.stack([part.norm() for part in parts]).norm().item()
        inverse = 1 / norm if norm > 1e-6 else 0.0
        # Norms of 2, 4, 8 and so on, so that a row clipped by another's factor shows.
        scales[row] = 2 ** (row + 1) * inverse
        for part, total, unit_total in zip(parts, whole, clipped, strict=True):
            total.add_(part)
            unit_total.add_(part, alpha=inverse)

    def gives(expected: list[Tensor], row_losses: RowLosses, clip_norm: float) -> bool:
        seed_torch(0)
        found = clipper.clipped_sum(probe.clone(), row_losses, clip_norm)
        # Loose enough for a GPU's TF32 convolutions; a real fault is far larger.
        return all(
            (mine - true).norm() <= 0.02 * true.norm() + 1e-4
            for mine, true in zip(found, expected, strict=True)
        )

    if not all(total.isfinite().all() for total in whole):
        raise UnsupportedNetworkError("its gradient is NaN or infinite for made-up rows")
    if not gives(whole, losses, 1e12):
        raise UnsupportedNetworkError("a parameter is used outside its layer")
    if not gives(clipped, lambda logits: losses(logits) * scales, 1.0):
        raise UnsupportedNetworkError("a layer does not get the rows in order on its first axis")
    return clipper
