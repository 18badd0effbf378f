"""Compare guesses with real rows. No attack imports this.

A score alone proves nothing: a guess made without the update scores well too. Compare it with
the same guess's score on strangers' rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from secure_dbfed.attacks.reconstruction.attack import Reconstruction
from secure_dbfed.attacks.reconstruction.spaces import Images, Rows, Space, read_cells
from secure_dbfed.attacks.verdicts import Evidence, rank_test

NUMBER_TOLERANCE = 0.025  # of a column's range, on its own scale
_LEAST_SQUARED_ERROR = 1e-10  # caps PSNR at 100 dB
LINEUP = 500


def similarity(space: Space, guesses: Tensor, candidates: Tensor) -> np.ndarray:
    """[guesses, candidates] in the space's measure. Higher is closer."""
    guesses, candidates = (rows.detach().cpu().flatten(1) for rows in (guesses, candidates))
    if isinstance(space, Rows):
        cells = read_cells(space, candidates)
        table = torch.stack(
            [agree(guess, cells).double().mean(1) for guess in read_cells(space, guesses)]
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


def pairs(table: np.ndarray) -> tuple[np.ndarray, ...]:
    """The guesses and candidates of the one-to-one matching with the highest total."""
    return tuple(linear_sum_assignment(table, maximize=True))


def matched(table: np.ndarray) -> float:
    return float(table[pairs(table)].sum() / min(table.shape))


def lineup_ranks(space: Space, guesses: Tensor, truth: Tensor, strangers: Tensor) -> np.ndarray:
    """Each matched row's place among the strangers, by closeness to its guess. Ties go behind."""
    table = similarity(space, guesses, truth)
    chosen, rows = pairs(table)
    rivals = similarity(space, guesses, strangers)[chosen]
    return np.asarray(1 + (rivals >= table[chosen, rows, None]).sum(1))


def agree(first: Tensor, second: Tensor) -> Tensor:
    """Categories' slots, and a missing number, lie at least 1 from any other value."""
    return (first - second).abs() <= NUMBER_TOLERANCE


@dataclass(frozen=True)
class Trial:
    guess: Reconstruction
    chosen: np.ndarray  # the candidates that were behind the update


def lineup_test(
    space: Space,
    trials: Sequence[Trial],
    candidates: Tensor,
    level: float,
    generator: np.random.Generator,
) -> Evidence:
    """For any other choice of candidates, a trial's update is a decoy: it came from other rows.

    So one reconstruction gives as many decoy scores as the level needs.
    """
    tables = [similarity(space, trial.guess.inputs, candidates) for trial in trials]

    def score(choices: Sequence[np.ndarray]) -> float:
        pairs = zip(tables, choices, strict=True)
        return sum(matched(table[:, chosen]) for table, chosen in pairs) / len(tables)

    def decoy_score() -> float:
        sizes = (len(trial.chosen) for trial in trials)
        return score([generator.choice(len(candidates), size, replace=False) for size in sizes])

    evidence = rank_test(score([trial.chosen for trial in trials]), decoy_score, level)
    if len(trials[0].guess.inputs) < len(trials[0].chosen):
        return evidence  # each guess picks the best of many true rows, which would flatter its rank
    ranks = []
    for trial in trials:
        inside = torch.from_numpy(np.isin(np.arange(len(candidates)), trial.chosen))
        truth, strangers = candidates[inside], candidates[~inside]
        ranks += lineup_ranks(space, trial.guess.inputs, truth, strangers).tolist()
    details = {
        "lineup_rank": float(np.median(ranks)),
        "lineup_size": len(candidates) - len(trials[0].chosen) + 1,
    }
    return replace(evidence, details=details)
