"""A finished run: its report, and its model applied to new data."""

import logging
import re
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from secure_dbfed.data.encoding import encode_inputs
from secure_dbfed.data.examples import Inputs, Notices
from secure_dbfed.data.images.dataset import folder_table, images_to_predict, labelled_images
from secure_dbfed.data.preparation import labelled_examples
from secure_dbfed.data.reading import ReadOptions, read_table
from secure_dbfed.data.roles import ABSENT, group_names, read_roles, with_groups_of
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.table import Table
from secure_dbfed.data.tensors import is_array, tensor_examples, tensor_inputs
from secure_dbfed.errors import InputError, listing, suggestion
from secure_dbfed.fairness.assessment import Vocabulary, assess, collapse_first
from secure_dbfed.fairness.verdict import verdict_warnings
from secure_dbfed.models.classifier import ModelSpec, encoding_digest, logits_of, predict_classes
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.devices import choose_device
from secure_dbfed.models.disentangler import LocalNetwork, SharedNetwork, Splitter, parts_of
from secure_dbfed.models.vision import resnet_backbone
from secure_dbfed.runs.adapt.folder import read_local_network
from secure_dbfed.runs.adapt.scoring import adapt_assessment
from secure_dbfed.runs.arrays import Arrays, read_arrays, under
from secure_dbfed.runs.folder import DAMAGED, RunFolder
from secure_dbfed.runs.learner import FROZEN
from secure_dbfed.runs.results import describe_task
from secure_dbfed.runs.targets import Scored
from secure_dbfed.storage import read_document

_log = logging.getLogger(__name__)


def load(path: str | Path, *, model: CustomModel | None = None, device: str = "auto") -> "Run":
    """Open a finished run. One that used its own `nn.Module` needs it again to predict."""
    return Run(Path(path), model, device)


