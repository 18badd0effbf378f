"""A model finds the positive rows that it was fitted to more often than new ones."""

from dataclasses import dataclass

import numpy as np

EDGES = np.linspace(-12, 12, 481)  # in log-odds
WHEN_FITTED = 3  # standard errors. Under DP the recall on new rows was lower by up to that many

_MOST_OF_THE_REST = 0.8  # of the way from a recall to 1, by which a margin may raise it


def recall_goal(recall: float, positives: float, noise: float, *, is_fitted: bool) -> float:
    """What to reach on so many independent positive rows, so that new ones reach `recall`."""
    sampling = np.sqrt(recall * (1 - recall) / positives) * (WHEN_FITTED if is_fitted else 1)
    return float(recall + min(np.hypot(sampling, noise), _MOST_OF_THE_REST * (1 - recall)))


@dataclass(frozen=True)
class Overfitting:
    """The positive rows in the bins around `EDGES`."""

    fitted: np.ndarray
    held_back: np.ndarray

    def needed_in_training(self, recall: float, effect: float) -> float:
        """The recall of the fitted rows at the cut-off that finds enough of the held-back ones."""
        fitted, held = (one[::-1].cumsum() for one in (self.fitted, self.held_back))
        goal = recall_goal(recall, max(held[-1], 1) / effect, 0, is_fitted=False)
        place = min(int(np.searchsorted(held, goal * max(held[-1], 1))), len(held) - 1)
        most = recall + _MOST_OF_THE_REST * (1 - recall)
        return float(np.clip(fitted[place] / max(fitted[-1], 1), recall, most))
