"""Rows that a finished model is applied to, read as its training rows were."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from secure_dbfed.data.encoding import encode_inputs
from secure_dbfed.data.examples import Examples, Inputs, Notices
from secure_dbfed.data.images.dataset import folder_table, images_to_predict, labelled_images
from secure_dbfed.data.preparation import labelled_examples
from secure_dbfed.data.reading import ReadOptions, read_table
from secure_dbfed.data.roles import ABSENT, group_names, read_roles, with_groups_of
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.table import Table
from secure_dbfed.data.tensors import is_array, tensor_examples, tensor_inputs
from secure_dbfed.errors import InputError, listing
from secure_dbfed.models.classifier import ModelSpec, encoding_digest
from secure_dbfed.storage import read_document
from secure_dbfed.store.folder import DAMAGED

_log = logging.getLogger(__name__)

_KNOWN_GROUP = "This run's rule reads the true group (--known-group)"


class Reading(NamedTuple):
    encoding: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    missing: Sequence[str] = ()


class Unlabelled(NamedTuple):
    inputs: Inputs  # of the readable rows
    readable: np.ndarray  # a mask over all rows; only an image can be unreadable
    groups: np.ndarray | None = None

    def in_order(self, values: np.ndarray, gap: float | None) -> np.ndarray:
        """One entry for every row, with `gap` for those that could not be read."""
        if self.readable.all():
            return values
        shape = len(self.readable), *values.shape[1:]
        spread = np.full(shape, gap, object if gap is None else values.dtype)
        spread[self.readable] = values.tolist() if gap is None else values
        return spread


class Labelled(NamedTuple):
    name: str
    examples: Examples
    groups: list[str]  # the model's, and then any others
    rows_left_out: int
    warnings: list[str]


@dataclass
class RowReader:
    spec: ModelSpec
    schema_path: Path | None  # a run on tensors has none

    def unlabelled(self, data: Any, reading: Reading, *, with_groups: bool = False) -> Unlabelled:
        if with_groups and isinstance(data, tuple) and len(data) == 2:
            rows = tensor_examples("the data", (data[0], np.zeros(len(data[0])), data[1]))
            return Unlabelled(rows.inputs, np.ones(len(rows), bool), rows.groups)
        if is_array(data):
            return Unlabelled(tensor_inputs("the data", data), np.ones(len(data), bool))
        table, schema = self._read(data, reading), self._schema.also_missing(reading.missing)
        readable, notes = np.ones(len(table), bool), list(table.notes)
        inputs: Inputs
        if images := self.spec.images:
            inputs, readable, skipped = images_to_predict(table, **images.model_dump())
            notes += skipped
        else:
            inputs = encode_inputs([table], schema, notes, self.spec.scaling)
        for note in notes:
            _log.warning("%s", note)
        groups = _known_groups(table, schema)[readable] if with_groups else None
        return Unlabelled(inputs, readable, groups)

    def labelled(self, data: Any, reading: Reading) -> Labelled:
        rows = self._triple(data) if isinstance(data, tuple | list) else self._table(data, reading)
        if unseen := [group for group in rows.groups if group not in self.spec.groups]:
            if self.spec.needs_groups:
                raise InputError(
                    f"{_KNOWN_GROUP}, and has none for {listing(unseen)}. Leave those rows out."
                )
            rows.warnings.append(f"The groups {listing(unseen)} were not seen in training.")
        return rows

    def _triple(self, data: Any) -> Labelled:
        examples, spec = tensor_examples("the data", data), self.spec
        if examples.labels.max() >= len(spec.classes):
            raise InputError(f"The labels must be below {len(spec.classes)}, as in training.")
        others = map(str, range(len(spec.groups), examples.groups.max() + 1))
        return Labelled("tensors", examples, [*spec.groups, *others], 0, [])

    def _table(self, data: Any, reading: Reading) -> Labelled:
        table, notices = self._read(data, reading), Notices()
        if lacking := [name for name in self._schema.roles if name not in table]:
            raise InputError(
                f"{table.name} lacks the column(s) {listing(lacking)}. Evaluation needs the "
                "target and the groups; predict needs neither."
            )
        schema = with_groups_of(table, self._schema.also_missing(reading.missing))
        if images := self.spec.images:
            examples = labelled_images(table, schema, notices, **images.model_dump())
        else:
            examples, _ = labelled_examples([table], schema, notices, self.spec.scaling)
        for note in (*table.notes, *notices.private):
            _log.warning("%s", note)
        name, left_out = Path(table.name).name, len(table) - len(examples)
        return Labelled(name, examples, group_names(schema), left_out, notices.warnings)

    @cached_property
    def _schema(self) -> Schema:
        if self.schema_path is None:
            raise InputError("This run was trained on tensors, so it takes tensors, in Python.")
        schema = read_document(self.schema_path, Schema, DAMAGED)
        if encoding_digest(schema) != self.spec.encoding_digest:
            raise InputError(f"{self.schema_path} was changed after training. {DAMAGED}")
        return schema

    def _read(self, data: Any, reading: Reading) -> Table:
        images = self.spec.images
        if images and isinstance(data, str | Path) and _names_images(Path(data)):
            return folder_table(Path(data), images.column)
        options = ReadOptions(reading.encoding, reading.decimal, reading.sheet, self._schema.names)
        return read_table(data, options)


def _known_groups(table: Table, schema: Schema) -> np.ndarray:
    if absent := [name for name in schema.sensitive if name not in table]:
        raise InputError(f"{_KNOWN_GROUP}, and {table.name} lacks {listing(absent)}. Add it.")
    # The target need not be there, so a sensitive column stands in for it.
    groups = read_roles(table, schema.model_copy(update={"target": schema.sensitive[0]}))[1]
    if (lacking := groups == ABSENT).any():
        raise InputError(
            f"{_KNOWN_GROUP}, and {lacking.sum():,} row(s) of {table.name} have none. Fill in "
            f"{listing(schema.sensitive)}, or use a run without that option."
        )
    return groups


def _names_images(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in Image.registered_extensions()