class Run:
    """Get one from `train`, `adapt`, `resume` or `load`. `report` is the content of report.json."""

    def __init__(self, path: Path, model: CustomModel | None, device: str) -> None:
        self.path = path
        self._folder, self._model, self._device = RunFolder(path), model, device
        self.report: dict[str, Any] = self._folder.read_report()

    def __repr__(self) -> str:
        return f"<Run {self.report['method']} in {self.path}>"

    def predict(
        self,
        data: Any,
        *,
        client: str | int | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        sheet: str | None = None,
        missing: Sequence[str] = (),
    ) -> np.ndarray:
        """One label for each row of a file, a data frame or a tensor, in order.

        Labels are text, unless all classes are whole numbers, or are True and False. A run on
        images also takes a folder of them, and gives None for an image that cannot be read.
        A run with `known_group` also needs the sensitive columns, or (inputs, groups).
        """
        spec, network = self._stored[1], self._network(client)
        if spec.needs_groups and isinstance(data, tuple) and len(data) == 2:
            rows = tensor_examples("the data", (data[0], np.zeros(len(data[0])), data[1]))
            return _typed(spec.classes).take(
                predict_classes(spec, network, rows.inputs, rows.groups)
            )
        if is_array(data):
            inputs = tensor_inputs("the data", data)
            return _typed(spec.classes).take(predict_classes(spec, network, inputs))
        table = self._read(data, encoding, decimal, sheet)
        encoded, readable = self._encode(table, missing)
        groups = None
        if spec.needs_groups:
            groups = _known_groups(table, self._schema.also_missing(missing))[readable]
        labels = _typed(spec.classes).take(predict_classes(spec, network, encoded, groups))
        if readable.all():
            return labels
        in_order = np.full(len(table), None, object)
        in_order[readable] = labels.tolist()
        return in_order

    def features(
        self,
        data: Any,
        *,
        client: str | int | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        sheet: str | None = None,
        missing: Sequence[str] = (),
    ) -> dict[str, np.ndarray]:
        """The "invariant", "specific" and "random" part of each row, in a run of `adapt`.

        The last two come from the networks of `client`, by default the only target. An image
        that cannot be read gives NaN.
        """
        spec = self._stored[1]
        if self.report["method"] != "adapt" or not spec.adaptation:
            raise InputError(
                f"{self.path} has no feature parts. Only the adapted model of adapt has them."
            )
        names = spec.adaptation.domains
        if client is None:
            targets = [c["name"] for c in self.report["data"]["clients"] if c["role"] == "target"]
            if len(targets) > 1:
                raise InputError(
                    f"Each client has its own specific part. Pick one with --client: "
                    f"{listing(names)}."
                )
            client = targets[0]
        network = self._network(None, read_local_network(self._folder, _place(names, client)))
        encoded, readable = self._encode(self._read(data, encoding, decimal, sheet), missing)
        found, parts = parts_of(network, encoded), {}
        for name in ("invariant", "specific", "random"):
            parts[name] = np.full((len(readable), found[name].shape[1]), np.nan, np.float32)
            parts[name][readable] = found[name]
        return parts

    def evaluate(
        self,
        data: Any,
        *,
        client: str | int | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        sheet: str | None = None,
        missing: Sequence[str] = (),
    ) -> dict[str, Any]:
        """The report's metrics on a labelled file, data frame or (inputs, labels, groups)."""
        spec, network = self._stored[1], self._network(client)
        notices, groups = Notices(), list(spec.groups)
        if isinstance(data, tuple | list):
            examples = tensor_examples("the data", data)
            if examples.labels.max() >= len(spec.classes):
                raise InputError(f"The labels must be below {len(spec.classes)}, as in training.")
            groups += map(str, range(len(groups), examples.groups.max() + 1))
            name, rows = "tensors", len(examples)
        else:
            table = self._read(data, encoding, decimal, sheet)
            if lacking := [name for name in self._schema.roles if name not in table]:
                raise InputError(
                    f"{table.name} lacks the column(s) {listing(lacking)}. Evaluation needs the "
                    "target and the groups; predict needs neither."
                )
            schema = with_groups_of(table, self._schema.also_missing(missing))
            if spec.images:
                examples = labelled_images(table, schema, notices, **spec.images.model_dump())
            else:
                examples, _ = labelled_examples([table], schema, notices, spec.scaling)
            groups, name, rows = group_names(schema), Path(table.name).name, len(table)
            for note in (*table.notes, *notices.private):
                _log.warning("%s", note)
        if unseen := [group for group in groups if group not in spec.groups]:
            if spec.needs_groups:
                raise InputError(
                    f"This run's rule reads the true group (--known-group), and has none for "
                    f"{listing(unseen)}. Leave those rows out."
                )
            notices.warnings.append(f"The groups {listing(unseen)} were not seen in training.")
        names = Vocabulary(spec.classes, groups, spec.positive)
        scored = Scored(logits_of(spec, network, examples.inputs), examples.labels, examples.groups)
        small = [*self.report.get("small_groups", ()), *unseen]
        judge = adapt_assessment if spec.adaptation else partial(assess, small_groups=small)
        assessment, fair_target = judge(scored.counts(spec, names), names), None
        if spec.rule:
            fair_target = self.report["fair_target"] | scored.verdict(spec, names)
            notices.warnings.extend(verdict_warnings(fair_target))
        evaluated = {
            "name": name,
            "test_rows": len(examples),
            "rows_left_out": rows - len(examples),
            **({"evaluated": True} if spec.adaptation else {}),
        }
        return {
            "format_version": 1,
            "method": self.report["method"],
            **({"client": spec.clients[_client_number(spec, client)]} if spec.clients else {}),
            **describe_task(spec),
            **assessment,
            "fair_target": fair_target,
            "privacy": self.report["privacy"],
            "encryption": self.report["encryption"],
            "data": self.report["data"] | evaluated,
            "warnings": collapse_first(assessment, notices.warnings),
        }

    @cached_property
    def _stored(self) -> tuple[Arrays, ModelSpec]:
        return read_arrays(self._folder.model, ModelSpec)

    @cached_property
    def _schema(self) -> Schema:
        if self.report["data"]["target"] is None:
            raise InputError("This run was trained on tensors, so it takes tensors, in Python.")
        schema = read_document(self._folder.schema, Schema, DAMAGED)
        if encoding_digest(schema) != self._stored[1].encoding_digest:
            raise InputError(f"{self._folder.schema} was changed after training. {DAMAGED}")
        return schema

    def _read(
        self, data: Any, encoding: str | None, decimal: str | None, sheet: str | None
    ) -> Table:
        images = self._stored[1].images
        if images and isinstance(data, str | Path) and _names_images(Path(data)):
            return folder_table(Path(data), images.column)
        return read_table(data, ReadOptions(encoding, decimal, sheet, self._schema.names))

    def _encode(self, table: Table, missing: Sequence[str]) -> tuple[Inputs, np.ndarray]:
        """The inputs of the readable rows, and a mask of those rows."""
        spec = self._stored[1]
        readable, notes = np.ones(len(table), bool), list(table.notes)
        if spec.images:
            encoded: Inputs
            encoded, readable, skipped = images_to_predict(table, **spec.images.model_dump())
            notes += skipped
        else:
            encoded = encode_inputs(
                [table], self._schema.also_missing(missing), notes, spec.scaling
            )
        for note in notes:
            _log.warning("%s", note)
        return encoded, readable

    def _network(self, client: str | int | None, local: LocalNetwork | None = None) -> nn.Module:
        """With a client's `local` network, it gives the feature parts in place of logits."""
        stored, spec = self._stored
        arrays = {name: values for name, values in stored.items() if "/" not in name}
        if spec.clients:
            arrays = under(f"client-{_client_number(spec, client)}", stored)
        elif client is not None:
            raise InputError("This run has one model for all clients. Leave out --client.")
        with torch.random.fork_rng([]):
            network = spec.build(self._model)
            backbone = resnet_backbone(spec.network, "locked") if spec.frozen_backbone else None
        try:
            _fill(network, arrays)
            if local and isinstance(network, SharedNetwork):
                network = Splitter(network, local)
            if backbone:
                network = nn.Sequential(_fill(backbone, under(FROZEN, stored)), network)
        except RuntimeError as error:
            remedy = DAMAGED if self._model is None else "Pass the model that it was trained with."
            raise InputError(f"{self._folder.model} does not fit the network. {remedy}") from error
        return network.to(choose_device(self._device))


