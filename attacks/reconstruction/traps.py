"""Trap weights, after Boenisch et al. (2023): a tampered model that copies rows into its gradient.

Each unit of the first layer fires for very few rows. Where it fires for one row only, its weights'
gradient is that row times its bias's gradient. A recovered row is then subtracted from the other
units that it fired, which leaves more of them with one row.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import nn

from secure_dbfed.models.objective import Objective
from secure_dbfed.models.spec import Weights

_ROWS_OF_A_UNIT = 2.5  # on average; fewer would leave rows that no unit sees
_QUIET = 1e-9  # so small a hidden layer leaves the logits, and each class's slope, as they were set
_SPARE_UNITS, _HEADS_TRIED = 1000, 5
_EXACT = 1e-4


def dense_path(network: nn.Module) -> list[str] | None:
    """The layers' names, if the network is `Linear` layers with a ReLU between each two."""
    if not isinstance(network, nn.Sequential):
        return None
    layers = [(n, one) for n, one in network.named_children() if not isinstance(one, nn.Flatten)]
    dense, between = layers[::2], layers[1::2]
    if all(type(one) is nn.Linear and one.bias is not None for _, one in dense) and all(
        type(one) is nn.ReLU for _, one in between
    ):
        return [name for name, _ in dense] if len(dense) > len(between) else None
    return None


@dataclass(frozen=True)
class Traps:
    weights: Weights
    layer: str
    slopes: np.ndarray  # of a unit's bias for one row that fires it, by the row's group and class

    @classmethod
    def laid(
        cls,
        honest: Weights,
        path: list[str],
        objective: Objective,
        own_rows: np.ndarray,
        batch_size: int,
        generator: np.random.Generator,
    ) -> "Traps":
        """`own_rows` are the attacker's, from the same population."""
        first, *middle, head = path
        weights = {name: np.zeros_like(values) for name, values in honest.items()}
        units = len(honest[f"{first}.bias"])
        directions, thresholds = _units(units, own_rows, batch_size, generator)
        weights[f"{first}.weight"][:] = _QUIET * directions
        weights[f"{first}.bias"][:] = -_QUIET * thresholds
        for name in middle:  # each passes on the mean of its inputs
            weights[f"{name}.weight"][:] = 1 / honest[f"{name}.weight"].shape[1]
        # A slope near zero would be lost in the rounding of the others.
        pull, logits = max(
            generator.normal(size=(_HEADS_TRIED, 2, objective.outputs)),
            key=lambda one: _evenness(_slopes(objective, one[1]) @ one[0]),
        )
        weights[f"{head}.weight"][:], weights[f"{head}.bias"][:] = pull[:, None], logits
        width = honest[f"{head}.weight"].shape[1]
        return cls(weights, first, _slopes(objective, logits) @ pull * width / units)

    def recover(self, gradient: Weights, rows: int) -> np.ndarray:
        """Up to `rows` guesses from the sum of the rows' gradients, with the certain ones first."""
        names = f"{self.layer}.weight", f"{self.layer}.bias"
        weight, bias = (self.weights[name].astype(np.float64) for name in names)
        products, slopes = (gradient[name].astype(np.float64) for name in names)
        least = np.abs(self.slopes).min()
        found: list[np.ndarray] = []
        while len(found) < rows:
            errors = np.abs(slopes[:, None] / self.slopes - 1).min(1)
            if errors[unit := errors.argmin()] > _EXACT:
                break
            row, slope = products[unit] / slopes[unit], slopes[unit]
            fired = weight @ row + bias > 0
            fired[unit] = True
            products[fired] -= slope * row
            slopes[fired] -= slope
            found.append(row)
        mixed = [unit for unit in np.argsort(-np.abs(slopes)) if abs(slopes[unit]) > least / 2]
        found += [products[unit] / slopes[unit] for unit in mixed]
        return np.stack(found[:rows] or [products[0]]).astype(np.float32)


def _units(
    count: int, rows: np.ndarray, batch_size: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Directions and thresholds. Of many random units, those that leave the fewest rows unseen."""
    spread, share = rows.std(0), min(0.5, _ROWS_OF_A_UNIT / batch_size)
    # Columns that most rows share would fire the same units for all of them.
    directions = generator.standard_normal((count + _SPARE_UNITS, len(spread)), np.float32)
    directions /= spread + spread.mean() + 1e-9
    heights = directions @ rows.T
    thresholds = np.quantile(heights, 1 - share, axis=1)
    fires, need, chosen = (heights > thresholds[:, None]).astype("f"), np.ones(len(rows), "f"), []
    for _ in range(count):
        chosen.append(best := int((fires @ need).argmax()))
        need *= 1 - fires[best] / 2
        fires[best] = 0
    return directions[chosen], thresholds[chosen]


def _evenness(slopes: np.ndarray) -> float:
    return float(np.abs(slopes).min() / np.abs(slopes).max())


def _slopes(objective: Objective, logits: np.ndarray) -> np.ndarray:
    """[cells, outputs]: the loss's gradient in these logits, for each group and class."""
    groups = max(objective.slices, objective.group_outputs)
    cells = torch.tensor([*product(range(objective.classes), range(groups))])
    outputs = torch.from_numpy(logits).repeat(len(cells), 1).requires_grad_()
    return torch.autograd.grad(objective.losses(outputs, *cells.T).sum(), outputs)[0].numpy()
