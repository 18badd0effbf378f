"""`describe` as a kind of run: its rows, its stages and its results."""

from typing import Any

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.cohort import cohort_columns
from secure_dbfed.data.examples import Dataset
from secure_dbfed.errors import InputError
from secure_dbfed.federation.stage import Stage
from secure_dbfed.results.description import write_description
from secure_dbfed.results.outcome import Outcome
from secure_dbfed.results.own_metrics import OwnMetrics
from secure_dbfed.runs.kinds import Kind
from secure_dbfed.stages.checks.stage import CheckingSites
from secure_dbfed.stages.cohort import Described, DescribingCohort
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.guides import DESCRIPTION_GUIDE


class Describing(Kind):
    guide = DESCRIPTION_GUIDE

    def stages(self, config: TrainConfig, dataset: Dataset) -> list[Stage[Any]]:
        if not (dataset.agreed and dataset.schema):
            raise InputError("Only a table can be described. Leave out any images with --drop.")
        columns = [
            Described(c.name, "category", levels)
            if levels
            else Described(
                c.name, str(c.type), (), c.min or 0, c.max or 0, c.scale == "log", c.integer
            )
            for c, levels in cohort_columns(dataset.schema)
        ]
        checks = CheckingSites(
            dataset.schema,
            stops=False,
            by_person=dataset.by_person,
            is_skewed=config.alpha is not None,
        )
        cohort = DescribingCohort(columns, is_private=config.dp_epsilon is not None)
        return [checks, cohort] if config.site_checks else [cohort]

    def write_results(self, folder: RunFolder, outcome: Outcome, metrics: OwnMetrics) -> None:
        write_description(folder, outcome)
