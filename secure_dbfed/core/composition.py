"""The ε of several runs on the same rows, whose plans were all fixed before the first began."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from secure_dbfed.core.accounting import accountant_error, history_of, prv_epsilon, rdp_epsilon
from secure_dbfed.core.lifetime import renyi_cost, renyi_to_epsilon
from secure_dbfed.core.release import Release
from secure_dbfed.errors import InputError

_ORDERS = (1.25, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 8, 12, 16, 24, 32, 64, 128)
_LARGEST_FOR_PRV = 200  # e^ε leaves float64 soon after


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
    if loose <= _LARGEST_FOR_PRV:
        # PRV's grid grows with ε over its error, which it adds to the bound.
        error = max(accountant_error(loose / 2), loose / 1000)
        with suppress(InputError):
            bounds.append((prv_epsilon(history, delta, error), "Opacus PRV"))
    return Composition(*min(bounds), merged)


def worst_total(runs: Sequence[Sequence[Sequence[Release]]], delta: float) -> float:
    """The ε of `runs[run][client]` for a row that may be at another client in each run."""
    distinct = [list(dict.fromkeys(map(tuple, clients))) for clients in runs]
    if all(len(clients) == 1 for clients in distinct):
        return compose(chain(*(clients[0] for clients in distinct)), delta).epsilon
    # Rényi costs are numbers, so each run's worst client can be taken at every order.
    return min(
        sum(max(renyi_cost(own, order) for own in clients) for clients in distinct)
        + renyi_to_epsilon(order, delta)
        for order in _ORDERS
    )
