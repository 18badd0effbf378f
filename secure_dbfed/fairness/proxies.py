"""How well one column alone tells a group from the others, from counts by bin and group."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from secure_dbfed.fairness.sections import Proxy

LEAST_STRENGTH = 0.6  # a balanced accuracy, for which guessing gives 0.5
_FALSE_ALARMS = 0.01  # the chance that any column which tells nothing is named
_FEWEST_ROWS, _FEWEST_DEVIATIONS = 50, 8
_MOST_NAMED = 5


class ColumnBins(NamedTuple):
    matrix: Any  # sparse, from a row's inputs to its bins, which weigh 1 in each column
    places: Mapping[str, slice]  # of each column's bins
    sides: Mapping[str, np.ndarray]  # marks the groups that share one value of a sensitive column


def strongest_proxies(
    tables: Mapping[str, np.ndarray],
    sides: Mapping[str, np.ndarray],
    variance: float,
    effect: float,
) -> list[Proxy] | None:
    """`tables` are each column's counts[bin, group], with `variance` of noise in every cell.

    `effect` is the design effect of people with several rows. The result is None if none of the
    `sides` has rows enough to tell.
    """
    # Every column counts each row once, and one with fewer bins does so with less noise.
    precisions = np.array([1 / len(table) for table in tables.values()])
    sizes = np.average([table.sum(0) for table in tables.values()], 0, precisions)
    doubt = variance / precisions.sum()

    def is_clear(marked: np.ndarray) -> bool:
        least = max(_FEWEST_ROWS * effect, _FEWEST_DEVIATIONS * np.sqrt(doubt * marked.sum()))
        return bool(sizes[marked].sum() >= least)

    if not (
        clear := {name: own for name, own in sides.items() if is_clear(own) and is_clear(~own)}
    ):
        return None
    level, found = _FALSE_ALARMS / 2 / len(tables) / len(clear), []
    for column, table in tables.items():
        strengths, pooled = {}, (table.sum(1) / sizes.sum()).clip(0, 1)
        for name, own in clear.items():
            apart, spread = np.zeros((2, len(table)))
            for sign, marked in (1, own), (-1, ~own):
                rows, noise = sizes[marked].sum(), marked.sum() * (variance + doubt * pooled**2)
                apart += sign * table[:, marked].sum(1) / rows
                spread += effect * pooled / rows + noise / rows**2
            distance = sure_distance(apart, np.sqrt(spread.clip(0)), level)
            strengths[name] = round((1 + min(distance, 1)) / 2, 2)
        group = max(strengths, key=strengths.__getitem__)
        found.append(Proxy(column=column, group=group, balanced_accuracy=strengths[group]))
    found.sort(key=lambda proxy: -proxy.balanced_accuracy)
    return [proxy for proxy in found if proxy.balanced_accuracy >= LEAST_STRENGTH][:_MOST_NAMED]


def sure_distance(apart: np.ndarray, error: np.ndarray, level: float) -> float:
    """The total variation between two spreads, as far as it stands out of each bin's `error`.

    Between equal spreads it is above 0 with a chance of at most twice the `level`.
    """
    from scipy.special import chdtri, ndtri  # slow to import

    bins, apart, error = len(apart), apart[error > 0], error[error > 0]
    # Either single bins stand out, or many small differences do together, as in postcodes.
    sure = apart * (np.abs(apart) > -ndtri(level / 2 / bins) * error)
    distance = max(sure.clip(0).sum(), -sure.clip(None, 0).sum())
    if ((apart / error) ** 2).sum() > chdtri(len(apart), level):
        distance = max(distance, (np.abs(apart) - np.sqrt(2 / np.pi) * error).sum() / 2)
    return float(distance) + 0.0
