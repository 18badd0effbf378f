"""A model finds the positive rows that it was fitted to more often than new ones."""

from dataclasses import dataclass

import numpy as np

from secure_dbfed.fairness.calibration import LARGEST_LOG_ODDS

# In log-odds. They widen outwards, where a network that has learnt its rows by heart puts new ones.
EDGES = 4 * np.sinh(np.linspace(-1, 1, 1001) * np.arcsinh(LARGEST_LOG_ODDS / 4))
WHEN_FITTED = 3  # standard errors. Under DP the recall on new rows was lower by up to that many

_MOST_OF_THE_REST = 0.8  # of the way from a recall to 1, by which a margin may raise it


def recall_goal(recall: float, positives: float, noise: float, *, is_fitted: bool) -> float:
    """What to reach on so many independent positive rows, so that new ones reach `recall`."""
    sampling = np.sqrt(recall * (1 - recall) / positives) * (WHEN_FITTED if is_fitted else 1)
    return float(recall + min(np.hypot(sampling, noise), _MOST_OF_THE_REST * (1 - recall)))


@dataclass(frozen=True)
class Overfitting:
    """The positive rows in the bins around `EDGES`. At least one was held back."""

    fitted: np.ndarray
    held_back: np.ndarray

    def cut_off(self, recall: float, effect: float) -> float:
        """The highest log-odds that enough of the held-back rows reach."""
        found, rows = self.held_back[::-1].cumsum()[:-1], self.held_back.sum()
        goal = recall_goal(recall, rows / effect, 0, is_fitted=False)
        return float(EDGES[::-1][min(np.searchsorted(found, goal * rows), len(EDGES) - 1)])

    def needed_in_training(self, recall: float, effect: float) -> float:
        """The recall of the fitted rows at that cut-off."""
        found = self.fitted[1:][self.cut_off(recall, effect) <= EDGES].sum()
        most = recall + _MOST_OF_THE_REST * (1 - recall)
        return float(np.clip(found / max(self.fitted.sum(), 1), recall, most))
