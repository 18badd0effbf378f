"""Copies of a network. Clipping runs on one, so the network that is stored stays the user's own."""

import copy
from typing import Any

from torch import Tensor, nn

from secure_dbfed.clipping.stand_ins import stand_in_for


def copy_of(network: nn.Module, replaced: dict[int, Any] | None = None) -> nn.Module:
    """`replaced` says what takes the place of an object, by its `id`. It is filled as a memo."""
    replaced = {} if replaced is None else replaced
    for layer in network.modules():
        for value in vars(layer).values():
            # `weight_norm` keeps its last result, and PyTorch copies only the leaves of a graph.
            if isinstance(value, Tensor) and not value.is_leaf:
                replaced[id(value)] = value.detach().clone()
    return copy.deepcopy(network, replaced)


class NetworkCopy:
    """The network on the same tensors, with stand-ins for its fused layers.

    Where there are none it is the network itself, unless it must be `apart`.
    """

    def __init__(self, network: nn.Module, *, apart: bool = False) -> None:
        found = ((layer, stand_in_for(layer)) for layer in network.modules())
        replaced: dict[int, Any] = {id(layer): other for layer, other in found if other is not None}
        self.network, self._pairs = network, []
        if replaced or apart:
            replaced |= {id(one): one for one in (*network.parameters(), *network.buffers())}
            # With the tables shared too, a buffer that the copy replaces is seen to be written.
            for layer in network.modules():
                replaced |= {id(table): table for table in (layer._parameters, layer._buffers)}
            self.network = copy_of(network, replaced)
            known = (layer for layer in network.modules() if id(layer) in replaced)
            self._pairs = [(layer, replaced[id(layer)]) for layer in known]

    def ready(self) -> nn.Module:
        """With each layer in its original's mode."""
        for original, copied in self._pairs:
            if copied.training != original.training:
                nn.Module.train(copied, original.training)  # its children follow in their turn
        return self.network
