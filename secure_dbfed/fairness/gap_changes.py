"""Which gaps are surely wider or narrower under one set of decisions than under another."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from secure_dbfed.fairness.bootstrap import CONFIDENCE
from secure_dbfed.fairness.confusion import Margins, parts_and_bases
from secure_dbfed.fairness.criteria import CRITERIA, Target
from secure_dbfed.fairness.measurable import FEWEST_RELIABLE_ROWS
from secure_dbfed.fairness.noised import deviations, rate_deviations
from secure_dbfed.notices import Code, Notice

LEAST_CHANGE = 0.01  # of a gap, that is worth a warning

_DRAWS = 200
_ROWS_OVER_NOISE = 10  # with fewer, a rate is too far from linear in its counts


class PairedCounts(NamedTuple):
    """Two decisions for each row. Most rows get the same twice, which cancels in a comparison."""

    counts: np.ndarray  # [group, true, decision, reference's decision]
    deviation: float = 0.0  # of the noise in each cell


def sure_changes(paired: PairedCounts, positive: int, effect: float = 1.0) -> dict[str, float]:
    """By criterion, the least that the decisions add to the reference's gap, or take off it.

    `effect` is the design effect of people with several rows. A change in doubt is left out.
    """
    counts, classes = paired.counts, paired.counts.shape[1]
    noise = rate_deviations(paired.deviation * classes**0.5, classes) * classes
    least = np.maximum(FEWEST_RELIABLE_ROWS * effect, _ROWS_OVER_NOISE * noise)
    is_measured = parts_and_bases(Margins.of(counts.sum(-1)))[1] >= least

    def rates(table: np.ndarray) -> np.ndarray:
        both = [Margins.of(table.sum(axis)).rates for axis in (-1, -2)]
        return np.where(is_measured, both, np.nan)

    generator, spread = np.random.default_rng(0), counts.clip(0) * effect + paired.deviation**2
    draws = (generator.normal(counts, spread**0.5) for _ in range(_DRAWS))
    seen = np.stack([rates(counts), *map(rates, draws)])  # [draw, decision, rate, group, class]
    changes: dict[str, float] = {}
    for target in map(Target, CRITERIA):
        own = seen[:, :, target.rates][..., target.judged(classes, positive)]
        pairs = own[:, :, :, :, None] - own[:, :, :, None]
        pairs = pairs[:, :, :, ~np.eye(len(counts), dtype=bool)].reshape(len(seen), 2, -1)
        new, old = pairs[:, :, np.isfinite(pairs).all((0, 1))].swapaxes(0, 1)
        for sign, wider, other in ((1, new, old), (-1, old, new)) if new.size else ():
            if (excess := _least_excess(wider, other)) >= LEAST_CHANGE:
                changes[target.criterion] = sign * excess
    return changes


def _least_excess(first: np.ndarray, second: np.ndarray) -> float:
    """A lower bound on one gap less another, from [draw, pair of groups] with the observed first.

    The widest pair must lead every pair of the other. The bound allows for having chosen it.
    """
    leads = first[:, [first[0].argmax()]] - second
    reach = deviations(1 - (1 - CONFIDENCE) / first.shape[1])
    return float((leads[0] - reach * leads[1:].std(0)).min())


def widening_notices(changes: Mapping[str, float], against: str) -> Iterator[Notice]:
    """`changes` are as `sure_changes` gives them. `against` opens the sentence."""

    def gaps(sign: int) -> str:
        sizes = {name: int(sign * change * 100) / 100 for name, change in changes.items()}
        return " and ".join(
            f"the gap in {name.replace('-', ' ')} by at least {size:.2f}"
            for name, size in sizes.items()
            if size > 0
        )

    if wider := gaps(1):
        narrower = f"narrowed {gaps(-1)}, but " if gaps(-1) else ""
        yield Notice.of(
            Code.DBFED_WIDENED_GAP,
            f"{against}, DBFed {narrower}widened {wider}. Choose the gap that matters for your "
            "use, and set a target for it with --fair.",
        )
