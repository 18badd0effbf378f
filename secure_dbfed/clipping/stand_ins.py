"""PyTorch's attention and recurrent layers, spelt out as Linear layers on the very same weights.

The stock layers hide their products in fused kernels, where no row's gradient can be read.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from secure_dbfed.clipping.contract import UnsupportedNetworkError

State = Tensor | tuple[Tensor, Tensor]

_CELLS = {nn.LSTMCell: "LSTM", nn.GRUCell: "GRU", nn.RNNCell: "RNN"}


class UnsupportedLayerError(UnsupportedNetworkError):
    """A stand-in is called in a way that no engine can clip."""


def stand_in_for(layer: nn.Module) -> nn.Module | None:
    """Only for the exact types without hooks: anything else may compute something else."""
    altered = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    if altered or not any(p.requires_grad for p in layer.parameters()):
        return None
    if type(layer) is nn.MultiheadAttention:
        is_usual = layer.in_proj_weight is not None and layer.bias_k is None
        return Attention(layer) if is_usual and not layer.add_zero_attn else None
    if type(layer) in (nn.LSTM, nn.GRU, nn.RNN):
        return Recurrent(layer)
    return Cell(layer) if type(layer) in _CELLS else None


class _StandIn(nn.Module):
    stock: Any

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        vars(self)["stock"] = stock  # not as a child, which would be a second owner of the weights

    def __getattr__(self, name: str) -> Any:
        """The code around a layer reads its settings, such as `hidden_size`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "stock" not in vars(self):
                raise
            return getattr(self.stock, name)


class Attention(_StandIn):
    """Opacus' own class cannot serve. With `batch_first` it mixes up heads and positions, and it
    takes neither a causal hint nor the padding masks that transformer layers pass on.
    """

    def __init__(self, stock: nn.MultiheadAttention) -> None:
        super().__init__(stock)
        self.in_proj = _linear(stock.in_proj_weight, stock.in_proj_bias)
        self.out_proj = _linear(stock.out_proj.weight, stock.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,  # only a hint about `attn_mask`
    ) -> tuple[Tensor, Tensor | None]:
        stock, heads = self.stock, self.stock.num_heads
        projected = {}
        for given in query, key, value:
            if id(given) not in projected:  # self-attention needs a single product
                rows = given if stock.batch_first else given.transpose(0, 1)
                projected[id(given)] = self.in_proj(rows).unflatten(2, (3, heads, -1)).unbind(2)
        query, key, value = (
            projected[id(given)][part].transpose(1, 2)
            for part, given in enumerate((query, key, value))
        )
        mask, weights = None, None
        if attn_mask is not None:
            mask = _additive(attn_mask)
            mask = mask.unflatten(0, (-1, heads)) if mask.ndim == 3 else mask
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask)[:, None, None]
            mask = padding if mask is None else mask + padding
        dropout = stock.dropout if self.training else 0.0
        if need_weights:
            scores = query @ key.mT / math.sqrt(stock.head_dim)
            scores = scores if mask is None else scores + mask
            weights = functional.dropout(scores.softmax(-1), dropout)
            mixed, weights = weights @ value, weights.mean(1) if average_attn_weights else weights
        else:
            mixed = functional.scaled_dot_product_attention(query, key, value, mask, dropout)
        outputs = self.out_proj(mixed.transpose(1, 2).flatten(2))
        return outputs if stock.batch_first else outputs.transpose(0, 1), weights


class Cell(_StandIn):
    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.cell = _opacus_cell(_CELLS[type(stock)], stock, "")

    def forward(self, input: Tensor, hx: State | None = None) -> State:
        state: State = self.cell(input, hx)
        return state


