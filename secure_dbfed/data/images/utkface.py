"""UTKFace (Zhang, Song and Qi, 2017), whose labels are in the files' names."""

import re
from bisect import bisect_left
from pathlib import Path

from secure_dbfed.data.examples import Notices
from secure_dbfed.data.images.files import image_names, table_of
from secure_dbfed.data.images.named import (
    AGE_BINS,
    AGE_CUTS,
    PATH_COLUMN,
    Layout,
    NamedSet,
    Request,
    public_schema,
)
from secure_dbfed.data.images.rows import ImageTable, first_few
from secure_dbfed.data.schema import Column
from secure_dbfed.notices import Code

GENDERS = ("Male", "Female")
RACES = ("White", "Black", "Asian", "Indian", "Others")

_LABELS = re.compile(r"(?P<age>\d{1,3})_(?P<gender>[01])_(?P<race>[0-4])_")
_LAYOUT = Layout(
    "UTKFace",
    "https://susanqq.github.io/UTKFace/ (the aligned and cropped faces)",
    "UTKFace/AGE_GENDER_RACE_TIME.jpg.chip.jpg",
    ("utkface", "UTKFace", "utkface_aligned_cropped"),
)


def read_utkface(request: Request) -> NamedSet:
    folder = _LAYOUT.find(request.root, "images named by their labels", ("UTKFace", ""), _has_faces)
    races = RACES if request.all_races else RACES[:4]
    names = image_names(folder, nested=False)
    matches = {name: _LABELS.match(name) for name in names}
    faces = {name: m for name, m in matches.items() if m and int(m["race"]) < len(races)}

    notices = Notices()
    if unlabelled := [repr(name) for name, match in matches.items() if not match]:
        notices.add(
            Code.ROWS_LEFT_OUT,
            f"{len(unlabelled):,} of {len(names):,} UTKFace images lack a label in their name, "
            "and are left out.",
        )
        notices.private.append(f"Names without age, gender and race: {first_few(unlabelled)}.")

    schema = public_schema({"age": AGE_BINS, "gender": GENDERS, "race": races}, "age", "race")
    ages = [match["age"] for match in faces.values()]
    if "age" in request.binned:
        schema = schema.replacing(Column(name="age", type="number"))
    else:
        ages = [AGE_BINS[bisect_left(AGE_CUTS, int(age))] for age in ages]
    columns = {
        PATH_COLUMN: list(faces),
        "age": ages,
        "gender": [GENDERS[int(match["gender"])] for match in faces.values()],
        "race": [races[int(match["race"])] for match in faces.values()],
    }
    images = ImageTable(table_of(folder, columns), PATH_COLUMN, [folder / name for name in faces])
    return NamedSet(images, None, schema, notices, len(unlabelled))


def _has_faces(folder: Path) -> bool:
    return folder.is_dir() and any(map(_LABELS.match, image_names(folder, nested=False)))
