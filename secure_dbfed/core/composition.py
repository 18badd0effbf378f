"""The ε of several runs on the same rows, whose plans were all fixed before the first began."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from secure_dbfed.core.accounting import accountant_error, history_of, prv_epsilon, rdp_epsilon
from secure_dbfed.core.release import Release
from secure_dbfed.errors import InputError

LARGEST_FOR_PRV = 200  # e^ε leaves float64 soon after


class Composition(NamedTuple):
    epsilon: float
    accountant: str
    releases: list[Release]


def compose(releases: Iterable[Release], delta: float) -> Composition:
    """Both accountants give upper bounds, so the lower of the two is one."""
    counts: Counter[Release] = Counter()
    for release in releases:
        counts[release.model_copy(update={"count": 0})] += release.count
    merged = [kind.model_copy(update={"count": count}) for kind, count in counts.items()]
    history = history_of(merged)
    loose = rdp_epsilon(history, delta) if history else 0.0
    bounds = [(loose, "Opacus RDP")]
    if loose <= LARGEST_FOR_PRV:
        # PRV's grid grows with ε over its error, which it adds to the bound.
        error = max(accountant_error(loose / 2), loose / 1000)
        with suppress(InputError):
            bounds.append((prv_epsilon(history, delta, error), "Opacus PRV"))
    return Composition(*min(bounds), merged)
