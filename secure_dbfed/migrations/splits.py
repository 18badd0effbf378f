"""The split by position, which a run that began with it needs in order to find its rows again."""

import numpy as np

from secure_dbfed.errors import InputError


def held_out(
    owners: np.ndarray,
    generator: np.random.Generator,
    people: np.ndarray | None,
    copies: np.ndarray | None,
) -> np.ndarray:
    """A fifth of each owner's rows, parting neither a person's rows nor the copies of an image."""
    units = copies if people is None else people
    if people is not None and copies is not None:
        from scipy import sparse  # slow to import
        from scipy.sparse.csgraph import connected_components

        first, second = (np.unique(codes, return_inverse=True)[1] for codes in (people, copies))
        size, ends = first.max() + second.max() + 2, (first, second + first.max() + 1)
        links = sparse.coo_array((np.ones(len(first)), ends), (size, size))
        units = connected_components(links, directed=False)[1][first]
    units = np.arange(len(owners)) if units is None else units
    _, first, unit_of_row = np.unique(units, return_index=True, return_inverse=True)
    held = np.zeros(len(first), bool)
    for owner in np.unique(owners):
        own = np.flatnonzero(owners[first] == owner)
        held[generator.permutation(own)[: round(0.2 * len(own))]] = True
    return held[unit_of_row]


def dealt(
    strata: np.ndarray,
    sites: int,
    alpha: float | None,
    generator: np.random.Generator,
    people: np.ndarray | None,
) -> np.ndarray:
    """Each row's site. All rows of a person go where the first one does."""
    if people is not None:
        _, first, person_of_row = np.unique(people, return_index=True, return_inverse=True)
        return dealt(strata[first], sites, alpha, generator, None)[person_of_row]
    owners = np.empty(len(strata), np.int64)
    if alpha is None:
        owners[generator.permutation(len(strata))] = np.arange(len(strata)) % sites
        return owners
    for _ in range(1000):
        for stratum in np.unique(strata):
            rows = np.flatnonzero(strata == stratum)
            shares = generator.dirichlet(np.full(sites, alpha))
            owners[rows] = generator.choice(sites, len(rows), p=shares)
        if np.bincount(owners, minlength=sites).all():
            return owners
    raise InputError("The data has changed since the run began. Restore it.")


def set_aside(sites: np.ndarray, share: float, seed: int, people: np.ndarray | None) -> np.ndarray:
    """The validation rows among training rows."""
    generator, units = np.random.default_rng([seed, 1]), np.arange(len(sites))
    units = units if people is None else people
    seen = chosen = np.zeros(0, np.int64)
    for site in np.unique(sites):
        new = np.setdiff1d(units[sites == site], seen)
        drawn = new[generator.permutation(len(new))[: int(share * len(new))]]
        seen, chosen = np.append(seen, new), np.append(chosen, drawn)
    return np.isin(units, chosen)
