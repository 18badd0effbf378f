"""Table rows from the gradient of a first linear layer, which is a histogram of their cells.

Each row adds its error to the slot of every one of its cells. So the attack takes the histogram
apart row by row: cells that hold the same error belong together. That needs no search through the
network, and is quick enough to be tried on many updates.
"""

from functools import lru_cache

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from secure_dbfed.attacks.reconstruction.labels import head_gradient
from secure_dbfed.attacks.reconstruction.observation import Observation, by_parameter, read_evidence
from secure_dbfed.attacks.reconstruction.spaces import MISSING, Rows, write_cell, write_cells
from secure_dbfed.data.encoding import grids

_EMPTY_COST = 1000  # of a slot without any gradient, which no row can have
_FEWEST_PLACES = 81  # of a number, well within the scoring's tolerance


def first_linear(network: nn.Module) -> nn.Linear | None:
    """If it is trained. Only a Sequential shows that the layer reads the inputs themselves."""
    layers = network if isinstance(network, nn.Sequential) else ()
    first = next((layer for layer in layers if not isinstance(layer, nn.Flatten)), None)
    return first if isinstance(first, nn.Linear) and first.weight.requires_grad else None


def is_whole_model(network: nn.Module) -> bool:
    """Whether that layer is all there is, as in an additive model."""
    first = first_linear(network)
    return first is not None and first is list(network.children())[-1]


def is_readable(network: nn.Module, rows: int) -> bool:
    """A deeper network's other layers help to part several rows, so there a search does better."""
    return is_whole_model(network) or (rows == 1 and first_linear(network) is not None)


class _Cells:
    """Every cell that a row may have, as the inputs that it sets."""

    def __init__(self, space: Rows) -> None:
        values, blocks = [], []
        for column, slots in space.columns:
            own = torch.arange(slots.stop - slots.start, dtype=torch.float32)
            if column.is_quantity:
                gaps = max(grids(column)) - 1
                places = torch.linspace(0, 1, 1 + gaps * max(2, -(-_FEWEST_PLACES // gaps)))
                own = torch.cat([torch.tensor([MISSING]), places])
            block = write_cell(column, slots, own).double().numpy()
            block[:, 1] *= not column.is_quantity  # the scaled value, which all rows add to
            values.append(own.numpy())
            blocks.append(sparse.csr_array(block))
        self.values, self.inputs = np.concatenate(values), sparse.block_diag(blocks, "csr")
        self.used = np.asarray(self.inputs.sum(0)).ravel() > 0
        self.squares = np.asarray(self.inputs.power(2).sum(1)).ravel()
        self._sizes = [len(own) for own in values]
        self._starts = np.cumsum([0, *self._sizes[:-1]])
        self._by_input = self.inputs.T.tocsr()

    def nearest(self, histogram: np.ndarray, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cell of each column whose inputs are closest to these, and the row that they make."""
        fits = 2 * (self.inputs @ histogram) - costs
        best = np.flatnonzero(fits == np.maximum.reduceat(fits, self._starts).repeat(self._sizes))
        chosen, marks = best[np.searchsorted(best, self._starts)], np.zeros(len(fits))
        marks[chosen] = 1
        return chosen, self._by_input @ marks


_cells_of = lru_cache(maxsize=1)(_Cells)


def read_rows(seen: Observation, space: Rows) -> tuple[Tensor, Tensor]:
    """The inputs, and each row's output number."""
    evidence, cells, first = read_evidence(seen), _cells_of(space), first_linear(seen.network)
    (name,) = (name for name, one in seen.trained.items() if first and one is first.weight)
    left = by_parameter(seen, evidence.gradient)[name].numpy() * cells.used  # [units, inputs]
    empty = by_parameter(seen, evidence.untouched)[name].all(0).numpy()
    costs = cells.squares + _EMPTY_COST * (cells.inputs @ empty)
    count = min(seen.rows, space.most_rows)
    errors, rows = np.zeros((count, len(left))), np.zeros((count, left.shape[1]))
    chosen = np.zeros((count, len(space.columns)), np.int64)
    for refit in False, True:
        for row in range(count):
            left += np.outer(errors[row], rows[row])
            error = errors[row] if refit else _next_error(left, cells, costs, count - row)
            chosen[row], rows[row] = cells.nearest(error @ left / (error @ error + 1e-300), costs)
            # Refitted at once, the first rows would take all that the common cells hold.
            errors[row] = left @ rows[row] / (rows[row] @ rows[row]) if refit else error
            left -= np.outer(errors[row], rows[row])
    if not is_whole_model(seen.network):
        errors = head_gradient(seen, evidence)[0].reshape(1, -1)
    outputs = errors[:, : seen.objective.task_outputs].argmin(1)  # a row lowers its own class
    return write_cells(space, torch.from_numpy(cells.values[chosen])), torch.from_numpy(outputs)


def _next_error(left: np.ndarray, cells: _Cells, costs: np.ndarray, rows: int) -> np.ndarray:
    """Along the main direction of what is left, and of the size that one of so many rows has."""
    direction = np.linalg.eigh(left @ left.T)[1][:, -1]
    along = direction @ left
    unit = np.abs(along).max() + 1e-300
    options = [cells.nearest(sign * along / unit, costs)[1] for sign in (1, -1)]
    row = max(options, key=lambda option: abs(along @ option))
    size = min(np.abs(along).sum() / row.sum() / rows, abs(along @ row) / (row @ row))
    return np.asarray(direction * np.copysign(size, along @ row))
