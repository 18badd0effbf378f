"""What a simulation settles beforehand, since it holds every site's rows."""

from dataclasses import replace

import numpy as np

from secure_dbfed.config.defaults import resolve
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.holding_back import with_rows_held_back
from secure_dbfed.data.pooling import pooled
from secure_dbfed.runs.plans import held_out_plans, plans_of
from secure_dbfed.store.folder import Part


def as_trained(config: TrainConfig, dataset: Dataset) -> Dataset:
    """The clients and rows that the method trains: `pooled` has one, with everyone's rows."""
    if config.holds_back_rows and not dataset.survey.by_position:
        dataset = with_rows_held_back(dataset, config.seed)
    if not config.pools_rows:
        return dataset
    return replace(
        dataset,
        clients={"pooled": pooled(*dataset.clients.values())},
        held_back={"pooled": pooled(*dataset.held_back.values())} if dataset.held_back else {},
        test_sites=np.zeros(len(dataset.test), np.int64),
        validation_sites=np.zeros(len(dataset.validation or ()), np.int64),
    )


def resolved(stated: TrainConfig, dataset: Dataset) -> TrainConfig:
    """For a simulation: the config with every default filled in."""
    sizes = list(dataset.sizes(private=stated.dp_epsilon is not None).values())
    images = len(dataset.test.inputs.shape) == 3
    if dataset.survey.by_position:  # a sweep of an earlier release goes on as it began
        stated = stated.changed(noise_test_counts=bool(stated.noise_test_counts))
    is_table = bool(dataset.schema) and not (images or dataset.survey.by_position)
    config = resolve(
        stated,
        sizes,
        images=images,
        columns=dataset.columns,
        codes=dataset.codes,
        table_classes=len(dataset.classes) * is_table,
    )
    return config.changed(group_priors=None) if dataset.survey.by_position else config


def planned(
    stated: TrainConfig, dataset: Dataset, *, may_lose_sites: bool = False
) -> dict[Part, list[PrivacyPlan]]:
    """Every plan under which a row can take part."""
    config, sizes = resolved(stated, dataset), dataset.sizes(private=True)
    plans = plans_of(
        config,
        sizes,
        sizes,
        len(dataset.classes),
        dataset.survey,
        may_lose_sites=may_lose_sites,
        by_person=dataset.by_person,
    )
    return {
        "training": plans,
        **held_out_plans(config, plans, dataset, may_lose_sites=may_lose_sites),
    }