class Recurrent(_StandIn):
    """Opacus' cells in a loop of ours. Its own loop puts dropout on the recurrent state, has no
    projections, and sorts packed rows by length, after which one row is clipped by another's norm.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        directions = ("", "_reverse")[: 1 + stock.bidirectional]
        suffixes = [f"_l{depth}{way}" for depth in range(stock.num_layers) for way in directions]
        self.cells = nn.ModuleList(_opacus_cell(stock.mode, stock, one) for one in suffixes)
        self.projections = nn.ModuleList(
            _linear(getattr(stock, f"weight_hr{one}"), None) if stock.proj_size else nn.Identity()
            for one in suffixes
        )

    def flatten_parameters(self) -> None:
        """The stock method would move the weights out of the tensor that the optimiser updates."""

    def forward(
        self, input: Tensor | PackedSequence, hx: State | None = None
    ) -> tuple[Tensor | PackedSequence, State]:
        stock, ways, present = self.stock, 1 + self.stock.bidirectional, None
        if isinstance(input, PackedSequence):
            if input.sorted_indices is None:  # one row would be clipped by another's norm
                raise UnsupportedLayerError("its rows were sorted by length before packing")
            values, lengths = pad_packed_sequence(input)
            present = (torch.arange(len(values))[:, None] < lengths).to(values.device)
        else:
            values = input.transpose(0, 1) if stock.batch_first else input
        first, last = self._first_states(hx, values), []
        for depth in range(stock.num_layers):
            values = functional.dropout(values, stock.dropout, self.training and depth > 0)
            places = range(depth * ways, (depth + 1) * ways)
            scans = [self._scan(at, values, [part[at] for part in first], present) for at in places]
            values = torch.cat([outputs for outputs, _ in scans], 2)
            last += [state for _, state in scans]
        hidden, *memory = (torch.stack(parts) for parts in zip(*last, strict=True))
        final = (hidden, memory[0]) if memory else hidden
        if not isinstance(input, PackedSequence):
            return values.transpose(0, 1) if stock.batch_first else values, final
        order: Any = input.sorted_indices
        values, lengths = values.index_select(1, order), lengths[order.cpu()]
        return PackedSequence(pack_padded_sequence(values, lengths).data, *input[1:]), final

    def _first_states(self, given: State | None, values: Tensor) -> list[Tensor]:
        if given is not None:
            return [given] if isinstance(given, Tensor) else list(given)
        stock = self.stock
        widths = [stock.proj_size or stock.hidden_size, stock.hidden_size]
        widths = widths if stock.mode == "LSTM" else widths[:1]
        return [values.new_zeros(len(self.cells), values.shape[1], width) for width in widths]

    def _scan(
        self, place: int, values: Tensor, state: list[Tensor], present: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """One layer in one direction. A row that has ended, or not yet begun, keeps its state."""
        cell, project, steps = self.cells[place], self.projections[place], list(values.unbind())
        backwards = self.stock.bidirectional and place % 2
        for time in range(len(steps))[:: -1 if backwards else 1]:
            if len(state) == 2:
                hidden, memory = cell(steps[time], state)
                new = [project(hidden), memory]
            else:
                new = [cell(steps[time], state[0])]
            if present is not None:
                new = [a.where(present[time, :, None], b) for a, b in zip(new, state, strict=True)]
            state, steps[time] = new, new[0]
        return torch.stack(steps), state


def _opacus_cell(mode: str, stock: Any, suffix: str) -> nn.Module:
    from opacus.layers import dp_rnn  # slow, and only these networks need it

    sizes = stock.input_size, stock.hidden_size, stock.bias
    with torch.device("meta"):
        if mode.startswith("RNN"):
            cell: nn.Module = dp_rnn.DPRNNCell(*sizes, stock.nonlinearity)
        else:
            cell = (dp_rnn.DPLSTMCell if mode == "LSTM" else dp_rnn.DPGRUCell)(*sizes)
    for part in "ih", "hh":
        bias = getattr(stock, f"bias_{part}{suffix}", None)
        setattr(cell, part, _linear(getattr(stock, f"weight_{part}{suffix}"), bias))
    return cell


def _linear(weight: Any, bias: Any) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = weight, bias
    return layer


def _additive(mask: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=torch.float32).masked_fill(mask, -math.inf)
