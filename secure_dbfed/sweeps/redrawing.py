"""A partition of its own for each seed, so that error bars cover the luck of the draw."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.pooling import pooled
from secure_dbfed.data.survey import Survey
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


def recounts(plan: SweepPlan, dataset: Dataset) -> dict[int, Survey]:
    """Under DP each later seed's sites are counted anew, once for all of its trainings."""
    first, surveyor, found = dataset.survey, split_of(plan.data_config).surveyor, {}
    for seed in plan.seeds[1:] if plan.redraw and surveyor else ():
        assert surveyor is not None
        sites, counted = _sites(plan, seed, dataset)
        again = surveyor.count(list(dataset.clients), sites[counted])
        spent = {"sizes": again.sizes, "epsilon": first.epsilon + again.epsilon}
        found[seed] = first.model_copy(update=spent)
    return found


def dealt_for(
    plan: SweepPlan, seed: int, dataset: Dataset, surveys: Mapping[int, Survey]
) -> Dataset:
    """The test and validation rows stay as they are, and the first seed keeps its partition."""
    if not plan.redraw or seed == plan.seeds[0]:
        return dataset
    rows, (sites, _) = pooled(*dataset.clients.values()), _sites(plan, seed, dataset)
    clients = {n: rows.select(np.flatnonzero(sites == i)) for i, n in enumerate(dataset.clients)}
    units = dataset.units and dataset.units.select(np.argsort(sites, kind="stable"))
    return replace(dataset, clients=clients, survey=surveys.get(seed, dataset.survey), units=units)


def _sites(plan: SweepPlan, seed: int, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Each training row's site, and one row of each unit."""
    split, units = (
        split_of(plan.data_config.changed(seed=seed), survey=dataset.survey),
        dataset.units,
    )
    assert units is not None
    counted = units.one_row_each(np.ones(len(units.keys), bool))
    if not split.by_position:
        return split.dealt(units, counted), counted
    rows, generator = pooled(*dataset.clients.values()), np.random.default_rng([seed, 2])
    strata = rows.groups * len(dataset.classes) + rows.labels
    return splits.dealt(strata, split.clients, split.alpha, generator, rows.people), counted
