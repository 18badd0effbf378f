"""Measure an existing model on other rows, inside an ε of its own. Nothing is trained."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from secure_dbfed.config.reading import column_choices, read_options
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.config.stated import ConfigLike, settings_of, validation_settings
from secure_dbfed.data import roles
from secure_dbfed.data.examples import Dataset, Examples, Notices
from secure_dbfed.data.people import read_people
from secure_dbfed.data.preparation import labelled_examples, settle_schema
from secure_dbfed.data.reading import read_table
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.site_names import name_sites
from secure_dbfed.data.survey import Survey
from secure_dbfed.data.tabular import rows_digest
from secure_dbfed.errors import InputError
from secure_dbfed.federation.messages import RefusedError
from secure_dbfed.federation.stage import Stage
from secure_dbfed.inference.run import was_trained_on
from secure_dbfed.inference.unpacking import Unpacked, unpack
from secure_dbfed.models.binning import column_bins
from secure_dbfed.models.spec import ModelSpec, Weights
from secure_dbfed.results.outcome import Outcome
from secure_dbfed.results.own_metrics import OwnMetrics
from secure_dbfed.results.validated import write_validation
from secure_dbfed.runs.kinds import Kind
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.runs.survey import PrivateSurveyor
from secure_dbfed.runs.training import start
from secure_dbfed.stages.evaluation import Evaluation, PrivateEvaluation
from secure_dbfed.stages.people import CountingPeople
from secure_dbfed.storage import read_document
from secure_dbfed.store.folder import DAMAGED, RunFolder, fresh_path
from secure_dbfed.store.guides import VALIDATION_GUIDE
from secure_dbfed.store.parcel import Parcel
from secure_dbfed.store.report import RowsAre

_log = logging.getLogger(__name__)

_ALONE = {"test": None, "encrypt": False, "noise": None, "colluding_sites": None}


@dataclass(frozen=True)
class Validating(Kind):
    """The rows to measure are the sites' only rows, so one ledger each pays for them."""

    unpacked: Unpacked
    rows_are: Mapping[str, RowsAre] = field(default_factory=dict)  # by site, across machines
    guide = VALIDATION_GUIDE

    def first_model(
        self, config: TrainConfig, dataset: Dataset, sites: Iterable[str]
    ) -> tuple[ModelSpec, Weights]:
        spec = self.unpacked.model.spec
        if spec.network != "mlp":  # an additive model scores as a linear one does
            spec = spec.model_copy(update={"network": "linear", "curves": ()})
        return spec, self.unpacked.model.arrays

    def stages(self, config: TrainConfig, dataset: Dataset) -> list[Stage[Any]]:
        spec, by_person = self.unpacked.model.spec, dataset.by_person
        bins = column_bins(self.unpacked.schema) if self.unpacked.parcel.profile else None
        common: dict[str, Any] = {"has_rule": bool(spec.rule), "inputs": bins}
        stages: list[Stage[Any]] = []
        if config.dp_epsilon is None:
            stages += [Evaluation(noised=False, by_score=True, by_person=by_person, **common)]
        else:
            stages += [CountingPeople()] * by_person
            stages += [PrivateEvaluation(is_calibrated=bool(spec.calibration), **common)]
        stages[-1].reads = "training"
        return stages

    def write_results(self, folder: RunFolder, outcome: Outcome, metrics: OwnMetrics) -> None:
        (spec, weights), state = (
            self.first_model(outcome.config, outcome.dataset, ()),
            outcome.state,
        )
        if spec != state.spec or any((weights[n] != own).any() for n, own in state.weights.items()):
            raise RefusedError("This validation began with another model. Start a new one.")
        write_validation(folder, outcome, self.unpacked.parcel, self.rows_are)


def validate(
    run: str | Path, config: ConfigLike = None, *, out: str | Path | None = None, data: Any = None
) -> dict[str, Any]:
    """Measure a run's model on labelled rows that it was not trained on, under their own ε.

    `config` has `dp_epsilon`, and may have the settings for the data, its reading, `person` and a
    `budget`. `data` is a data frame in place of a file. The page and the report go to `out`, which
    is by default a new folder under `runs/`. It returns the report.
    """
    checked = TrainConfig(**settings_of(config))  # so that a misspelt setting is not passed over
    stated = TrainConfig(**validation_settings(settings_of(checked)) | _ALONE)
    if stated.dp_epsilon is None:
        raise InputError("Give dp_epsilon. For exact figures, use the run's evaluate.")
    given = name_sites(stated.data if data is None else data)
    if len(given) > 1 or (data is not None and stated.data):
        raise InputError("Give one table to measure the model on.")
    ((site, source),), trained = given.items(), RunFolder(Path(run))
    parcel = Parcel.of(trained)
    if was_trained_on(trained, source):
        raise InputError(
            f"The model was trained on {source}. Its own page has the figures of the rows that "
            "were held out. Give rows that it has not seen."
        )
    unpacked = unpack(parcel, read_document(trained.schema, Schema, DAMAGED))
    folder = RunFolder(fresh_path("validate") if out is None else Path(out), stated.private_out)
    folder.prepare(split=True)
    dataset = read_rows(stated, unpacked.schema, site, source)
    for warning in dataset.notices.private:
        _log.warning("%s", warning)
    start(folder, stated, dataset, Supplied(data), kind=Validating(unpacked))
    return folder.read_report()


def read_rows(
    config: TrainConfig,
    schema: Schema,
    site: str,
    source: Any,
    survey: Survey | None = None,
    *,
    may_be_empty: bool = False,
) -> Dataset:
    """All labelled rows of a table. Changed columns are not refused, since drift shows them."""
    notices, is_private = Notices(), config.dp_epsilon is not None
    table = read_table(source, read_options(config, schema), site)
    tables = [roles.with_group_columns(table, schema.sensitive, notices)]
    inputs, choices = schema.inputs, column_choices(config)
    # What the schema was drafted from is the model's affair, and not that of these rows.
    schema = settle_schema(
        tables, schema, choices, Notices([], notices.private), private=is_private
    )
    if schema.inputs != inputs:
        raise InputError("--person names an input of the model. Name another column.")
    people = read_people(tables, schema)
    rows, _ = labelled_examples(tables, schema, notices, None, people, may_be_empty=may_be_empty)
    dataset = to_measure(config, table.base_name, {site: rows}, schema, notices, survey)
    digest = rows_digest(tables, schema, choices) if may_be_empty else ""
    return replace(dataset, all_rows_digest=digest)


def to_measure(
    config: TrainConfig,
    name: str,
    sites: dict[str, Examples],
    schema: Schema,
    notices: Notices,
    survey: Survey | None,
) -> Dataset:
    """Of one site. A run that has counted its rows passes its `survey`."""
    (rows,), none = sites.values(), np.arange(0)
    if survey is None and config.dp_epsilon is not None:
        units = np.zeros(rows.size(private=True), np.int64)
        survey = PrivateSurveyor(config.dp_epsilon, config.dp_delta).count([*sites], units)
    return Dataset(
        name,
        sites,
        rows.select(none),
        notices=notices,
        survey=survey or Survey(),
        test_sites=none,
        **roles.described(schema),
    )
