"""A partition of its own for each seed, so that error bars cover the luck of the draw."""

from dataclasses import replace

import numpy as np

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.partitions import deal
from secure_dbfed.data.pooling import pooled
from secure_dbfed.errors import InputError
from secure_dbfed.sweeps.plan import SweepPlan


def require_dealt_rows(plan: SweepPlan, config: TrainConfig, dataset: Dataset) -> None:
    if plan.redraw and (
        len(config.data) > 1 or dataset.ownership().known or config.partition_column
    ):
        raise InputError(
            "--redraw needs rows that are dealt at random to several sites, and these sites are "
            "given by the data. Leave it out."
        )


def dealt_for(plan: SweepPlan, seed: int, dataset: Dataset) -> Dataset:
    """The test and validation rows stay as they are, and the first seed keeps its partition."""
    if not plan.redraw or seed == plan.seeds[0]:
        return dataset
    rows, alpha = pooled(*dataset.clients.values()), plan.data_config.alpha
    strata = rows.groups * len(dataset.classes) + rows.labels
    generator = np.random.default_rng([seed, 2])  # another stream than the split's
    dealt = deal(strata, len(dataset.clients), alpha, generator, rows.people)
    return replace(dataset, clients={name: rows.select(own) for name, own in dealt.items()})
