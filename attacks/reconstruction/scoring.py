"""Compare guesses with real rows. No attack imports this.

A score alone proves nothing: a guess made without the update scores well too. Compare it with
the same guess's score on strangers' rows.
"""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from secure_dbfed.attacks.reconstruction.cells import read_cells
from secure_dbfed.attacks.reconstruction.spaces import Images, Rows, Space, Vectors

NUMBER_TOLERANCE = 0.025  # of a column's range, on its own scale
_LEAST_SQUARED_ERROR = 1e-10  # caps PSNR at 100 dB


def measure(space: Space) -> str:
    return {Images: "PSNR (dB)", Rows: "share of cells", Vectors: "cosine similarity"}[type(space)]


def similarity(space: Space, guesses: Tensor, candidates: Tensor) -> np.ndarray:
    """[guesses, candidates] in the space's measure. Higher is closer."""
    guesses, candidates = (rows.detach().cpu().flatten(1) for rows in (guesses, candidates))
    if isinstance(space, Rows):
        cells = read_cells(space, candidates)
        table = torch.stack(
            [_agree(guess, cells).double().mean(1) for guess in read_cells(space, guesses)]
        )
    elif isinstance(space, Images):
        errors = torch.stack([(candidates - guess).square().mean(1) for guess in guesses])
        table = -10 * errors.double().clamp(min=_LEAST_SQUARED_ERROR).log10()
    else:
        directions = functional.normalize(candidates.double())
        table = torch.stack(
            [(directions * guess).sum(1) for guess in functional.normalize(guesses.double())]
        )
    return table.numpy()


def pairs(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The guesses and candidates of the one-to-one matching with the highest total."""
    guesses, candidates = linear_sum_assignment(table, maximize=True)
    return guesses, candidates


def matched(table: np.ndarray) -> float:
    return float(table[pairs(table)].sum() / min(table.shape))


def lineup_ranks(space: Space, guesses: Tensor, truth: Tensor, strangers: Tensor) -> np.ndarray:
    """Each matched row's place among the strangers, by closeness to its guess. Ties go behind."""
    table = similarity(space, guesses, truth)
    chosen, rows = pairs(table)
    rivals = similarity(space, guesses, strangers)[chosen]
    return np.asarray(1 + (rivals >= table[chosen, rows, None]).sum(1))


def agreeing_cells(space: Rows, guesses: Tensor, truths: Tensor) -> np.ndarray:
    """[rows, columns], for rows that are already paired."""
    return _agree(read_cells(space, guesses.cpu()), read_cells(space, truths.cpu())).numpy()


def _agree(first: Tensor, second: Tensor) -> Tensor:
    """Categories' slots, and a missing number, lie at least 1 from any other value."""
    return (first - second).abs() <= NUMBER_TOLERANCE
