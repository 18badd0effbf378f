"""A network's outputs for many rows."""

import math

import torch
from torch import Tensor, nn

from secure_dbfed.data.examples import Inputs
from secure_dbfed.models.devices import threads_for


def outputs_of(network: nn.Module, inputs: Inputs) -> Tensor:
    """On the CPU, whatever device the network is on."""
    device = next(network.parameters()).device
    rows_at_once = max(8, min(4096, 2_000_000 // math.prod(inputs.shape)))
    network.eval()
    with torch.no_grad(), threads_for(network):
        batches = torch.arange(len(inputs)).split(rows_at_once)
        return torch.cat([network(inputs.take(rows).to(device)) for rows in batches]).cpu()
