"""A federation's rows from images: a named set, or the user's tables with a path column."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from secure_dbfed.data import roles
from secure_dbfed.data.examples import Dataset, Examples, Notices
from secure_dbfed.data.images.celeba import read_celeba
from secure_dbfed.data.images.digits import read_digits
from secure_dbfed.data.images.fairface import read_fairface
from secure_dbfed.data.images.files import find_image_column, folder_table, image_paths
from secure_dbfed.data.images.inputs import ImageInputs
from secure_dbfed.data.images.named import PATH_COLUMN, NamedSet, Request
from secure_dbfed.data.images.rows import (
    ImageTable,
    LabelledImages,
    first_few,
    labelled,
    read_images,
)
from secure_dbfed.data.images.store import UNREAD
from secure_dbfed.data.images.utkface import read_utkface
from secure_dbfed.data.partitions import Split, require_few_clients
from secure_dbfed.data.people import read_people
from secure_dbfed.data.preparation import ColumnChoices, require_roles, settle_schema
from secure_dbfed.data.reading import ReadOptions
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.table import Table
from secure_dbfed.data.tabular import drafted, named_owners, needs_groups, owners_of, units_of
from secure_dbfed.errors import InputError, listing, suggestion
from secure_dbfed.notices import Code

__all__ = [
    "NAMED_SETS",
    "PATH_COLUMN",
    "find_image_column",
    "folder_table",
    "image_dataset",
    "image_schema",
    "images_to_predict",
    "labelled_images",
    "named_dataset",
]

NAMED_SETS: Mapping[str, Callable[[Request], NamedSet]] = {
    "celeba": read_celeba,
    "digits": read_digits,
    "fairface": read_fairface,
    "utkface": read_utkface,
}
_NO_INPUT = "the model sees only the image"


def named_dataset(
    name: str,
    root: Path | None,
    choices: ColumnChoices,
    split: Split,
    *,
    size: int,
    all_races: bool = False,
    options: ReadOptions | None = None,
) -> Dataset:
    """`options` say how to read a set's label files, where those are tables."""
    if name not in NAMED_SETS:
        raise InputError(f"There is no image set {name!r}. {suggestion(name, NAMED_SETS)}")
    binned = frozenset(map(name_key, choices.bins))
    found = NAMED_SETS[name](Request(root, all_races, binned, options or ReadOptions()))
    for column in map(found.schema.column, choices.bins):
        if column.type == "category":
            raise InputError(
                f"--bins cuts numbers, but {name} gives {column.name!r} only as "
                f"{listing(column.categories or (), 10)}. Leave --bins out."
            )
    schema = _settle([found.training], found.schema, choices, found.notices, split)
    dataset = _federate(
        name,
        {name: found.training},
        found.test,
        found.schema,
        schema,
        choices,
        split,
        size,
        found.notices,
    )
    return replace(dataset, rows_left_out=dataset.rows_left_out + found.left_out)


def image_dataset(
    name: str,
    sites: Mapping[str, Table],
    test: Table | None,
    given: Schema | None,
    choices: ColumnChoices,
    split: Split,
    *,
    column: str,
    size: int,
) -> Dataset:
    parts = {site: _with_files(table, column) for site, table in sites.items()}
    held = None if test is None else _with_files(test, column)
    notices = Notices()
    schema = _settle(list(parts.values()), given, choices, notices, split)
    mentioned = set(map(name_key, [column, *schema.roles, *choices.drop, choices.partition or ""]))
    unused = [c.name for c in schema.columns if c.reason == _NO_INPUT]
    if unused := [name for name in unused if name_key(name) not in mentioned]:
        notices.add(
            Code.COLUMNS_LEFT_OUT, f"The model sees only the images, and not {listing(unused)}."
        )
    return _federate(name, parts, held, given, schema, choices, split, size, notices)


def labelled_images(
    table: Table,
    schema: Schema,
    notices: Notices,
    *,
    column: str,
    size: int,
    people: np.ndarray | None = None,
) -> Examples:
    """The rows that have an image and a class."""
    parts = [_with_files(table, column)]
    roles.read_roles(table, schema)  # a mistake in the labels should not wait for the decoding
    images = labelled(parts, *read_images(parts, size, notices, keep=False), schema, notices)
    return images.examples(np.flatnonzero(images.usable), people)


def images_to_predict(
    table: Table, *, column: str, size: int, keep: bool = True
) -> tuple[ImageInputs, np.ndarray, list[str]]:
    """The readable images, a mask of their rows, and notes on the others."""
    notices = Notices()
    store, (positions,) = read_images([_with_files(table, column)], size, notices, keep=keep)
    readable = positions != UNREAD
    return ImageInputs(store, positions[readable]), readable, notices.private


def image_schema(
    tables: Sequence[Table], column: str, choices: ColumnChoices, notices: Notices
) -> list[Column]:
    """The columns of tables without roles, of which the model sees only the image."""
    written = {key: name for table in reversed(tables) for key, name in table.header.items()}
    mentioned = set(map(name_key, [column, *choices.drop]))
    if unused := [name for key, name in written.items() if key not in mentioned]:
        notices.add(
            Code.COLUMNS_LEFT_OUT, f"The model sees only the images, and not {listing(unused)}."
        )
    return [Column(name=name, type="ignore", reason=_NO_INPUT) for name in written.values()]


