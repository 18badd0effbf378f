"""FairFace (Kärkkäinen and Joo, 2021). Its validation images are the test rows."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from secure_dbfed.data.examples import Notices
from secure_dbfed.data.images.files import image_paths
from secure_dbfed.data.images.named import (
    AGE_BINS,
    PATH_COLUMN,
    Layout,
    NamedSet,
    Request,
    public_schema,
)
from secure_dbfed.data.images.rows import ImageTable
from secure_dbfed.data.reading import read_table
from secure_dbfed.data.schema import MISSING_MARKERS
from secure_dbfed.data.spelling import value_key
from secure_dbfed.data.table import Cells, Table
from secure_dbfed.errors import InputError, listing
from secure_dbfed.notices import Code

RACES = (
    "White",
    "Black",
    "Indian",
    "East Asian",
    "Southeast Asian",
    "Middle Eastern",
    "Latino_Hispanic",
)

_CATEGORIES = {"age": AGE_BINS, "gender": ("Male", "Female"), "race": RACES}
_ARCHIVES = ("fairface-img-margin025-trainval", "fairface-img-margin125-trainval")
_LAYOUT = Layout(
    "FairFace",
    "https://github.com/joojs/fairface (the images with padding 0.25, and both label files)",
    "fairface_label_train.csv, fairface_label_val.csv, train/ and val/",
    ("fairface", "FairFace", *_ARCHIVES),
)
# Only two bins can pass for dates, so each such date has one origin.
_DATES = {
    "3-9": re.compile(r"0?9\W+mar|mar\W+0?9|0?3\W+sept?|sept?\W+0?3"),
    "10-19": re.compile(r"19\W+oct|oct\W+19"),
}


def read_fairface(request: Request) -> NamedSet:
    notices = Notices()
    training, test = (_read_part(request, part, notices) for part in ("train", "val"))
    return NamedSet(training, test, public_schema(_CATEGORIES, "age", "race"), notices)


def _read_part(request: Request, part: str, notices: Notices) -> ImageTable:
    name = f"fairface_label_{part}.csv"
    labels = _LAYOUT.find(request.root, name, [name])
    places = [str(Path(folder, part)) for folder in ("", *_ARCHIVES)]
    images = _LAYOUT.find(request.root, f"the folder {part}/", places, Path.is_dir)
    table = read_table(labels, request.options)
    if lacking := [column for column in (PATH_COLUMN, *_CATEGORIES) if column not in table]:
        raise InputError(
            f"{labels} lacks the column(s) {listing(lacking)}. Download FairFace's labels again."
        )
    columns = {key: table[key] for key in (PATH_COLUMN, *_CATEGORIES)}
    columns["age"] = _ages(table, notices)
    table = replace(table, columns=columns, header={key: key for key in columns})
    return ImageTable(table, PATH_COLUMN, image_paths(table, PATH_COLUMN, images.parent))


def _ages(table: Table, notices: Notices) -> Cells:
    """The age bins, with those that a spreadsheet took for dates put back."""
    cells = table["age"]
    keys = cells.value_keys()
    meant = [next((b for b, date in _DATES.items() if date.fullmatch(key)), key) for key in keys]
    known = {"", *AGE_BINS, *map(value_key, MISSING_MARKERS)}
    if (unknown := np.array([age not in known for age in meant])).any():
        raise InputError(
            f"{table.first('age', unknown)} is none of FairFace's age bins. A spreadsheet turns "
            "'3-9' and '10-19' into dates: download the file again, and do not save it from one."
        )
    if restored := cells.counts[np.array(meant) != np.array(keys)].sum():
        notices.add(
            Code.DAMAGED_DATA_SET,
            f"A spreadsheet had turned {restored:,} ages in {table.name} into dates. "
            "They were read as the bins '3-9' and '10-19'.",
        )
    return Cells.of(pa.array(meant).take(cells.codes))
