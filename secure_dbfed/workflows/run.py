"""A finished run: its report, and its model applied to new data."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from secure_dbfed.errors import InputError
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.devices import choose_device
from secure_dbfed.models.predictor import Predictor, logits_of, predictor_of
from secure_dbfed.store.fit import Scored
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.model import StoredModel
from secure_dbfed.store.report import Provenance, Section
from secure_dbfed.workflows.callbacks import Metrics, OwnMetrics
from secure_dbfed.workflows.new_rows import Reading, RowReader
from secure_dbfed.workflows.report import CountedRows, findings_of, report_of


class Run:
    """Get one from `train`, `adapt`, `resume` or `load`. `report` is the content of report.json.

    Its methods take a file, a data frame or a tensor. A run on images also takes a folder of them.
    `reading` stands for the options `encoding`, `decimal`, `sheet` and `missing`.
    """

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
        """One label for each row, in order, and None for an image that cannot be read.

        Labels are text, unless all classes are whole numbers, or are True and False.
        A run with `known_group` also needs the sensitive columns, or (inputs, groups).
        """
        predictor, options = self._predictor(client), Reading(**reading)
        rows = self._reader.unlabelled(data, options, with_groups=self._stored.spec.needs_groups)
        return rows.in_order(self.classes_.take(predictor.predict(rows.inputs, rows.groups)), None)

    def predict_proba(
        self, data: Any, *, client: str | int | None = None, **reading: Any
    ) -> np.ndarray:
        """Probabilities [rows, classes], and NaN for an image that cannot be read.

        `report["scores"]["calibrated"]` says whether they are calibrated. A cut-off or a fairness
        rule changes `predict`, but not them.
        """
        predictor = self._predictor(client)
        rows = self._reader.unlabelled(data, Reading(**reading))
        return rows.in_order(predictor.predict_proba(rows.inputs), np.nan)

    def evaluate(
        self,
        data: Any,
        *,
        client: str | int | None = None,
        metrics: Metrics | None = None,
        **reading: Any,
    ) -> dict[str, Any]:
        """The report's metrics, and any of your own, on labelled rows.

        Tensors are passed as (inputs, labels, groups).
        """
        spec, network, own = self._stored.spec, self._network(client), OwnMetrics(metrics)
        rows = self._reader.labelled(data, Reading(**reading))
        examples = rows.examples
        scored = Scored(logits_of(spec, network, examples.inputs), examples.labels, examples.groups)
        made = {name: self.report[name] for name in Provenance.model_fields}
        made["data"] = made["data"] | self._describe(rows.name, len(examples), rows.rows_left_out)
        further = own.section([(spec, scored)], rows.warnings, rows.groups)
        if owner := self._stored.owner(client):
            further["client"] = owner
        findings = self._findings(CountedRows.exact(spec, scored, rows.groups))
        return report_of(Provenance(**made), spec, findings, rows.warnings, **further).content()

    def features(
        self, data: Any, *, client: str | int | None = None, **reading: Any
    ) -> dict[str, np.ndarray]:
        """The "invariant", "specific" and "random" part of each row, in a run of `adapt`."""
        raise InputError(
            f"{self.path} has no feature parts. Only the adapted model of adapt has them."
        )

    def _describe(self, name: str, rows: int, left_out: int) -> Section:
        return {"name": name, "test_rows": rows, "rows_left_out": left_out}

    def _findings(self, counts: CountedRows) -> Section:
        spec, target = self._stored.spec, self.report.get("fair_target")
        unseen = [name for name in counts.names.groups if name not in spec.groups]
        small = [*self.report.get("small_groups", ()), *unseen]
        return findings_of(
            spec, counts, (target["fit"], []) if target else None, small_groups=small
        )

    @cached_property
    def _stored(self) -> StoredModel:
        return StoredModel.read(self._folder.model)

    @cached_property
    def _reader(self) -> RowReader:
        has_schema = self.report["data"]["target"] is not None
        return RowReader(self._stored.spec, self._folder.schema if has_schema else None)

    def _network(self, client: str | int | None) -> nn.Sequential:
        return self._stored.network(self._model, client).to(choose_device(self._device))

    def _predictor(self, client: str | int | None) -> Predictor:
        return predictor_of(self._stored.spec, self._network(client))
