"""The `card` of a report: which model it is about, and what that model is for."""

import hashlib
from datetime import UTC, datetime
from importlib.metadata import version

from secure_dbfed.data.schema import Schema
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.report import Section


def card_of(folder: RunFolder, purpose: str | None) -> Section:
    """For a run that has just written its model."""
    return found_in(folder) | {
        "date": datetime.now(UTC).date().isoformat(),
        "version": version("secure-dbfed"),
        "purpose": purpose,
    }


def found_in(folder: RunFolder) -> Section:
    """What the folder itself tells, also where its report has no card."""
    schema = Schema.read(folder.schema) if folder.schema.exists() else None
    return {
        "model_sha256": fingerprint(folder),
        "inputs": schema and [{"name": c.name, "type": c.type} for c in schema.inputs],
        "schema_public": schema and bool(schema.public),
    }


def fingerprint(folder: RunFolder) -> str | None:
    if not folder.model.exists():
        return None
    with folder.model.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
