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
    """All rows of a person go to the same side."""
    if not share:
        return dataset
    generator = np.random.default_rng([seed, 1])  # another stream than the split's
    clients, held = {}, []
    for name, rows in dataset.clients.items():
        units = np.arange(len(rows)) if rows.people is None else rows.people
        everyone = np.unique(units)
        chosen = generator.permutation(len(everyone))[: int(share * len(everyone))]
        aside = np.isin(units, everyone[chosen])
        clients[name] = rows.select(np.flatnonzero(~aside))
        if aside.any():
            held.append(rows.select(np.flatnonzero(aside)))
    if not held:
        raise InputError(
            "There are too few rows to set any aside. Use --validation 0, without --patience."
        )
    notices = replace(dataset.notices, not_covered=[*dataset.notices.not_covered, NOT_COVERED])
    return replace(dataset, clients=clients, validation=pooled(*held), notices=notices)
