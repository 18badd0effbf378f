"""The last sum of a run: the model's errors on the test rows. No method sees it."""

from dataclasses import dataclass

import numpy as np

from secure_dbfed.fairness.scoring import ScoreCounts


@dataclass(frozen=True)
class Evaluated:
    """Counts of all sites' test rows."""

    confusion: np.ndarray  # [table, group, true, predicted]: with any rule, and then without it
    noise: float  # the deviation in each of its cells
    scores: ScoreCounts | None
