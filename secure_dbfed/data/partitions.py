"""Dealing rows to simulated clients, and holding out test rows."""

import numpy as np

from secure_dbfed.errors import InputError

TEST_SHARE = 0.2
MOST_CLIENTS = 1000

_MOST_DRAWS = 1000


def hold_out(
    owners: np.ndarray, generator: np.random.Generator, units: np.ndarray | None = None
) -> np.ndarray:
    """Mark a fifth of each owner's rows as test rows. Rows of one unit stay on one side."""
    units = np.arange(len(owners)) if units is None else units
    _, first, unit_of_row = np.unique(units, return_index=True, return_inverse=True)
    held = np.zeros(len(first), bool)
    for owner in np.unique(owners):
        own = np.flatnonzero(owners[first] == owner)
        held[generator.permutation(own)[: round(TEST_SHARE * len(own))]] = True
    if not held.any():
        raise InputError("There are too few rows to hold any out. Add rows, or give --test.")
    return held[unit_of_row]


def kept_together(people: np.ndarray | None, copies: np.ndarray | None) -> np.ndarray | None:
    """Units for `hold_out` that part neither a person's rows nor the copies of an image."""
    if people is None or copies is None:
        return copies if people is None else people
    from scipy import sparse  # slow to import
    from scipy.sparse.csgraph import connected_components

    first, second = (np.unique(codes, return_inverse=True)[1] for codes in (people, copies))
    size = first.max() + second.max() + 2
    links = sparse.coo_array((np.ones(len(first)), (first, second + first.max() + 1)), (size, size))
    return np.asarray(connected_components(links, directed=False)[1][first])


def deal(
    strata: np.ndarray,
    clients: int,
    alpha: float | None,
    generator: np.random.Generator,
    people: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Each client's row numbers: equal and random, or with Dirichlet shares of every stratum.

    With `people`, all rows of a person go where the first one does.
    """
    if people is not None:
        _, first, person_of_row = np.unique(people, return_index=True, return_inverse=True)
        dealt = deal(strata[first], clients, alpha, generator)
        return {name: np.flatnonzero(np.isin(person_of_row, own)) for name, own in dealt.items()}
    if clients > len(strata):
        raise InputError(
            f"There are more sites ({clients:,}) than training rows or people ({len(strata):,}). "
            "Lower --clients."
        )
    require_few_clients(clients)
    owners = np.empty(len(strata), np.int64)
    if alpha is None:
        owners[generator.permutation(len(strata))] = np.arange(len(strata)) % clients
    else:
        draws = (_dirichlet(strata, clients, alpha, generator) for _ in range(_MOST_DRAWS))
        full = next((own for own in draws if np.bincount(own, minlength=clients).all()), None)
        if full is None:
            raise InputError(
                f"Each of {_MOST_DRAWS} draws of the partition leaves a site empty, with no "
                "rows. Raise the Dirichlet alpha, or lower --clients."
            )
        owners = full
    return {f"client-{client}": np.flatnonzero(owners == client) for client in range(clients)}


def _dirichlet(
    strata: np.ndarray, clients: int, alpha: float, generator: np.random.Generator
) -> np.ndarray:
    owners = np.empty(len(strata), np.int64)
    for stratum in np.unique(strata):
        rows = np.flatnonzero(strata == stratum)
        shares = generator.dirichlet(np.full(clients, alpha))
        owners[rows] = generator.choice(clients, len(rows), p=shares)
    return owners


def require_few_clients(clients: int) -> None:
    if clients > MOST_CLIENTS:
        raise InputError(
            f"{clients:,} sites are more than the limit of {MOST_CLIENTS:,}. "
            "Lower --clients, or partition by a column with fewer values."
        )
