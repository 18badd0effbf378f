"""Compare guesses with real rows. No attack imports this.

A score alone proves nothing: a guess made without the update scores well too. Compare it with
the same guess's score on strangers' rows.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from secure_dbfed.attacks.reconstruction.attack import Reconstruction
from secure_dbfed.attacks.reconstruction.spaces import Images, Rows, Space, Tokens, read_cells
from secure_dbfed.attacks.verdicts import Evidence, rank_test

NUMBER_TOLERANCE = 0.025  # of a column's range, on its own scale
_LEAST_SQUARED_ERROR = 1e-10  # caps PSNR at 100 dB
LINEUP = 500
_DECOYS_OF_A_TRIAL = 200


def similarity(space: Space, guesses: Tensor, candidates: Tensor) -> np.ndarray:
    """[guesses, candidates] in the space's measure. Higher is closer."""
    guesses, candidates = (rows.detach().cpu().flatten(1) for rows in (guesses, candidates))
    if isinstance(space, Rows):
        guesses, candidates = read_cells(space, guesses), read_cells(space, candidates)
    if isinstance(space, Rows | Tokens):
        table = torch.stack([agree(guess, candidates).double().mean(1) for guess in guesses])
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
    return _ranks(similarity(space, guesses, truth), similarity(space, guesses, strangers))


def _ranks(table: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    chosen, rows = pairs(table)
    return np.asarray(1 + (rivals[chosen] >= table[chosen, rows, None]).sum(1))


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
    guesses = [trial.guess.inputs for trial in trials]
    ends = np.cumsum([len(one) for one in guesses])[:-1]
    tables = np.split(similarity(space, torch.cat(guesses), candidates), ends)
    each = list(zip(tables, (trial.chosen for trial in trials), strict=True))

    def decoy(table: np.ndarray, chosen: np.ndarray) -> float:
        return matched(table[:, generator.choice(len(candidates), len(chosen), replace=False)])

    def mixed_decoys() -> Iterator[float]:
        """A few decoys of each trial combine in many ways. With the truth among them, as one more
        choice that was drawn alike, the test stays exact.
        """
        count = max(_DECOYS_OF_A_TRIAL, math.ceil((30 / level) ** (1 / len(trials))))
        pools = np.c_[scores, [[decoy(*one) for _ in range(count)] for one in each]]
        while True:
            picks = generator.integers(1 + count, size=(_DECOYS_OF_A_TRIAL, len(pools)))
            yield from pools[np.arange(len(pools)), picks].mean(1).tolist()

    scores = [matched(table[:, chosen]) for table, chosen in each]
    draw = mixed_decoys().__next__ if len(trials) > 1 else lambda: decoy(*each[0])
    evidence = rank_test(float(np.mean(scores)), draw, level)
    if len(trials[0].guess.inputs) < len(trials[0].chosen):
        return evidence  # each guess picks the best of many true rows, which would flatter its rank
    ranks = np.concatenate([_ranks(t[:, chosen], np.delete(t, chosen, 1)) for t, chosen in each])
    details = {
        "lineup_rank": float(np.median(ranks)),
        "lineup_size": len(candidates) - len(trials[0].chosen) + 1,
    }
    return replace(evidence, details=details)
