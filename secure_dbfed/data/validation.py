"""Validation rows: taken from each site's training rows, and used only to choose."""

from dataclasses import replace

import numpy as np

from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.pooling import pooled
from secure_dbfed.errors import InputError

NOT_COVERED = (
    "validation rows: nothing is trained on them, but their metrics are exact, and may choose "
    "the round or the run that is kept"
)


def set_aside(dataset: Dataset, share: float, seed: int) -> Dataset:
    """All rows of a person go to the same side, at whichever sites they are."""
    if not share:
        return dataset
    generator = np.random.default_rng([seed, 1])  # another stream than the split's
    clients, held = {}, []
    seen = chosen = np.zeros(0, np.int64)
    for name, rows in dataset.clients.items():
        units = len(seen) + np.arange(len(rows)) if rows.people is None else rows.people
        new = np.unique(units[~np.isin(units, seen)])
        drawn = new[generator.permutation(len(new))[: int(share * len(new))]]
        seen, chosen = np.append(seen, new), np.append(chosen, drawn)
        if (aside := np.isin(units, chosen)).all():
            raise InputError(f"Every row of {name} would be set aside. Lower --validation.")
        clients[name] = rows.select(np.flatnonzero(~aside))
        if aside.any():
            held.append(rows.select(np.flatnonzero(aside)))
    if not held:
        raise InputError(
            "There are too few rows to set any aside. Use --validation 0, without --patience."
        )
    notices = replace(dataset.notices, not_covered=[*dataset.notices.not_covered, NOT_COVERED])
    return replace(dataset, clients=clients, validation=pooled(*held), notices=notices)
