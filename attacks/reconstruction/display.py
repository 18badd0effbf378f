"""Model inputs as a person reads them."""

import io
import math

import numpy as np
from PIL import Image
from torch import Tensor

from secure_dbfed.attacks.reconstruction.cells import MISSING, read_cells
from secure_dbfed.attacks.reconstruction.spaces import Rows
from secure_dbfed.data.schema import POOLED, Column

_MISSING_TEXT = "(missing)"


def decode_rows(space: Rows, inputs: Tensor) -> list[dict[str, str]]:
    """By column name. A number beyond its column's bounds was encoded as the bound."""
    columns = [column for column, _ in space.columns]
    return [
        {column.name: _text(column, cell) for column, cell in zip(columns, row, strict=True)}
        for row in read_cells(space, inputs.detach().cpu().double()).tolist()
    ]


def png(image: Tensor) -> bytes:
    """Of [channels, height, width] from 0 to 1. Anything but three channels is shown in grey."""
    pixels = image.detach().cpu().clamp(0, 1)
    pixels = pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels.mean(0)
    file = io.BytesIO()
    Image.fromarray((pixels * 255).round().byte().numpy()).save(file, "PNG")
    return file.getvalue()


def _text(column: Column, cell: float) -> str:
    if column.type != "number":
        return (_MISSING_TEXT, POOLED, *(column.categories or ()))[int(cell)]
    if cell == MISSING:
        return _MISSING_TEXT
    assert column.min is not None and column.max is not None
    span = column.max - column.min
    above = math.expm1(cell * math.log1p(span)) if column.scale == "log" else cell * span
    # Float32 inputs hold about six digits of the range. Adding zero turns -0 into 0.
    reach = above + 1 if column.scale == "log" else span
    digits = 0 if column.integer else 5 - math.ceil(math.log10(reach))
    return np.format_float_positional(round(column.min + above, digits) + 0.0, trim="-")
