"""Tables' rows with their images, and an account of the rows that had to be left out."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from secure_dbfed.data import roles
from secure_dbfed.data.examples import Examples, Notices
from secure_dbfed.data.images.inputs import ImageInputs
from secure_dbfed.data.images.store import UNREAD, ImageStore, Source, store_images
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError
from secure_dbfed.notices import Code

MOST_NAMED = 20


@dataclass(frozen=True)
class ImageTable:
    table: Table
    column: str
    sources: Sequence[Source]  # one for each row

    def describe(self, row: int) -> str:
        cells = self.table[self.column]
        text = cells.texts[cells.codes[row]].as_py()
        return f"{text!r} (row {self.table.lines[row]})"


def first_few(names: Sequence[str]) -> str:
    more = f"; and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return "; ".join(names[:MOST_NAMED]) + more


def read_images(
    parts: Sequence[ImageTable], size: int, notices: Notices, *, keep: bool = True
) -> tuple[ImageStore, list[np.ndarray]]:
    """One store for all the tables, and each row's position in it, or UNREAD."""
    stored = store_images(
        list(chain.from_iterable(part.sources for part in parts)), size, keep=keep
    )
    positions, start = [], 0
    for part in parts:
        table, own = part.table, stored.positions[start : start + len(part.table)]
        unread = np.flatnonzero(own == UNREAD).tolist()
        if len(unread) == len(table):
            first = part.sources[0]
            raise InputError(
                f"No image of {table.name} can be read: the first, "
                f"{first.absolute() if isinstance(first, Path) else part.describe(0)}, is "
                f"{stored.faults[start]}. Check the files, and the paths in the column "
                f"{part.column!r}, which start at the table's folder."
            )
        if unread:
            notices.add(
                Code.ROWS_LEFT_OUT,
                f"{len(unread):,} of {len(table):,} images of {table.name} are missing or "
                "unreadable, and are left out.",
            )
            named = [f"{part.describe(row)} is {stored.faults[start + row]}" for row in unread]
            notices.private.append(f"Images left out of {table.name}: {first_few(named)}.")
        positions.append(own)
        start += len(table)
    return stored.store, positions


@dataclass(frozen=True)
class LabelledImages:
    """All rows of some tables, one table after another."""

    store: ImageStore
    positions: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    tables: np.ndarray  # the number of each row's table
    usable: np.ndarray  # the row has an image and a class

    def examples(self, rows: np.ndarray, people: np.ndarray | None = None) -> Examples:
        inputs = ImageInputs(self.store, self.positions[rows])
        return Examples(
            inputs, self.labels[rows], self.groups[rows], None if people is None else people[rows]
        )

    def units(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self.store.units[self.positions[rows]])


def labelled(
    parts: Sequence[ImageTable],
    store: ImageStore,
    positions: Sequence[np.ndarray],
    schema: Schema,
    notices: Notices,
    *,
    grouped_only: bool = False,
) -> LabelledImages:
    """Unlabelled rows' images are in the store too, so that another --target finds the same one."""
    coded = [roles.read_roles(part.table, schema) for part in parts]
    usable = []
    for part, codes, own in zip(parts, coded, positions, strict=True):
        table, read = part.table, own != UNREAD
        has_roles = roles.are_usable(table, schema, *codes, grouped_only=grouped_only)
        usable.append(has_roles & read)
        if not usable[-1].any():
            raise InputError(f"No row of {table.name} has a readable image and a target.")
        if lacking := np.count_nonzero(read & ~has_roles):
            notices.add(
                Code.ROWS_LEFT_OUT,
                f"{lacking:,} of {len(table):,} rows of {table.name} have no target"
                f"{' or no group' * grouped_only}, and are left out.",
            )
    labels, groups = (np.concatenate(codes) for codes in zip(*coded, strict=True))
    tables = np.repeat(np.arange(len(parts)), [len(part.table) for part in parts])
    return LabelledImages(
        store, np.concatenate(positions), labels, groups, tables, np.concatenate(usable)
    )
