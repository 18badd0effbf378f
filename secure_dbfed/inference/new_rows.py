"""Rows that a finished model is applied to, read as its training rows were."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from secure_dbfed.data.coverage import Coverage
from secure_dbfed.data.encoding import inputs_to_predict, require_inputs, width_of
from secure_dbfed.data.examples import Examples, Inputs, Notices
from secure_dbfed.data.grouping import Grouping
from secure_dbfed.data.images.dataset import folder_table, images_to_predict, labelled_images
from secure_dbfed.data.people import read_people
from secure_dbfed.data.preparation import labelled_examples
from secure_dbfed.data.reading import ReadOptions, read_table
from secure_dbfed.data.roles import (
    ABSENT,
    crossed,
    group_names,
    read_groups,
    read_roles,
    with_group_columns,
    with_groups_of,
)
from secure_dbfed.data.schema import POOLED, Schema
from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.table import Table
from secure_dbfed.data.tensors import is_array, tensor_examples, tensor_inputs
from secure_dbfed.errors import InputError, listing
from secure_dbfed.inference.changed_columns import check_columns
from secure_dbfed.models.inference import rows_at_once
from secure_dbfed.models.spec import ModelSpec, encoding_digest
from secure_dbfed.notices import Code, Notice
from secure_dbfed.results.by_attribute import Attributes, attributes_of
from secure_dbfed.storage import read_document
from secure_dbfed.store.folder import DAMAGED

_log = logging.getLogger(__name__)

_KNOWN_GROUP = "This run's rule reads the true group (--known-group)"
ROWS_IN_A_PIECE = 25_000


class Reading(NamedTuple):
    encoding: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    missing: Sequence[str] = ()
    accept: Sequence[str] = ()  # columns that may be empty, or unlike those of training
    header_rows: int | None = None
    footer_rows: int | None = None


class Unlabelled(NamedTuple):
    inputs: Inputs  # of the readable rows
    readable: np.ndarray  # a mask over all rows; an image can be unreadable, or a record blank
    groups: np.ndarray | None = None
    kept: Mapping[str, list[str]] = {}  # columns that are copied to the output
    own: slice = slice(None)  # among the `inputs` and `groups`, where others only fill a batch

    def in_order(self, values: np.ndarray, gap: float | None) -> np.ndarray:
        """One entry for every row, with `gap` for those that could not be read."""
        values = values[self.own]
        if self.readable.all():
            return values
        shape = len(self.readable), *values.shape[1:]
        spread = np.full(shape, gap, object if gap is None else values.dtype)
        spread[self.readable] = values.tolist() if gap is None else values
        return spread

    def aligned(self, piece: Table) -> "Unlabelled":
        """Batches as in the whole file: the last bit of a score depends on its place in one."""
        if not piece.file:
            return self
        size, rows = rows_at_once(self.inputs), len(piece)
        before = piece.rows_before % size
        after = min(-(before + rows) % size, piece.rows_after)
        places = np.arange(-before, rows + after).clip(0, rows - 1)
        groups = None if self.groups is None else self.groups[places]
        own = slice(before, before + rows)
        return self._replace(inputs=self.inputs.select(places), groups=groups, own=own)


class Labelled(NamedTuple):
    name: str
    examples: Examples
    groups: list[str]  # the model's, and then any others
    rows_left_out: int
    warnings: list[Notice]
    attributes: Attributes
    regrouped: bool = False  # the groups are by other columns than in training
    rule_groups: np.ndarray | None = None  # the model's own, where its rule needs other ones

    def without_empty_pools(self) -> "Labelled":
        """Training keeps the group "(other)" in case a row needs it, and here none may."""
        if not self.attributes:
            return self
        groups = self.examples.groups
        codes = np.unravel_index(groups.clip(0), [len(names) for names in self.attributes.values()])
        attributes = {
            column: names[:-1] if names[-1] == POOLED and own.max() < len(names) - 1 else names
            for (column, names), own in zip(self.attributes.items(), codes, strict=True)
        }
        places = np.ravel_multi_index(codes, [len(names) for names in attributes.values()])
        return self._replace(
            examples=replace(self.examples, groups=np.where(groups < 0, groups, places)),
            groups=crossed(attributes.values()),
            attributes=attributes,
            rule_groups=self.rule_groups if self.regrouped else groups,
        )


@dataclass
class RowReader:
    spec: ModelSpec
    schema_path: Path | None  # a run on tensors has none
    coverage: Coverage  # of the inputs in training, where the report has it
    told: set[str] | None = None  # if given, each warning is logged once

    def attributes(self) -> Attributes:
        return attributes_of(self.schema if self.schema_path else None)

    def needed_columns(self) -> list[str]:
        """Those that a prediction reads. A run on tensors has none."""
        if self.schema_path is None:
            return []
        images, schema = self.spec.images, self.schema
        inputs = [images.column] if images else [column.name for column in schema.inputs]
        return [*inputs, *(schema.sensitive if self.spec.needs_groups else ())]

    def input_places(self) -> dict[str, slice]:
        """Where each column lies among the network's inputs."""
        if len(self.spec.input_shape) != 1:
            raise InputError(
                "--importance ranks the columns of a table, and this model takes images or other "
                "rows without columns. Leave it out."
            )
        widths = dict.fromkeys(map(str, range(self.spec.input_shape[0])), 1)
        if self.schema_path:
            widths = {c.name: width_of(c, self.spec.scaling) for c in self.schema.inputs}
        ends = pairwise(accumulate(widths.values(), initial=0))
        return {name: slice(*pair) for name, pair in zip(widths, ends, strict=True)}

    def pieces(self, path: Path, reading: Reading) -> Iterator[Table | Path]:
        """What `unlabelled` takes, a part at a time. Each gives the warnings of the whole file."""
        if self.spec.images:
            return iter([path])
        return self._read(path, reading, ROWS_IN_A_PIECE).pieces()

    def unlabelled(
        self, data: Any, reading: Reading, *, with_groups: bool = False, keep: Sequence[str] = ()
    ) -> Unlabelled:
        if with_groups and isinstance(data, tuple) and len(data) == 2:
            rows = tensor_examples("the data", (data[0], np.zeros(len(data[0])), data[1]))
            return Unlabelled(rows.inputs, np.ones(len(rows), bool), rows.groups)
        if is_array(data):
            return Unlabelled(tensor_inputs("the data", data), np.ones(len(data), bool))
        read, schema = self._read(data, reading), self.schema.also_missing(reading.missing)
        table = read.with_blank_records()
        kept = dict(_copied(table, name) for name in keep)
        # A blank record has no image, and no group for a rule to read.
        skips = bool(with_groups or self.spec.images)
        notes, blank = list(read.notes), (read.file or read).blank_lines
        if len(blank):
            notes.append(
                f"{read.name}: {len(blank):,} record(s) hold no value, first row {blank[0]}. "
                + ("They get no prediction." if skips else "All their inputs count as missing.")
            )
        gaps: list[str] = []
        self._tell([*notes, *map(str, self._checked(read, schema, reading, gaps))])
        found = self._encoded(read if skips else table, schema, with_groups)._replace(kept=kept)
        self._tell(gaps)  # only now, since they count text that the encoding refuses
        if not skips:
            return found
        return found._replace(readable=np.isin(table.lines, read.lines[found.readable]))

    def _encoded(self, table: Table, schema: Schema, with_groups: bool) -> Unlabelled:
        readable = np.ones(len(table), bool)
        notes: list[str] = []
        inputs: Inputs
        if images := self.spec.images:
            inputs, readable, notes = images_to_predict(table, **images.model_dump(), keep=False)
        else:
            inputs = inputs_to_predict(table, schema, notes, self.spec.scaling)
        groups = _known_groups(table, schema, notes)[readable] if with_groups else None
        self._tell(notes)
        return Unlabelled(inputs, readable, groups).aligned(table)

    def labelled(self, data: Any, reading: Reading, grouping: Grouping | None = None) -> Labelled:
        if grouping and (grouping.sensitive or grouping.bins):
            if self.schema_path is None or isinstance(data, tuple | list):
                raise InputError(
                    "Tensors have no columns for sensitive= or bins= to name. Pass the groups "
                    "that you want compared as the third tensor."
                )
            if grouping.differs_from(self.schema):
                return self._regrouped(data, reading, grouping).without_empty_pools()
        rows = self._triple(data) if isinstance(data, tuple | list) else self._table(data, reading)
        if unseen := [group for group in rows.groups if group not in self.spec.groups]:
            if self.spec.needs_groups:
                raise InputError(
                    f"{_KNOWN_GROUP}, and has none for {listing(unseen)}. Leave those rows out."
                )
            text = f"The groups {listing(unseen)} were not seen in training."
            rows.warnings.append(Notice.of(Code.UNSEEN_GROUPS, text))
        return rows.without_empty_pools()

    def _triple(self, data: Any) -> Labelled:
        examples, spec = tensor_examples("the data", data), self.spec
        if examples.labels.max() >= len(spec.classes):
            raise InputError(f"The labels must be below {len(spec.classes)}, as in training.")
        others = map(str, range(len(spec.groups), examples.groups.max() + 1))
        return Labelled("tensors", examples, [*spec.groups, *others], 0, [], {})

    def _table(self, data: Any, reading: Reading) -> Labelled:
        table, notices = self._read(data, reading), Notices()
        if (target := self.schema.target) and target not in table:
            raise InputError(
                f"{table.name} lacks the column {target!r}. Evaluation needs the target, and "
                "predict does not."
            )
        if not self.spec.needs_groups:
            table = with_group_columns(table, self.schema.sensitive, notices)
        schema = with_groups_of(table, self.schema.also_missing(reading.missing))
        notices.warnings += self._checked(table, schema, reading)
        people = self._people(table, notices.warnings)
        if images := self.spec.images:
            examples = labelled_images(table, schema, notices, **images.model_dump(), people=people)
        else:
            examples, _ = labelled_examples([table], schema, notices, self.spec.scaling, people)
        self._tell((*table.notes, *notices.private))
        left_out, groups = len(table) - len(examples), group_names(schema)
        return Labelled(
            table.base_name, examples, groups, left_out, notices.warnings, attributes_of(schema)
        )

    def _regrouped(self, data: Any, reading: Reading, grouping: Grouping) -> Labelled:
        """The model reads its own columns as ever, one of which may now also name the groups."""
        table, trained = self._read(data, reading), self.schema.also_missing(reading.missing)
        schema = grouping.schema(table, trained)
        names, (labels, groups) = group_names(schema), read_roles(table, schema)
        usable = labels != ABSENT
        if not (usable & (groups != ABSENT)).any():
            raise InputError(
                f"No row of {table.name} has all of {listing(schema.roles)}. Fill them in, or "
                "choose another --sensitive column."
            )
        warnings = self._checked(table, trained, reading)
        self._tell(table.notes)
        rows = self._encoded(table.select(np.flatnonzero(usable)), trained, self.spec.needs_groups)
        columns = (
            one for one in (labels, groups, self._people(table, warnings)) if one is not None
        )
        examples = Examples(rows.inputs, *(one[usable][rows.readable] for one in columns))
        if not usable.all():
            lacking = f"{(~usable).sum():,} of {len(table):,} rows of {table.base_name}"
            self._tell([f"{lacking} have no target, and are left out."])
        left_out, attributes = len(table) - len(examples), attributes_of(schema)
        return Labelled(
            table.base_name, examples, names, left_out, warnings, attributes, True, rows.groups
        )

    def _checked(
        self, table: Table, schema: Schema, reading: Reading, notes: list[str] | None = None
    ) -> list[Notice]:
        require_inputs(table, schema)
        return check_columns(table, schema, self.coverage, self.spec.scaling, reading.accept, notes)

    def _people(self, table: Table, warnings: list[Notice]) -> np.ndarray | None:
        if (person := self.schema.person) and person not in table:
            text = (
                f"{table.base_name} lacks the column {person!r}, so the intervals take each row "
                "for another person."
            )
            warnings.append(Notice.of(Code.PERSON_COLUMN_MISSING, text))
            return None
        return read_people([table], self.schema)

    def _tell(self, notes: Iterable[str]) -> None:
        for note in notes:
            if self.told is None or note not in self.told:
                _log.warning("%s", note)
            if self.told is not None:
                self.told.add(note)

    @cached_property
    def schema(self) -> Schema:
        if self.schema_path is None:
            raise InputError("This run was trained on tensors, so it takes tensors, in Python.")
        schema = read_document(self.schema_path, Schema, DAMAGED)
        if encoding_digest(schema) != self.spec.encoding_digest:
            raise InputError(f"{self.schema_path} was changed after training. {DAMAGED}")
        return schema

    def _read(self, data: Any, reading: Reading, rows: int | None = None) -> Table:
        images = self.spec.images
        if images and isinstance(data, str | Path) and _names_images(Path(data)):
            return folder_table(Path(data), images.column)
        stated = reading.encoding, reading.decimal, reading.sheet, self.schema.names
        return read_table(
            data, ReadOptions(*stated, reading.header_rows, reading.footer_rows, rows)
        )


def _copied(table: Table, column: str) -> tuple[str, list[str]]:
    """A column's name and its cells, as they are written in the file."""
    cells = table[column]
    return table.header[name_key(column)], cells.texts.take(cells.codes).to_pylist()


def _known_groups(table: Table, schema: Schema, notes: list[str]) -> np.ndarray:
    if absent := [name for name in schema.sensitive if name not in table]:
        raise InputError(f"{_KNOWN_GROUP}, and {table.name} lacks {listing(absent)}. Add it.")

    def count(piece: Table, names: Sequence[str]) -> list[int]:
        own = schema.model_copy(update={"sensitive": names})
        return [int((read_groups(piece, own) == ABSENT).sum())]

    # The columns are read in turn, so the same fault is told wherever in the file it lies.
    for names in accumulate((name,) for name in schema.sensitive):
        (lacking,) = table.in_file(names, "groups", partial(count, names=names))
    if lacking:
        notes.append(
            f"{_KNOWN_GROUP}, and {lacking:,} row(s) of {table.name} have none. The model's "
            "estimate of the group stands in for those."
        )
    return read_groups(table, schema)


def _names_images(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in Image.registered_extensions()
