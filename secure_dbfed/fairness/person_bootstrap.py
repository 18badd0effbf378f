"""Intervals where a person has several rows. Those rows are alike, so people are resampled."""

import numpy as np

from secure_dbfed.fairness.bootstrap import RESAMPLES
from secure_dbfed.fairness.confusion import Margins, ratio

_MOST_WEIGHTS = 2**22  # held at once


def resample_people(
    people: np.ndarray, cells: np.ndarray, size: int, count: int = RESAMPLES
) -> np.ndarray:
    """[count, size]: the rows in each cell, when every person is taken a Poisson number of times.

    `cells[..., row]` may put a row into several cells, or with -1 into none.
    """
    from scipy import sparse  # slow to import

    codes, cells = np.unique(people, return_inverse=True)[1], np.atleast_2d(cells)
    owners, counted = np.broadcast_to(codes, cells.shape), cells >= 0
    shape = codes.max(initial=0) + 1, size
    table = sparse.csr_array((np.ones(counted.sum()), (owners[counted], cells[counted])), shape)
    generator = np.random.default_rng(0)  # the same rows always get the same intervals
    batches = np.array_split(np.arange(count), min(count, 1 + count * shape[0] // _MOST_WEIGHTS))
    return np.concatenate([generator.poisson(1, (len(one), shape[0])) @ table for one in batches])


def resampled_margins(
    people: np.ndarray,
    groups: np.ndarray,
    labels: np.ndarray,
    predicted: np.ndarray,
    shape: tuple[int, int],
) -> Margins:
    size, first = shape[0] * shape[1], groups * shape[1]
    correct = np.where(labels == predicted, 2 * size + first + labels, -1)
    cells = np.stack([first + labels, size + first + predicted, correct])
    return Margins(*resample_people(people, cells, 3 * size).reshape(-1, 3, *shape).swapaxes(0, 1))


def as_independent(
    hits: np.ndarray, rows: np.ndarray, drawn_hits: np.ndarray, drawn_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The same rates on as many independent rows as would vary like these people's.

    An exact interval for those is Korn and Graubard's. Where a rate is 0 or 1 it does not vary,
    and all the rows of a person are then taken to be alike.
    """
    rate = np.nan_to_num(ratio(hits, rows))
    measured = ratio((drawn_hits - rate * drawn_rows).var(0), rows * rate * (1 - rate))
    effect = np.where(np.isnan(measured), ratio(drawn_rows.var(0), rows), measured)
    effect = np.nan_to_num(effect, nan=1.0).clip(1)
    return hits / effect, rows / effect


def design_effect(people: np.ndarray, values: np.ndarray) -> float:
    """How many times more the mean of `values` varies than it would for independent rows.

    Values that do not vary at all are taken to be alike within a person, as above.
    """
    codes = np.unique(people, return_inverse=True)[1]
    deviations = values - values.mean() if np.ptp(values) else np.ones(len(values))
    return max(1.0, float((np.bincount(codes, deviations) ** 2).sum() / (deviations**2).sum()))
