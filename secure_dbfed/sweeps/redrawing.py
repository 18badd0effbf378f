"""A partition of its own for each seed, so that error bars cover the luck of the draw."""

from dataclasses import replace

import numpy as np

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.pooling import pooled
from secure_dbfed.errors import InputError
from secure_dbfed.migrations import splits
from secure_dbfed.runs.sources import split_of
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
    """The test and validation rows stay as they are, and the first seed keeps its partition.

    Under DP the new sites are counted anew. A training that has begun keeps its own counts.
    """
    if not plan.redraw or seed == plan.seeds[0]:
        return dataset
    rows, survey = pooled(*dataset.clients.values()), dataset.survey
    split, units = split_of(plan.data_config.changed(seed=seed), survey=survey), dataset.units
    assert units is not None
    counted = units.one_row_each(np.ones(len(rows), bool))
    if survey.by_position:
        strata = rows.groups * len(dataset.classes) + rows.labels
        generator = np.random.default_rng([seed, 2])
        sites = splits.dealt(strata, split.clients, split.alpha, generator, rows.people)
    else:
        sites = split.dealt(units, counted)
    if surveyor := survey.sizes and split_of(plan.data_config).surveyor:
        again = surveyor.count(list(dataset.clients), sites[counted])
        spent = {"sizes": again.sizes, "epsilon": survey.epsilon + again.epsilon}
        survey = survey.model_copy(update=spent)
    clients = {n: rows.select(np.flatnonzero(sites == i)) for i, n in enumerate(dataset.clients)}
    return replace(dataset, clients=clients, survey=survey, units=None)
