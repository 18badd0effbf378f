"""Finding image files: in a table's path column, and in a folder."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from secure_dbfed.data.images.decoding import EXTENSIONS
from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.table import Cells, Table
from secure_dbfed.errors import InputError, listing


def is_image_name(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def find_image_column(
    table: Table, dropped: Sequence[str] = (), *, private: bool = False
) -> str | None:
    """The column in which most filled cells name an image file."""
    skipped = set(map(name_key, dropped))
    kept = (name for key, name in table.header.items() if key not in skipped)
    shares = {name: _share_of_images(table[name]) for name in kept}
    # One person must not decide whether a private run is about images.
    if private and (mixed := [name for name, share in shares.items() if 0.25 < share < 0.75]):
        raise InputError(
            f"Only some cells of {listing(mixed)} name an image. Choose the column with "
            "--image-column, or leave it out with --drop."
        )
    found = [name for name, share in shares.items() if share > 0.5]
    if len(found) > 1:
        raise InputError(
            f"{table.name} has several columns of image paths: {listing(found)}. "
            "Choose one with --image-column."
        )
    return found[0] if found else None


def _share_of_images(cells: Cells) -> float:
    texts = [text for text in cells.texts[:1000].to_pylist() if text]
    return sum(map(is_image_name, texts)) / max(len(texts), 1)


def image_paths(table: Table, column: str, base: Path | None = None) -> list[Path]:
    """Each row's file. A relative path starts at the table's folder, or else the current one."""
    if base is None:
        origin = Path(table.name)
        base = origin if origin.is_dir() else origin.parent if origin.is_file() else Path()
    cells = table[column]
    paths = [_path(base, text) for text in cells.texts.to_pylist()]
    return [paths[code] for code in cells.codes.tolist()]


def _path(base: Path, text: str) -> Path:
    if "\\" in text and not os.path.isfile(base / text):  # noqa: PTH113  # it never raises
        text = text.replace("\\", "/")  # the table was written on Windows
    return base / text


def image_names(folder: Path, *, nested: bool) -> list[str]:
    """Relative and sorted. Hidden files, such as the `._` companions of macOS, are not images."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Check the path.")

    names = []
    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if nested and not name.startswith(".")]
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        names += [prefix + f for f in files if is_image_name(f) and not f.startswith(".")]
    return sorted(names)


def folder_table(path: Path, column: str) -> Table:
    """A row for each image in a folder and its subfolders, or for one image."""
    names = [path.name] if path.is_file() else image_names(path, nested=True)
    if not names:
        raise InputError(
            f"{path} holds no images. Their names must end in {listing(EXTENSIONS, 20)}."
        )
    return table_of(path, {column: names})


def table_of(origin: Path | str, columns: Mapping[str, Sequence[str]]) -> Table:
    """Unlike a table that is read, it keeps the spaces around a file's name."""
    try:
        coded = [pa.array(texts, pa.string()).dictionary_encode() for texts in columns.values()]
    except UnicodeError as error:
        raise InputError(
            f"A file's name in {origin} is not UTF-8: {error.args[1]!a}. Rename it."
        ) from error
    cells = [Cells(column.dictionary, np.asarray(column.indices)) for column in coded]
    return Table.of(str(origin), list(columns), cells, np.arange(len(coded[0])) + 1)
