"""scikit-learn's 8 x 8 handwritten digits, with a made-up group: the colour of the ink."""

from io import BytesIO

import numpy as np
from PIL import Image

from secure_dbfed.data.examples import Notices
from secure_dbfed.data.images.files import table_of
from secure_dbfed.data.images.named import PATH_COLUMN, NamedSet, Request, public_schema
from secure_dbfed.data.images.rows import ImageTable
from secure_dbfed.errors import InputError
from secure_dbfed.notices import Code, Notice

INKS = {"black": (0, 0, 0), "blue": (70, 110, 230)}
BLUE_SHARE = 0.3
_DARKEST = 16  # of scikit-learn's values


def read_digits(request: Request) -> NamedSet:
    if request.root is not None:
        raise InputError("The digits set is built in and reads no files. Leave --data out.")
    from sklearn.datasets import load_digits  # slow to import, and few runs need it

    bunch = load_digits()
    # The same share of every digit is blue, so the ink says nothing about the label.
    generator, blue = np.random.default_rng(0), np.zeros(len(bunch.target), bool)
    for digit in bunch.target_names:
        rows = generator.permutation(np.flatnonzero(bunch.target == digit))
        blue[rows[: round(BLUE_SHARE * len(rows))]] = True
    inks = np.where(blue, "blue", "black").tolist()

    columns = {
        PATH_COLUMN: [f"{row}.png" for row in range(len(inks))],
        "digit": list(map(str, bunch.target)),
        "ink": inks,
    }
    drawn = [_draw(image, ink) for image, ink in zip(bunch.images, inks, strict=True)]
    categories = {"digit": list(map(str, bunch.target_names)), "ink": list(INKS)}
    warning = (
        f"The group 'ink' is synthetic: a random {BLUE_SHARE:.0%} of each digit's images are drawn "
        "in blue. These fairness figures show how the program works, and describe no people."
    )
    return NamedSet(
        ImageTable(table_of("digits", columns), PATH_COLUMN, drawn),
        None,
        public_schema(categories, "digit", "ink"),
        Notices([Notice.of(Code.SYNTHETIC_GROUPS, warning)]),
    )


def _draw(darkness: np.ndarray, ink: str) -> bytes:
    pixels = 255 - darkness[..., None] / _DARKEST * (255 - np.array(INKS[ink]))
    file = BytesIO()
    Image.fromarray(np.rint(pixels).astype(np.uint8)).save(file, "PNG")
    return file.getvalue()
