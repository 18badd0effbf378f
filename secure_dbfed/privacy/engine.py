"""Check that a network can be trained privately, and choose how its rows are clipped."""

import logging

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from secure_dbfed.errors import InputError
from secure_dbfed.privacy.bookkeeping import BookkeepingClipper, UnsupportedNetworkError
from secure_dbfed.privacy.clipping import Clipper, OpacusClipper, trainable

_log = logging.getLogger(__name__)


def choose_clipper(network: nn.Module, probe: Tensor, *, force_opacus: bool = False) -> Clipper:
    """`probe` is a few made-up rows: a check on real ones would be a release."""
    _require_no_batch_statistics(network)
    _require_independent_rows(network, probe)
    if not force_opacus:
        try:
            return _verified(BookkeepingClipper(network), network, probe)
        except (UnsupportedNetworkError, RuntimeError) as reason:
            _log.warning("Using Opacus' slower per-row gradients for this network: %s.", reason)
    try:
        return _verified(OpacusClipper(network), network, probe)
    except (UnsupportedNetworkError, RuntimeError, ValueError, TypeError) as reason:
        raise InputError(
            f"Opacus cannot clip this network's gradients row by row: {reason}. Remove in-place "
            "operations, use each parameter only inside its own layer, and take recurrent and "
            "attention layers from opacus.layers."
        ) from reason


def _require_no_batch_statistics(network: nn.Module) -> None:
    for name, layer in network.named_modules():
        if not isinstance(layer, _NormBase):
            continue
        collects = layer.training and layer.track_running_stats
        if collects or (isinstance(layer, _BatchNorm) and layer.running_mean is None):
            raise InputError(
                f"The layer {name!r} ({type(layer).__name__}) takes statistics over the batch, "
                "which ε would not cover, even when frozen. Use GroupNorm or LayerNorm."
            )


def _logits(network: nn.Module, inputs: Tensor) -> Tensor:
    torch.manual_seed(0)  # the same dropout masks on every pass
    logits: Tensor = network(inputs.clone())
    return logits


def _require_independent_rows(network: nn.Module, probe: Tensor) -> None:
    """Clipping bounds a row's influence only if the row touches no other row and no state."""
    before = {name: value.clone() for name, value in network.state_dict().items()}
    with torch.no_grad(), torch.random.fork_rng():
        expected = _logits(network, probe)
        for row in range(len(probe)):
            alone = _logits(network, probe[row].expand_as(probe))[row]
            if not torch.allclose(alone, expected[row], rtol=1e-4, atol=1e-5):
                raise InputError(
                    "This network's output for one row depends on the other rows of the batch, "
                    "which breaks the privacy guarantee. Remove operations over the batch axis."
                )
    for name, value in network.state_dict().items():
        if not torch.equal(value, before[name]):
            raise InputError(
                f"This network writes to {name!r} as it runs, which ε would not cover. "
                "Remove that update, or train without --dp-epsilon."
            )


def _verified(clipper: Clipper, network: nn.Module, probe: Tensor) -> Clipper:
    """With clipping out of reach, the clipper must give autograd's own gradient."""

    def losses(logits: Tensor) -> Tensor:
        return logits.logsumexp(1) - logits[:, 0]

    with torch.random.fork_rng():
        loss = losses(_logits(network, probe)).sum()
        expected = torch.autograd.grad(loss, trainable(network), materialize_grads=True)
        torch.manual_seed(0)
        found = clipper.clipped_sum(probe.clone(), losses, 1e12)
    for mine, true in zip(found, expected, strict=True):
        # Loose enough for a GPU's TF32 convolutions; a missed use of a weight is far larger.
        if (mine - true).norm() > 0.02 * true.norm() + 1e-4:
            raise UnsupportedNetworkError("a parameter is used outside its layer")
    return clipper
