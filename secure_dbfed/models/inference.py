"""A network's outputs for many rows."""

import math

import torch
from torch import Tensor, nn

from secure_dbfed.clipping.precision import full_precision
from secure_dbfed.data.examples import Inputs
from secure_dbfed.models.devices import explaining_memory, threads_for
from secure_dbfed.models.tokens import checking_tokens, tables_of, takes_integers
from secure_dbfed.progress import track


def rows_at_once(inputs: Inputs, *, on_gpu: bool = False) -> int:
    """As many as fit in a few megabytes. It takes more images than that to keep a GPU busy."""
    values = 20_000_000 if on_gpu and len(inputs.shape) == 3 else 2_000_000
    return max(8, min(4096, values // math.prod(inputs.shape)))


def outputs_of(network: nn.Module, inputs: Inputs, description: str | None = None) -> Tensor:
    """On the CPU, whatever device the network is on. A `description` shows a progress bar."""
    device = next(network.parameters()).device
    network.eval()
    batches = torch.arange(len(inputs)).split(rows_at_once(inputs, on_gpu=device.type == "cuda"))
    remedy = "Use --device cpu, or a smaller --image-size."
    with torch.no_grad(), threads_for(network), explaining_memory(remedy), checking_tokens(network):
        tracked = track(batches, description) if description else batches
        outputs = None
        for rows in tracked:
            # A bare `squeeze()` in a user's network would drop the axis of a single row.
            given = inputs.take(rows.repeat(2) if len(rows) == 1 else rows)
            with full_precision(device):  # with TF32, a GPU's scores would differ from an export's
                batch = network(given.to(device))[: len(rows)]
            # One block: small results kept between large batches would fragment the heap.
            if outputs is None:
                outputs = batch.new_empty(len(inputs), batch.shape[1])
            start = int(rows[0]) if len(rows) else 0
            outputs[start : start + len(rows)] = batch
    assert outputs is not None
    return outputs.cpu()  # type: ignore[no-any-return]


def require_known_tokens(network: nn.Module, inputs: Inputs) -> None:
    """Before training, where a wrong token would stop the run after budget was spent."""
    if takes_integers(network) or tables_of(network):
        outputs_of(network, inputs)
