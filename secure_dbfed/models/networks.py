"""The built-in networks, by name."""

import math

from torch import nn

HIDDEN_UNITS = 64


def build_network(name: str, input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    inputs = math.prod(input_shape)
    if name == "linear":
        return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs))
    return nn.Sequential(
        nn.Flatten(), nn.Linear(inputs, HIDDEN_UNITS), nn.ReLU(), nn.Linear(HIDDEN_UNITS, outputs)
    )
