"""Made-up rows with the shape of a schema, on which to try out an ε."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from secure_dbfed.data.roles import levels
from secure_dbfed.data.schema import Column, Schema

_SIGNAL = 1.5  # the deviation of the log-odds, which gives an AUC of about 0.8


def plain_schema(schema: Schema) -> Schema:
    """The same classes, groups and inputs, in a form that is simple to make up."""
    roles = (
        Column(name=name, type="category", categories=tuple(levels(schema.column(name))))
        for name in schema.roles
    )
    numbers = {"type": "number", "day_first": None, "missing": ()}
    inputs = (one.model_copy(update=numbers) if one.is_quantity else one for one in schema.inputs)
    named = schema.model_dump(include={"target", "sensitive", "positive_label"})
    return Schema(public=True, columns=(*inputs, *roles), **named)


def made_up_rows(
    schema: Schema, rows: int, class_shares: Sequence[float], seed: int
) -> pd.DataFrame:
    """Independent columns, of which a few matter much and many a little."""
    generator, classes = np.random.default_rng(seed), len(class_shares)
    cells, logits = {}, np.zeros((rows, classes))
    for column, rank in zip(schema.inputs, generator.permutation(len(schema.inputs)), strict=True):
        cells[column.name], features = _cells(column, rows, generator)
        effect = features @ generator.normal(size=(features.shape[1], classes))
        effect -= effect.mean(1, keepdims=True)  # what all classes share decides nothing
        logits += (effect - effect.mean(0)) / (effect.std(0) + 1e-9) / (1 + rank) ** 0.75
    logits *= _SIGNAL / max((logits[:, 0] - logits[:, -1]).std(), 1e-9)
    logits += generator.gumbel(size=logits.shape)
    for _ in range(20):  # until each class has its share
        found = (np.bincount(logits.argmax(1), minlength=classes) + 0.5) / rows
        logits += 0.7 * np.log(np.clip(class_shares, 1 / rows, 1) / found)
    for name in schema.roles:
        names = np.array(levels(schema.column(name)))
        drawn = generator.integers(len(names), size=rows)
        cells[name] = names[logits.argmax(1) if name == schema.target else drawn]
    return pd.DataFrame(cells)


def _cells(
    column: Column, rows: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The values, and features of them on which the outcome depends."""
    if not column.is_quantity:
        names = np.array(column.categories or [""])
        odds = 1 / np.arange(1, len(names) + 1)
        codes = generator.choice(len(names), rows, p=odds / odds.sum())
        return names[codes], generator.normal(size=(len(names), 2))[codes]
    assert column.min is not None and column.max is not None
    unit, span = generator.beta(2.5, 3.5, rows), column.max - column.min
    above = np.expm1(unit * np.log1p(span)) if column.scale == "log" else unit * span
    values = column.min + (above.round() if column.integer else above)
    return values, np.stack([unit, (unit - 0.4) ** 2], 1)
