"""A table's columns as ONNX inputs, read as `data.encoding` and `data.roles` read them."""

import math
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto, helper

from secure_dbfed.data import roles
from secure_dbfed.data.dates import missing_days
from secure_dbfed.data.encoding import category_slots, grids
from secure_dbfed.data.notation import TINY_ZERO
from secure_dbfed.data.numbers import missing_codes
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.spelling import key_among
from secure_dbfed.export.nodes import Nodes
from secure_dbfed.export.spellings import has_own_zeros, is_number, literal, pattern_of, thousands

_NO_GROUP, _UNLISTED = -(2**20), -(2**40)  # far enough apart to be told after any crossing
_PYTHON_MISSING = "nan|None|<NA>"  # onnxruntime turns each object of an array into its str()
_EXACT_IN_FLOAT32 = 2**24
# Of the way between two knots, by which rounding may move a value. Whole numbers are not rounded.
_MOST_ROUNDING, _MOST_BETWEEN_WHOLE_NUMBERS = 2e-5, 1e-4


def cells_of(front: Nodes, schema: Schema, column: Column) -> str:
    """A number, a day or NaN, or a category's slot."""
    if column.type == "date":
        return _days(front, schema, column)
    if column.type == "number":
        return _numbers(front, schema, column)
    slots = category_slots(column, schema.missing_keys(column))
    return front.add("Cast", _looked_up(front, column, slots, 1), to=TensorProto.DOUBLE)


def groups_of(front: Nodes, schema: Schema) -> str:
    """Each row's group, or -1 where it has none, and less for a value that is none of them."""
    group = front.add("Identity", 0)
    for column in map(schema.column, schema.sensitive):
        levels = roles.levels(column)
        if column.type == "number" or column.cuts:
            code = _level(front, column, _numbers(front, schema, column))
        else:
            by_key = roles.level_places(column) | dict.fromkeys(
                schema.missing_keys(column), _NO_GROUP
            )
            other = len(levels) - 1 if column.pooled else _UNLISTED
            code = _looked_up(front, column, by_key, other)
        group = front.add("Add", front.add("Mul", group, len(levels)), code)
    listed = front.add("Where", front.add("Less", group, 0), roles.ABSENT, group)
    return front.add("Where", front.add("Less", group, _UNLISTED // 2), group, listed)


def _level(front: Nodes, column: Column, values: str) -> str:
    """The bin of each number, or without cuts the whole number that it is."""
    cuts = np.array(column.cuts or roles.levels(column), float)
    above = front.add("Greater", front.add("Unsqueeze", values, [1]), cuts)
    code = front.add("ReduceSum", front.add("Cast", above, to=TensorProto.INT64), [1], keepdims=0)
    expected = values if column.cuts else front.add("Gather", np.append(cuts, np.nan), code)
    neither = front.add("Where", front.add("IsNaN", values), _NO_GROUP, _UNLISTED)
    return front.add("Where", front.add("Equal", values, expected), code, neither)


def _numbers(front: Nodes, schema: Schema, column: Column) -> str:
    codes = missing_codes(schema.missing_keys(column))
    kind = np.dtype(np.float32 if _fits_float32(column, codes) else np.float64)
    given = front.input(column.name, helper.np_dtype_to_tensor_dtype(kind))
    values = front.add("Cast", given, to=TensorProto.DOUBLE)
    for code in codes:
        values = front.add("Where", front.add("Equal", given, kind.type(code)), np.nan, values)
    return values


def _days(front: Nodes, schema: Schema, column: Column) -> str:
    given = front.input(column.name, TensorProto.DOUBLE)
    day = front.add("Unsqueeze", front.add("Floor", given), [1])
    is_none = front.add("Equal", day, missing_days(schema.missing_keys(column)))
    count = front.add(
        "ReduceSum", front.add("Cast", is_none, to=TensorProto.INT64), [1], keepdims=0
    )
    return front.add("Where", front.add("Greater", count, 0), np.nan, given)


def _fits_float32(column: Column, codes: list[float]) -> bool:
    """Most programs feed float32, so only a column that it would blur asks for more."""
    if column.cuts or any(abs(code) >= _EXACT_IN_FLOAT32 for code in codes):
        return False
    assert column.min is not None and column.max is not None
    span, largest = column.max - column.min, max(abs(column.min), abs(column.max))
    if not 1e-30 < largest < 1e30:
        return False
    if column.scale == "log":  # it is steepest at the lower bound
        span, largest = math.log1p(span), min(largest, abs(column.min) + 1)
    rounding = float(np.spacing(np.float32(largest))) / 2 / span * max(grids(column), default=32)
    return rounding < (_MOST_BETWEEN_WHOLE_NUMBERS if column.integer else _MOST_ROUNDING)


def _looked_up(front: Nodes, column: Column, by_key: Mapping[str, int], otherwise: int) -> str:
    """Each distinct text gets the value of the first pattern that it matches."""
    written = {key_among(name, by_key): f"|{literal(name)}" for name in column.spellings}
    words, numbers = ([k for k in sorted(by_key) if is_number(k) == kind] for kind in (False, True))
    numbers.sort(key=lambda key: not has_own_zeros(key))  # 038 before 38, which also matches it

    def choices(keys: list[str]) -> list[tuple[str, int]]:
        return [(pattern_of(key) + written.get(key, ""), by_key[key]) for key in keys]

    others = [(_PYTHON_MISSING, by_key[""]), *[(thousands(), otherwise)] * bool(numbers)]
    zero = [(rf"\s*{TINY_ZERO}\s*", by_key["0"])] if "0" in by_key else []
    patterns, values = zip(
        *zero, *choices(words), *others, *choices(numbers), ("(?s).*", otherwise), strict=True
    )
    texts, places = front.distinct(front.input(column.name, TensorProto.STRING))
    texts = front.add("Unsqueeze", texts, [1])
    matches = [front.add("RegexFullMatch", texts, pattern=pattern) for pattern in patterns]
    matched = front.add("Cast", front.add("Concat", *matches, axis=1), to=TensorProto.INT32)
    first = front.add("ArgMax", matched, axis=1, keepdims=0)
    return front.add("Gather", front.add("Gather", values, first), places)
