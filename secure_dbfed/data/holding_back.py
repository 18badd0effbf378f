"""Training rows that the model is not fitted to, so that they show its recall on new people.

Without DP a network learns the positive rows that it sees. A cut-off that finds 80% of those
found 69% to 79% of new ones.
"""

from dataclasses import replace

import numpy as np

from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.hashing import uniform
from secure_dbfed.data.partitions import HOLDING_BACK

HELD_BACK_SHARE = 0.2


def with_rows_held_back(dataset: Dataset, seed: int) -> Dataset:
    """A person's rows stay together. A site that would have nothing to train on holds none back."""
    assert dataset.units is not None
    is_held = uniform(dataset.units.keys, seed, HOLDING_BACK) < HELD_BACK_SHARE
    ends = np.cumsum([len(rows) for rows in dataset.clients.values()])
    fitted, held = {}, {}
    for (name, rows), own in zip(dataset.clients.items(), np.split(is_held, ends), strict=False):
        marked = own & ~own.all()
        fitted[name], held[name] = (rows.select(np.flatnonzero(one)) for one in (~marked, marked))
    return replace(dataset, clients=fitted, held_back=held, units=None)