def _known_groups(table: Table, schema: Schema) -> np.ndarray:
    why = "This run's rule reads the true group (--known-group)"
    if absent := [name for name in schema.sensitive if name not in table]:
        raise InputError(f"{why}, and {table.name} lacks {listing(absent)}. Add it.")
    # The target need not be there, so a sensitive column stands in for it.
    groups = read_roles(table, schema.model_copy(update={"target": schema.sensitive[0]}))[1]
    if (lacking := groups == ABSENT).any():
        raise InputError(
            f"{why}, and {lacking.sum():,} row(s) of {table.name} have none. Fill in "
            f"{listing(schema.sensitive)}, or use a run without that option."
        )
    return groups


def _names_images(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in Image.registered_extensions()


def _fill(network: nn.Module, arrays: Arrays) -> nn.Module:
    network.load_state_dict({name: torch.from_numpy(values) for name, values in arrays.items()})
    return network


def _client_number(spec: ModelSpec, client: str | int | None) -> int:
    if client is None and len(spec.clients) > 1:
        raise InputError(
            f"A local run has a model for each client. Pick one with --client: "
            f"{listing(spec.clients)}."
        )
    return _place(spec.clients, client or 0)


def _place(names: Sequence[str], client: str | int) -> int:
    name = str(client)
    if name in names:
        return names.index(name)
    if name.isdecimal() and int(name) < len(names):
        return int(name)
    raise InputError(f"There is no client {name!r}. {suggestion(name, names)}")


def _typed(classes: tuple[str, ...]) -> np.ndarray:
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in classes):
        return np.array([int(name) for name in classes])
    if set(classes) == {"False", "True"}:
        return np.array([name == "True" for name in classes])
    return np.array(classes)
