"""A finished run: its report, and its model applied to new data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import nn

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Ownership
from secure_dbfed.data.grouping import Grouping
from secure_dbfed.data.site_names import name_sites
from secure_dbfed.data.spelling import value_key
from secure_dbfed.errors import InputError, command, listing
from secure_dbfed.fairness.sections import (
    Findings,
)
from secure_dbfed.inference.importance import importance_of
from secure_dbfed.inference.in_use import ModelInUse
from secure_dbfed.inference.new_rows import Labelled, Reading, RowReader
from secure_dbfed.inference.profiles import tested_on_file
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.devices import choose_device
from secure_dbfed.models.predictor import logits_of
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.notices import Code, Notice
from secure_dbfed.results.below_chance import below_chance
from secure_dbfed.results.by_attribute import add_attributes, small_among
from secure_dbfed.results.card import fingerprint
from secure_dbfed.results.findings import CountedRows, findings_of, report_of
from secure_dbfed.results.validation import drift_notices
from secure_dbfed.storage import read_mapping
from secure_dbfed.store.fit import Scored
from secure_dbfed.store.folder import DAMAGED, RunFolder
from secure_dbfed.store.model import StoredModel, place_of
from secure_dbfed.store.personal import personalized, read_personal
from secure_dbfed.store.report import Card, Provenance, Report, RunReport

if TYPE_CHECKING:
    from pandas import DataFrame

    from secure_dbfed.inference.estimator import RunClassifier
    from secure_dbfed.results.own_metrics import Metrics

_OWN_CALIBRATION = "the site's own calibration, and every score and prediction that uses it"


class Run:
    """Get one from `train`, `adapt`, `resume` or `load`. `report` is the content of report.json.

    Its methods take a file, a data frame or a tensor. A run on images also takes a folder of them.
    `reading` stands for the options `encoding`, `decimal`, `sheet`, `header_rows`, `footer_rows`
    and `missing`, and for `accept`: the columns that may be empty or out of range throughout.
    `client` picks a site's own model in a local run, and its own calibration after `personalize`.
    """

    _kind: ClassVar[type[Report]] = RunReport

    def __init__(self, path: Path, model: CustomModel | None, device: str) -> None:
        self.path = path
        self._folder, self._model, self._device = RunFolder(path), model, device
        self.report: dict[str, Any] = self._folder.read_report()

    def __repr__(self) -> str:
        return f"<Run {self.report['method']} in {self.path}>"

    @property
    def classes_(self) -> np.ndarray:
        """The labels, in the order of the columns of `predict_proba`."""
        return self._stored.spec.labels

    def predict(self, data: Any, *, client: str | int | None = None, **reading: Any) -> np.ndarray:
        """One label for each record, in order, and None for an image that cannot be read.

        Labels are text, unless all classes are whole numbers, or are True and False.
        A run with `known_group` also needs the sensitive columns, or (inputs, groups).
        """
        return self._in_use(client).apply(data, Reading(**reading)).labels()

    def predict_proba(
        self, data: Any, *, client: str | int | None = None, **reading: Any
    ) -> np.ndarray:
        """Probabilities [rows, classes], and NaN for an image that cannot be read.

        `report["scores"]["calibrated"]` says whether they are calibrated. A cut-off or a fairness
        rule changes `predict`, but not them.
        """
        return self._in_use(client).apply(data, Reading(**reading), decide=False).probabilities()

    def reasons(
        self, data: Any, count: int = 4, *, client: str | int | None = None, **reading: Any
    ) -> np.ndarray:
        """[rows, count]: the columns that did most to bring about each row's `predict`.

        The strongest comes first, and a row with fewer has None. It needs an additive model.
        """
        model = self._in_use(client)
        explainer = model.explainer(count)
        rows = model.reader.unlabelled(
            data, Reading(**reading), with_groups=model.spec.needs_groups
        )
        return model.reasons(rows, explainer)

    def effects(self, data: Any, **reading: Any) -> "DataFrame":
        """An additive model's baseline, and each column's effect on each row.

        They add up to the row's log-odds of the positive label, before calibration.
        """
        from pandas import DataFrame  # slow to import

        model = self._in_use(None)
        return DataFrame(model.effects(model.reader.unlabelled(data, Reading(**reading))))

    def estimator(self, *, client: str | int | None = None, **reading: Any) -> "RunClassifier":
        """A fitted scikit-learn classifier, for scorers and for `sklearn.inspection`."""
        from secure_dbfed.inference.estimator import RunClassifier  # slow to import

        # scikit-learn predicts many times over, which would repeat each warning.
        reader = replace(self._reader, told=set())
        return RunClassifier(replace(self._in_use(client), reader=reader), Reading(**reading))

    def evaluate(
        self,
        data: Any,
        *,
        client: str | int | None = None,
        metrics: "Metrics | None" = None,
        sensitive: str | Sequence[str] = (),
        bins: Mapping[str, Sequence[float]] | None = None,
        importance: bool = False,
        **reading: Any,
    ) -> dict[str, Any]:
        """The report's metrics, and any of your own, on labelled rows that training never saw.

        `sensitive` and `bins` compare the groups of any columns, in place of those of training.
        `importance` ranks the input columns. Tensors are passed as (inputs, labels, groups).
        """
        from secure_dbfed.results.own_metrics import OwnMetrics

        model, own = self._in_use(client), OwnMetrics(metrics)
        chosen = TrainConfig(sensitive=sensitive or (), bins=bins or {})
        places = self._reader.input_places() if importance else None
        grouping = Grouping(chosen.sensitive, chosen.bins)
        rows = self._reader.labelled(data, Reading(**reading), grouping)
        spec, examples = model.spec, rows.examples
        logits = logits_of(spec, model.network, examples.inputs)
        scored = Scored(logits, examples.labels, examples.groups, rows.rule_groups, examples.people)
        counts = CountedRows.exact(spec, scored, rows.groups)
        notices = [*rows.warnings, *self._caveats(model, rows), *self._if_trained_on(data)]
        tested = None
        if profile := self._stated.data.profile:
            tested = tested_on_file(examples, self._reader.schema, profile)
        owners = Ownership([rows.name], np.zeros(len(examples), np.int64), known=True)
        notices += [*drift_notices(tested), *below_chance(spec, scored, owners)]
        own_metrics = own.values([(spec, scored)], notices, rows.groups)
        findings = (self._other_findings if rows.regrouped else self._findings)(spec, counts)
        report = report_of(self._kind, self._provenance(model, rows), spec, findings, notices)
        add_attributes(report, counts, rows.attributes)
        if isinstance(report, RunReport):
            report.card = Card(model_sha256=self._fingerprint)
            if tested:
                report.tested_on = tested
        if own_metrics:
            report.metrics = own_metrics
        if model.client:
            report.client = model.client
        if places:
            report.importance = importance_of(spec, model.network, rows, places)
        return report.content()

    def features(
        self, data: Any, *, client: str | int | None = None, **reading: Any
    ) -> dict[str, np.ndarray]:
        """The "invariant", "specific" and "random" part of each row, in a run of `adapt`."""
        raise InputError(
            f"{self.path} has no feature parts. Only the adapted model of adapt has them."
        )

    def _provenance(self, model: ModelInUse, rows: Labelled) -> Provenance:
        made = self._stated.provenance().model_copy(deep=True)
        made.data.name, made.data.test_rows = rows.name, len(rows.examples)
        made.data.rows_left_out = rows.rows_left_out
        if "test_people" in made.data.model_fields_set:
            known = rows.examples.people is not None
            made.data.test_people = rows.examples.size(private=True) if known else None
        if rows.regrouped:
            made.data.sensitive = list(rows.attributes)
        if model.is_personalized and made.privacy:
            made.privacy.not_covered.insert(0, _OWN_CALIBRATION)
        return made

    def _caveats(self, model: ModelInUse, rows: Labelled) -> Iterator[Notice]:
        if model.is_personalized:
            yield Notice.of(
                Code.OWN_CALIBRATION,
                f"These figures use the calibration of {model.client!r} alone, which no ε covers. "
                "Keep them at the site.",
            )
        if rows.regrouped and model.spec.applied_rule:
            yield Notice.of(
                Code.RULE_FOR_OTHER_GROUPS,
                "The run's fairness rule was fitted for its own groups of "
                f"{listing(self._stated.data.sensitive)}, and promises nothing for these.",
            )

    def _if_trained_on(self, data: Any) -> Iterator[Notice]:
        if was_trained_on(self._folder, data):
            yield Notice.of(
                Code.TESTED_ON_TRAINING_ROWS,
                f"The model was trained on {Path(data).name}, so these figures flatter it. "
                "Evaluate it on rows that it has not seen.",
            )

    def _findings(self, spec: ModelSpec, counts: CountedRows) -> Findings:
        target = self._stated.fair_target
        unseen = [name for name in counts.names.groups if name not in spec.groups]
        small = [name for name in self._stated.small_groups if name in counts.names.groups] + unseen
        return findings_of(spec, counts, (target.fit, []) if target else None, small_groups=small)

    def _other_findings(self, spec: ModelSpec, counts: CountedRows) -> Findings:
        """No target was set for other groups than the run's own, so there is no verdict."""
        small = small_among(counts.confusion[0], counts.names.groups)
        return findings_of(spec, counts, small_groups=small)

    @cached_property
    def _stated(self) -> Report:
        return self._kind.model_validate(self.report)

    @cached_property
    def _stored(self) -> StoredModel:
        if self._stated.is_evaluation and not self._folder.model.exists():
            raise InputError(
                f"{self.path} holds an evaluation, and no model. Give the folder that train wrote."
            )
        return StoredModel.read(self._folder.model)

    @cached_property
    def _fingerprint(self) -> str:
        """As the model card has it."""
        return str(fingerprint(RunFolder(self._stored.path.parent)))

    @cached_property
    def _reader(self) -> RowReader:
        data = self._stated.data
        schema = None if data.target is None else self._folder.schema
        return RowReader(self._stored.spec, schema, data.coverage or {})

    def _network(self, client: str | int | None) -> nn.Sequential:
        return self._stored.network(self._model, client).to(choose_device(self._device))

    def _in_use(self, client: str | int | None) -> ModelInUse:
        spec, folder = self._stored.spec, self._folder
        if client is None or spec.clients or spec.adaptation:
            return ModelInUse(spec, self._network(client), self._reader, self._stored.owner(client))
        folder.require_private()
        if not folder.personal.exists():
            raise InputError(
                "This run has one model for all sites. Leave out --client, or give each a "
                f"calibration of its own with: {command('personalize', self.path)}"
            )
        sites = read_personal(folder, spec).sites
        site = sites[place_of([site.name for site in sites], client)]
        own = personalized(spec, site.offsets)
        return ModelInUse(own, self._network(None), self._reader, site.name)


def was_trained_on(folder: RunFolder, data: Any) -> bool:
    """A run keeps the paths of its files, and nothing by which to know a row."""
    if not (isinstance(data, str | Path) and folder.config.exists()):
        return False
    settings = read_mapping(folder.config, DAMAGED)
    files = [*settings.get("data", ()), *settings.get("source", ())]
    if left_out := settings.get("test_site"):
        site = (folder.read_report().get("federation") or {}).get("site")
        each = {site: files[0]} if site else name_sites(files) if files else {}
        files = [path for name, path in each.items() if value_key(name) != value_key(left_out)]
    return Path(data).resolve() in {Path(path).resolve() for path in files}
