"""How much people's several rows can multiply the noise, by the rule that a run follows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from secure_dbfed.stages.people import MOST_ROWS, limited

USUAL_MEANS = 1.0, 1.5, 2.5, 5.0  # rows of a person, unless they are stated

_LONG_TAIL = 0.25  # the shape of a negative binomial, which is 1 for a geometric one
_DRAWS, _UNLUCKY = 200, 0.025


class Weight(NamedTuple):
    """Of one person in the test counts. All are 1 if each has one row."""

    most: float = 1.0  # rows that count, by which the noise in a count of rows is multiplied
    noise: float = 1.0  # the same for a count of people
    effect: float = 1.0  # so many people say as much as one independent row


def weights(people: int, deviation: float, mean: float | None) -> tuple[Weight, Weight]:
    """The least and the most. `deviation` is that in the count of people by their rows."""
    generator, rows = np.random.default_rng(0), np.arange(1, 4 * MOST_ROWS[-1])
    bins, ends = np.searchsorted(MOST_ROWS[:-1], rows), []
    for shares in (one for own in ([mean] if mean else USUAL_MEANS) for one in _mixes(rows, own)):
        counts, found = people * np.bincount(bins, shares), []
        for noise in generator.normal(0, deviation, (_DRAWS, len(counts))):
            run = limited(counts + noise, deviation)
            counted = shares @ np.minimum(rows, run.most)
            found.append((run.most, run.most / counted, run.design_effect / counted))
        ends += [*np.quantile(found, [_UNLUCKY, 1 - _UNLUCKY], axis=0, method="nearest")]
    least, most = (pick(ends, 0).clip(1).round(2).tolist() for pick in (np.min, np.max))
    return Weight(*least), Weight(*most)


def _mixes(rows: np.ndarray, mean: float) -> Iterator[np.ndarray]:
    """The shares of people with so many rows: all about alike, and then ever less so."""
    from scipy.stats import nbinom  # slow to import

    yield (1 - np.abs(rows - mean)).clip(0)
    for shape in (1, _LONG_TAIL):
        yield nbinom.pmf(rows - 1, shape, shape / (shape + mean - 1))
