"""Table rows, after TabLeak (Vero, Balunović, Dimitrov and Vechev, 2023).

Each cell is relaxed to a softmax over its slots. That fits numbers too: their knots sum to 1,
and their scaled value is a weighted sum of the knots. One long search replaces the paper's
ensemble, which recovers less for the same work on this encoding.
"""

import torch
from torch import Tensor

from secure_dbfed.attacks.reconstruction.histogram import first_linear
from secure_dbfed.attacks.reconstruction.observation import by_parameter
from secure_dbfed.attacks.reconstruction.search import Guess, Search, descend
from secure_dbfed.attacks.reconstruction.spaces import Rows, read_cells, write_cells
from secure_dbfed.data.encoding import grids

_RATE = 0.3


class _Relaxation:
    """From free logits to inputs in which the open slots of each column sum to 1."""

    def __init__(self, space: Rows, unused: Tensor, device: torch.device) -> None:
        (width,) = space.shape
        column_of, value_slot = torch.zeros(width, dtype=torch.long), torch.arange(width)
        knot_value, closed = torch.zeros(width), unused.clone()
        choices: list[Tensor] = []  # the slots of each softmax
        missing_slot = torch.full((width,), -1)  # for a fine knot, that of its column
        for column, slots in space.columns:
            own = torch.arange(slots.start, slots.stop)
            if not column.is_quantity:
                choices.append(own)
                continue
            knots, *fine = own[2:].split(grids(column))
            closed[own[1]], value_slot[knots] = True, own[1]
            knot_value[knots] = torch.linspace(-1, 1, len(knots))
            choices += torch.cat([own[:1], knots]), *fine
            missing_slot[own[2 + len(knots) :]] = own[0]
        for index, own in enumerate(choices):
            column_of[own] = index
            closed[own] &= not closed[own].all()
        self._columns, self._missing_slot = len(choices), missing_slot.to(device)
        self._column_of, self._value_slot = column_of.to(device), value_slot.to(device)
        self._knot_value, self._open = knot_value.to(device), (~closed).float().to(device)

    def inputs(self, logits: Tensor) -> Tensor:
        weights = logits.clamp(-30, 30).exp() * self._open
        totals = weights.new_zeros(len(logits), self._columns).index_add(
            1, self._column_of, weights
        )
        shares = weights / totals.index_select(1, self._column_of)
        shares = shares * (1 - shares[:, self._missing_slot] * (self._missing_slot >= 0))
        return shares.index_add(1, self._value_slot, shares * self._knot_value)


def recover_rows(search: Search, space: Rows, iterations: int) -> Guess:
    relaxation = _Relaxation(space, _unused_slots(search, space), search.device)
    logits = (0.3 * search.noise(*space.shape)).requires_grad_()
    cell_logits = search.cell_logits()

    def loss(done: float) -> Tensor:
        return search.mismatch(relaxation.inputs(logits), cell_logits.softmax(1))

    descend(loss, [logits, cell_logits], rate=_RATE, iterations=iterations, hurry=True)
    cells = read_cells(space, relaxation.inputs(logits.detach()))
    return write_cells(space, cells), cell_logits.argmax(1)


def _unused_slots(search: Search, space: Rows) -> Tensor:
    """A first linear layer has no gradient at the inputs that are zero in every row."""
    first = first_linear(search.seen.network)
    untouched = by_parameter(search.seen, search.evidence.untouched)
    for name, parameter in search.seen.trained.items():
        if first and parameter is first.weight:
            return untouched[name].all(0)
    return torch.zeros(space.shape, dtype=torch.bool)