def _with_files(table: Table, column: str) -> ImageTable:
    return ImageTable(table, column, image_paths(table, column))


def _settle(
    parts: list[ImageTable],
    given: Schema | None,
    choices: ColumnChoices,
    notices: Notices,
    split: Split,
) -> Schema:
    """A schema in which every column is a role or is ignored."""
    tables, path_column = [part.table for part in parts], parts[0].column
    require_roles(tables[0], given, choices)
    if given is None:
        written = {key: name for table in reversed(tables) for key, name in table.header.items()}
        given = Schema(columns=tuple(Column(name=name) for name in written.values()))
    elif name_key(path_column) not in map(name_key, given.names):
        given = given.model_copy(update={"columns": (*given.columns, Column(name=path_column))})
    chosen = [choices.target or given.target or "", *(choices.sensitive or given.sensitive)]
    if name_key(path_column) in map(name_key, chosen):
        raise InputError(
            f"{path_column!r} names the images, so it cannot be the target or sensitive. "
            "Choose another column."
        )
    kept = {given.column(name).name for name in chosen}
    others = [c.name for c in given.columns if c.name not in kept and c.type != "ignore"]
    given = given.replacing(*(Column(name=n, type="ignore", reason=_NO_INPUT) for n in others))
    return settle_schema(tables, given, choices, notices, private=bool(split.surveyor))


def _federate(
    name: str,
    sites: Mapping[str, ImageTable],
    test: ImageTable | None,
    given: Schema | None,
    schema: Schema,
    choices: ColumnChoices,
    split: Split,
    size: int,
    notices: Notices,
) -> Dataset:
    require_few_clients(len(sites))
    parts, tables = list(sites.values()), {site: part.table for site, part in sites.items()}
    if test is not None:
        notices.private.extend(test.table.notes)
        parts.append(test)
    if not split.surveyor:  # a mistake in the labels should not wait for the decoding
        roles.described(schema)
        for part in parts:
            roles.read_roles(part.table, schema)
    store, positions = read_images(parts, size, notices)
    found, everyone = np.concatenate(positions), [part.table for part in parts]
    own = np.arange(sum(map(len, tables.values())))
    only = needs_groups(schema, choices, split)
    usable = np.concatenate([roles.are_present(t, schema, grouped_only=only) for t in everyone])
    usable &= found != UNREAD
    # Copies of an image share a key, and so stay on one side.
    units = units_of(everyone, schema, choices, split, store.hashes[found])
    units = replace(units, copies=store.units[found])
    owners = owners_of(tables, usable[own], given, schema, choices, split)
    placed = split.place(units.select(own), usable[own], owners, holds_out=test is None)
    people = read_people(everyone, schema)
    trained = None if people is None else people[own]
    placed, schema = drafted(placed, schema, [*tables.values()], trained, notices)
    described = roles.described(schema)

    images = labelled(parts, store, positions, schema, notices, grouped_only=only)
    kept = np.flatnonzero(images.usable & (images.tables < len(sites)))
    held = np.flatnonzero(images.usable & (images.tables == len(sites)))
    kept = _without_test_images(images, parts, kept, held, notices, split)
    examples, tested = images.examples(kept, people), None
    split.require_variety(examples.labels, examples.groups)
    if repeats := len(kept) - len(np.unique(images.units(kept))):
        notices.private.append(
            f"{repeats:,} rows repeat another row's image. Copies stay on one side of the split, "
            "unless --person gives them to several people. ε covers them together only if it "
            "gives them to one."
        )
    if test is not None:
        whose = named_owners(test.table.select(held - len(own)), choices.partition, placed)
        tested = images.examples(held, people), units.select(held), whose
    left_out = len(images.usable) - len(kept) - len(held)
    return placed.dataset(
        examples, kept, tested, notices, name=name, rows_left_out=left_out, **described
    )


def _without_test_images(
    images: LabelledImages,
    parts: list[ImageTable],
    training: np.ndarray,
    test: np.ndarray,
    notices: Notices,
    split: Split,
) -> np.ndarray:
    """The training rows give way, so that a published test set stays whole.

    Under DP they stay, since one test image could otherwise remove many people from training.
    """
    leaked = np.isin(images.units(training), images.units(test))
    if leaked.all():
        raise InputError(
            "Every training image is also a test image. Give other rows as --test, or leave it out."
        )
    if leaked.any():
        fate = "which flatters the figures. Remove them" if split.is_private else "and are left out"
        text = f"{leaked.sum():,} training images are identical to a test image, {fate}."
        notices.add(Code.ROWS_LEFT_OUT, text)
        rows = training[leaked]
        starts = np.searchsorted(images.tables, images.tables[rows])
        named = [
            f"{parts[table].describe(row)} of {parts[table].table.name}"
            for table, row in zip(images.tables[rows], rows - starts, strict=True)
        ]
        notices.private.append(f"Also among the test images: {first_few(named)}.")
    return training if split.is_private else np.asarray(training[~leaked])
