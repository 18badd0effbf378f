"""The `card` of a report: which model it is about, and what that model is for."""

import hashlib
from datetime import UTC, datetime
from importlib.metadata import version

from secure_dbfed.data.protected import COMMONLY_USED, protected_inputs
from secure_dbfed.data.schema import Schema
from secure_dbfed.notices import Code, Notice
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.report import Card, Input


def card_of(folder: RunFolder, purpose: str | None) -> Card:
    """For a run that has just written its model."""
    card = found_in(folder)
    card.date = datetime.now(UTC).date().isoformat()
    card.version, card.purpose = version("secure-dbfed"), purpose
    return card


def found_in(folder: RunFolder) -> Card:
    """What the folder itself tells, also where its report has no card."""
    schema = Schema.read(folder.schema) if folder.schema.exists() else None
    card = Card(
        model_sha256=fingerprint(folder),
        inputs=schema and _inputs(schema),
        schema_public=schema and bool(schema.public),
    )
    columns = [c for c in schema.columns if c.meanings] if schema else []
    each = {c.name: {k: text for k, text in (c.meanings or {}).items() if text} for c in columns}
    if meanings := {name: own for name, own in each.items() if own}:
        card.meanings = meanings
    return card


def _inputs(schema: Schema) -> list[Input]:
    inputs = {column.name: Input(name=column.name, type=column.type) for column in schema.inputs}
    for name, attribute in protected_inputs(schema).items():
        inputs[name].resembles = attribute
    for column in (column for column in schema.inputs if column.unit):
        inputs[column.name].unit = column.unit
    return list(inputs.values())


def protected_warnings(schema: Schema | None) -> list[Notice]:
    found = protected_inputs(schema) if schema else {}
    if not (named := [f"{n!r} ({own})" for n, own in found.items() if own not in COMMONLY_USED]):
        return []
    text = (
        f"The model takes inputs that look like protected attributes: {', '.join(named[:20])}. "
        "Check that this is lawful where you use it. --drop leaves one out, and --sensitive also "
        "compares its groups."
    )
    return [Notice.of(Code.PROTECTED_INPUTS, text)]


def fingerprint(folder: RunFolder) -> str | None:
    if not folder.model.exists():
        return None
    with folder.model.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
