"""Check that a network can be trained privately, and choose how its rows are clipped."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from secure_dbfed.clipping.bookkeeping import BookkeepingClipper
from secure_dbfed.clipping.contract import (
    Clipper,
    RowLosses,
    UnsupportedNetworkError,
    described,
    named_trainable,
    trainable,
)
from secure_dbfed.clipping.copies import NetworkCopy
from secure_dbfed.clipping.dense import DenseClipper, is_dense_stack
from secure_dbfed.clipping.precision import full_precision
from secure_dbfed.clipping.randomness import own_randomness, seed_torch
from secure_dbfed.clipping.sorting import RotatedTies, with_lengths
from secure_dbfed.clipping.sparse import SparseRows
from secure_dbfed.clipping.stand_ins import UnsupportedLayerError
from secure_dbfed.clipping.whole_rows import OpacusClipper, VmapClipper
from secure_dbfed.clipping.writes import WriteWatch, requiring_untouched
from secure_dbfed.errors import InputError, SecureDbfedError

_log = logging.getLogger(__name__)

_Engine = Callable[[nn.Module], Clipper]

# Our engines say why they cannot serve. Opacus and torch.vmap fail where they meet the layer.
_UNSUPPORTED = (
    UnsupportedNetworkError,
    *(RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError),
)
_MIXES_ROWS = (
    "This network's output for one row depends on the other rows of the batch, "
    "which breaks the privacy guarantee. Remove operations over the batch axis, and check "
    "batch_first in any attention or recurrent layer."
)
_NEEDS_OTHER_ROWS = (
    "This network fails on a batch of a single row, which a private step can draw: {}. Remove "
    "operations over the batch axis, and name the axis in every squeeze, as in squeeze(-1)."
)
_SLOWER = {"opacus": "Opacus' slower per-row gradients", "vmap": "torch.vmap, which is slower,"}
_REPLACEMENTS: dict[type[nn.Module], str] = {
    nn.RNNBase: "a plain nn.LSTM, nn.GRU or nn.RNN without hooks or a subclass, and pack its rows "
    "with enforce_sorted=False",
    nn.RNNCellBase: "a plain nn.LSTMCell, nn.GRUCell or nn.RNNCell, without hooks or a subclass",
    nn.MultiheadAttention: "a plain nn.MultiheadAttention, without hooks or a subclass",
    nn.EmbeddingBag: "nn.Embedding on padded rows, and a sum or a mean after it",
}
_ANY_REPLACEMENT = (
    "Linear, Conv1d, Conv2d, Embedding, LayerNorm or GroupNorm layers, or with tensor operations "
    "that neither branch on a row's values nor leave PyTorch"
)


def choose_clipper(network: nn.Module, probe: Tensor, *, force_opacus: bool = False) -> Clipper:
    """`probe` is a few made-up rows: a check on real ones would be a release."""
    _require_no_batch_statistics(network)
    try:
        with _shaken(network), full_precision(probe.device):
            with WriteWatch(network).requiring_no_writes(), without_dropout(network):
                probe = _with_finite_outputs(network, probe)
                _require_independent_rows(network, probe)
                _run_on_extremes(network, probe)
                with torch.no_grad(), RotatedTies() as ties:
                    _logits(network, probe)
            # Every step checks this, but only after its budget is charged.
            with requiring_untouched(named_trainable(network)):
                return _fastest_clipper(network, probe, force_opacus, may_reorder=ties.may_reorder)
    except torch.OutOfMemoryError as error:
        raise SecureDbfedError(
            f"The GPU ran out of memory while the network was checked on {len(probe)} rows. "
            "Free the GPU, or use a smaller network or --device cpu."
        ) from error


def _fastest_clipper(
    network: nn.Module, probe: Tensor, force_opacus: bool, *, may_reorder: bool
) -> Clipper:
    def attempt(engine: _Engine) -> Clipper:
        clipper = _verified(engine(network), network, probe)
        if may_reorder and isinstance(clipper, BookkeepingClipper | OpacusClipper):
            # Keys that tie are now out of order, and so are those that happened to be sorted.
            with RotatedTies():
                _verified(clipper, network, probe.flip(0))
            with torch.no_grad():
                is_usable = _logits(network, ragged := with_lengths(probe)).isfinite().all()
            if is_usable:
                _verified(clipper, network, ragged)
            clipper.checks_order = True
        return clipper

    engines: list[_Engine] = [OpacusClipper]
    if not force_opacus:
        quick = DenseClipper if is_dense_stack(network, probe) else BookkeepingClipper
        engines = [quick, OpacusClipper, VmapClipper]
    failures: dict[_Engine, Exception] = {}
    for engine in engines:
        try:
            clipper = attempt(engine)
        except torch.OutOfMemoryError:
            raise
        except _UNSUPPORTED as failure:
            failures[engine] = failure
            continue
        if failures:
            reason = _first_line(failures[engines[0]])
            _log.warning("Using %s for this network: %s.", _SLOWER[clipper.name], reason)
        return clipper

    # A stand-in that refuses knows more than an engine that fails before it gets there.
    refused = (one for one in engines if isinstance(failures[one], UnsupportedLayerError))
    engine = next(refused, engines[-1])
    reason = _first_line(failures[engine])
    if force_opacus:
        raise InputError(
            f"Opacus cannot clip this network's gradients row by row: {reason}. Leave out "
            "--dp-engine opacus, since the other engines take more layers."
        ) from failures[engine]
    name, layer = _failing_layer(lambda: attempt(engine)) or ("", network)
    known = (text for kind, text in _REPLACEMENTS.items() if isinstance(layer, kind))
    raise InputError(
        f"No engine can clip gradients row by row in {described(name, layer)}: {reason}. "
        f"Replace it with {next(known, _ANY_REPLACEMENT)}."
    ) from failures[engine]


def _failing_layer(attempt: Callable[[], object]) -> tuple[str, nn.Module] | None:
    """Repeat a failed attempt, and name the innermost layer that was entered and never left."""
    running: list[nn.Module] = []

    def leave(layer: nn.Module, *_: object) -> None:
        del running[running.index(layer) :]

    # Hooks on all modules, since the engines run copies and heed the hooks of each layer.
    with (
        register_module_forward_pre_hook(lambda layer, _: running.append(layer)),
        register_module_forward_hook(leave),
        suppress(*_UNSUPPORTED),
    ):
        attempt()
    if not running:
        return None
    names = {layer: name for name, layer in running[0].named_modules()}
    layer = next(one for one in reversed(running) if one in names)
    return names[layer], vars(layer).get("stock", layer)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")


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
    are_tokens = torch.equal(probe, probe.round())  # as fractions, all would be the same token
    for rows in [probe] if are_tokens else [probe, probe.sigmoid()]:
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
        pairs += [(_alone(network, row), together[i]) for i, row in enumerate(probe)]
        network.train()
    if not all((alone - among).norm() <= 1e-3 * among.norm() + 1e-6 for alone, among in pairs):
        raise InputError(_MIXES_ROWS)


def _alone(network: nn.Module, row: Tensor) -> Tensor:
    try:
        logits = _logits(network, row[None])
    except torch.OutOfMemoryError:
        raise
    except (ValueError, RuntimeError, IndexError) as error:
        raise InputError(_NEEDS_OTHER_ROWS.format(_first_line(error))) from error
    if logits.ndim != 2 or len(logits) != 1:
        raise InputError(_NEEDS_OTHER_ROWS.format(f"it gives the shape {tuple(logits.shape)}"))
    return logits[0]


@contextmanager
def without_dropout(network: nn.Module) -> Iterator[None]:
    """One seed gives a row other masks when the rows around it have other lengths."""
    with ExitStack() as undo:
        for layer in network.modules():
            if isinstance(layer, _DropoutNd | nn.RNNBase):
                rate = "p" if isinstance(layer, _DropoutNd) else "dropout"
                undo.callback(setattr, layer, rate, getattr(layer, rate))
                setattr(layer, rate, 0.0)
        yield


def _run_on_extremes(network: nn.Module, probe: Tensor) -> None:
    """The network has seen the probe before, so only new records make it note a running extreme."""
    # Such numbers are no tokens, and on a GPU an index out of range ends the process.
    if torch.equal(probe, probe.round()):
        return
    for rows in probe * 1e4, probe * -1e4:
        with torch.no_grad(), suppress(RuntimeError, ValueError, IndexError, AssertionError):
            _logits(network, rows)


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
    """The clipper must give autograd's own sum, with no row clipped and with every row clipped.

    The latter holds for rows that share a clip norm too, as those of one person do.
    """

    def losses(logits: Tensor) -> Tensor:
        return logits.logsumexp(1) - logits[:, 0]

    if isinstance(clipper, VmapClipper) and network.training:
        # It draws other dropout masks than a batch does, so the sums are compared without any.
        clipper.clipped_sum(probe.clone(), losses, 1.0)
        try:
            return _verified(clipper, network.eval(), probe)
        finally:
            network.train()
    parameters = trainable(network)
    whole = [torch.zeros_like(parameter) for parameter in parameters]
    # Only the rows' own order keeps both of these pairs together.
    people = {
        (): None,
        (0, 1): [0, 0, *range(2, len(probe))],
        (0, 2): [0, 1, 0, *range(3, len(probe))],
    }
    clipped = {pair: [torch.zeros_like(parameter) for parameter in parameters] for pair in people}
    scales = torch.zeros(len(probe), device=probe.device)
    for row, loss in enumerate(losses(_logits(NetworkCopy(network).ready(), probe))):
        parts = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        norm = torch.stack([part.norm() for part in parts]).norm().item()
        inverse = 1 / norm if norm > 1e-6 else 0.0
        # Norms of 2, 4, 8 and so on, so that a row clipped by another's factor shows.
        scales[row] = 2 ** (row + 1) * inverse
        for total, part in zip(whole, parts, strict=True):
            total.add_(part)
        for pair, totals in clipped.items():
            share = 2**row / sum(2**one for one in pair) if row in pair else 1.0
            for total, part in zip(totals, parts, strict=True):
                total.add_(part, alpha=share * inverse)

    def gives(
        expected: list[Tensor],
        row_losses: RowLosses,
        clip_norm: float,
        owners: list[int] | None = None,
    ) -> bool:
        seed_torch(0)
        people = None if owners is None else torch.tensor(owners, device=probe.device)
        sums = [clipper.clipped_sum(probe.clone(), row_losses, clip_norm, people)]
        if isinstance(clipper, DenseClipper) and clipper.takes_sparse_rows and probe.ndim == 2:
            slots = torch.rand(probe.shape).argsort(1)
            rows = SparseRows(slots, probe.gather(1, slots), probe.shape[1])
            sums.append(clipper.clipped_sum(rows, row_losses, clip_norm, people))
        # Rounding can switch a ReLU of a deep network. A real fault is far larger.
        return all(
            (mine - true).norm() <= 0.02 * true.norm() + 1e-4
            for found in sums
            for mine, true in zip(found, expected, strict=True)
        )

    if not all(total.isfinite().all() for total in whole):
        raise UnsupportedNetworkError("its gradient is NaN or infinite for made-up rows")
    if not gives(whole, losses, 1e12):
        raise UnsupportedNetworkError(
            "the rows' gradients do not add up, as when a parameter is used outside its layer"
        )
    for pair, owners in people.items():
        # A row without a gradient takes no share of its owner's clip norm.
        if all(scales[row] > 0 for row in pair) and not gives(
            clipped[pair], lambda logits: losses(logits) * scales, 1.0, owners
        ):
            raise UnsupportedNetworkError(
                "a layer does not get the rows in order on its first axis"
            )
    return clipper
