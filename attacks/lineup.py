"""Score reconstructions in a line-up. This is the first place where a guess meets the truth."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from secure_dbfed.attacks.reconstruction import scoring
from secure_dbfed.attacks.reconstruction.attack import Reconstruction
from secure_dbfed.attacks.reconstruction.spaces import Space
from secure_dbfed.attacks.verdicts import Evidence, rank_test

LINEUP = 500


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
    tables = [scoring.similarity(space, trial.guess.inputs, candidates) for trial in trials]

    def score(choices: Sequence[np.ndarray]) -> float:
        pairs = zip(tables, choices, strict=True)
        return sum(scoring.matched(table[:, chosen]) for table, chosen in pairs) / len(tables)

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
        ranks += scoring.lineup_ranks(space, trial.guess.inputs, truth, strangers).tolist()
    details = {
        "lineup_rank": float(np.median(ranks)),
        "lineup_size": len(candidates) - len(trials[0].chosen) + 1,
    }
    return replace(evidence, details=details)
