"""Prepare made-up tables as `train` does, without training."""

import torch

from secure_dbfed.data.encoding import with_knots
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.partitions import Split
from secure_dbfed.data.preparation import ColumnChoices, labelled_examples, settle_schema
from secure_dbfed.data.reading import ReadOptions, read_table
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.tabular import tabular_dataset

PUBLIC = Schema(
    public=True,
    target="outcome",
    sensitive=["sex"],
    columns=[
        Column(name="age", type="number", min=0, max=100, integer=True),
        Column(name="dose", type="number", min=0, max=5),
        Column(name="ward", type="category", categories=["east", "north", "west"]),
        Column(name="sex", type="category", categories=["Female", "Male"]),
        Column(name="outcome", type="category", categories=["no", "yes"]),
    ],
)
WIDE = with_knots(PUBLIC, 200)  # its rows are mostly zeros
_ROLES = {"target": "outcome", "sensitive": ["sex"]}


def write(path, text):
    path.write_bytes(text.encode())
    return path


def read(source, schema=None, **options):
    return read_table(source, ReadOptions(**{"columns": schema.names if schema else ()} | options))


def texts(table, column):
    return table[column].texts.take(table[column].codes).to_pylist()


def draft(*sources, schema=None, **choices):
    """The finished schema, and the notices."""
    tables, notices = [read(source, schema) for source in sources], Notices()
    return settle_schema(tables, schema, ColumnChoices(**_ROLES | choices), notices), notices


def encoded(source, schema=None, **options):
    """Each kept row's label, group and inputs."""
    tables, notices = [read(source, schema, **options)], Notices()
    settled = with_knots(settle_schema(tables, schema, ColumnChoices(**_ROLES), notices), 4)
    examples, _ = labelled_examples(tables, settled, notices)
    inputs = examples.inputs.take(torch.arange(len(examples))).tolist()
    return list(zip(examples.labels.tolist(), examples.groups.tolist(), inputs, strict=True))


def dataset(*sources, test=None, schema=None, **choices):
    sites = {f"site-{n}": read(source, schema) for n, source in enumerate(sources)}
    test = None if test is None else read(test, schema)
    chosen = ColumnChoices(**_ROLES | choices)
    return tabular_dataset("made up", sites, test, schema, chosen, Split(2, None, 0))
