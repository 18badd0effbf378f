"""What differs between the kinds of run. `adapt` brings its own from its folder."""

from collections.abc import Iterable
from typing import Any

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.survey import Survey
from secure_dbfed.federation.stage import Stage
from secure_dbfed.models.spec import ModelSpec, Weights
from secure_dbfed.registry import from_adaptation
from secure_dbfed.results.outcome import Outcome
from secure_dbfed.results.own_metrics import OwnMetrics
from secure_dbfed.results.writing import write_results
from secure_dbfed.runs.sources import Supplied, load_dataset
from secure_dbfed.runs.specifying import spec_of
from secure_dbfed.store.folder import RunFolder


class Kind:
    """As it stands, a run of `train`."""

    guide = ""  # what it adds to the folder's README.txt

    def load(
        self,
        config: TrainConfig,
        supplied: Supplied,
        schema: Schema | None = None,
        site: str | None = None,
        survey: Survey | None = None,
    ) -> tuple[TrainConfig, Dataset]:
        return load_dataset(config, supplied, schema, site, survey)

    def first_model(
        self, config: TrainConfig, dataset: Dataset, sites: Iterable[str]
    ) -> tuple[ModelSpec, Weights]:
        """With no weights, the seed decides them."""
        return spec_of(config, dataset, sites), {}

    def stages(self, config: TrainConfig, dataset: Dataset) -> list[Stage[Any]] | None:
        """New ones, for a job that trains nothing. They share the whole budget of its rows."""
        return None

    def write_results(self, folder: RunFolder, outcome: Outcome, metrics: OwnMetrics) -> None:
        write_results(folder, outcome, metrics)

    def salvage(self, outcome: Outcome) -> str:
        """Keep what a run that stops early is good for, and say so in a sentence."""
        return ""


def kind_of(config: TrainConfig) -> Kind:
    if config.describes:
        from secure_dbfed.runs.description import Describing  # which builds on this module

        return Describing()
    kind: Kind = from_adaptation("running:Adaptation")() if config.adapts else Kind()
    return kind
