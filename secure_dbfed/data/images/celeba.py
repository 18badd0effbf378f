"""CelebA (Liu, Luo, Wang and Tang, 2015). Its validation images are not used."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from secure_dbfed.data.examples import Notices
from secure_dbfed.data.images.named import PATH_COLUMN, Layout, NamedSet, Request, public_schema
from secure_dbfed.data.images.rows import ImageTable, first_few
from secure_dbfed.data.table import Cells, Table
from secure_dbfed.errors import InputError
from secure_dbfed.notices import Code

_TRAINING, _VALIDATION, _TEST = "012"
_FLAGS = {"-1": 0, "1": 1}
_IMAGES = "img_align_celeba"
_LAYOUT = Layout(
    "CelebA",
    "https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html (the aligned and cropped images)",
    f"list_attr_celeba.txt, list_eval_partition.txt and {_IMAGES}/",
    ("celeba", "CelebA"),
)


def read_celeba(request: Request) -> NamedSet:
    attribute_file = _find_list(request.root, "Anno", "list_attr_celeba.txt")
    partition_file = _find_list(request.root, "Eval", "list_eval_partition.txt")
    places = [f"{top}{_IMAGES}{again}" for top in ("", "Img/") for again in (f"/{_IMAGES}", "")]
    folder = _LAYOUT.find(request.root, f"the folder {_IMAGES}/", places, Path.is_dir)

    notices = Notices()
    table, categories = _read_attributes(attribute_file, notices)
    files = table[PATH_COLUMN]
    names = files.texts.take(files.codes).to_pylist()
    partition = _read_partition(partition_file)
    if unplaced := [repr(name) for name in names if name not in partition]:
        notices.add(
            Code.ROWS_LEFT_OUT,
            f"{len(unplaced):,} images are not in {partition_file}, and are left out.",
        )
        notices.private.append(f"Images without a partition: {first_few(unplaced)}.")

    def part(code: str, title: str) -> ImageTable:
        rows = [row for row, name in enumerate(names) if partition.get(name) == code]
        if not rows:
            raise _damaged(partition_file, f"marks no labelled image for {title} ({code})")
        sources = [folder / names[row] for row in rows]
        return ImageTable(table.select(np.array(rows)), PATH_COLUMN, sources)

    schema = public_schema(categories, "Smiling", "Male")
    training, test = part(_TRAINING, "training"), part(_TEST, "testing")
    return NamedSet(training, test, schema, notices, len(unplaced))


def _find_list(root: Path | None, folder: str, name: str) -> Path:
    places = [f"{top}{name}{ending}" for top in ("", f"{folder}/") for ending in ("", ".gz")]
    return _LAYOUT.find(root, name, places)


def _read_attributes(path: Path, notices: Notices) -> tuple[Table, dict[str, tuple[str, str]]]:
    """A count, the attributes' names, and then a file's name with -1 or 1 for each."""
    rows = _rows(path)
    (_, count), (_, attributes) = next(rows, (0, [])), next(rows, (0, []))
    if len(count) != 1 or not count[0].isdecimal() or not attributes:
        raise _damaged(path, "does not start with a count and a line of attribute names")
    names, lines, flags = [], [], bytearray()
    for line, (name, *values) in rows:
        if len(values) != len(attributes) or not _FLAGS.keys() >= set(values):
            raise _damaged(path, f"lacks -1 or 1 for each of its attributes in row {line}")
        names.append(name)
        lines.append(line)
        flags.extend(map(_FLAGS.__getitem__, values))
    if int(count[0]) != len(names):
        notices.add(
            Code.DAMAGED_DATA_SET,
            f"{path} announces {int(count[0]):,} images but lists {len(names):,}. "
            "Unless you edited it, download it again.",
        )
    # Words, because a group called "-1 & 1" would mean nothing in a report.
    categories = {name: (f"not {name}", name) for name in attributes}
    codes = np.frombuffer(flags, np.uint8).reshape(len(names), len(attributes))
    columns = [Cells(pa.array(categories[name]), codes[:, i]) for i, name in enumerate(attributes)]
    header = [PATH_COLUMN, *attributes]
    table = Table.of(str(path), header, [Cells.from_list(names), *columns], np.array(lines))
    return table, categories


def _read_partition(path: Path) -> dict[str, str]:
    partition = {}
    for line, cells in _rows(path):
        if len(cells) != 2 or cells[1] not in (_TRAINING, _VALIDATION, _TEST):
            raise _damaged(path, f"lacks a file's name and 0, 1 or 2 in row {line}")
        partition[cells[0]] = cells[1]
    return partition


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for line, text in enumerate(file, 1):
                if cells := text.split():
                    yield line, cells
    except UnicodeError as error:
        raise _damaged(path, "is not UTF-8 text") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise _damaged(path, f"cannot be read: {cause}") from error


def _damaged(path: Path, fault: str) -> InputError:
    return InputError(f"{path} {fault}. Download it again from {_LAYOUT.address}.")
