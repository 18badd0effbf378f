"""checksums.json: what a run's results were when it finished, so that damage to them shows."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from secure_dbfed.errors import InputError, NewerFormatError
from secure_dbfed.migrations.runs import CHECKSUMS
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.storage import Document, read_document, to_json, write_atomically
from secure_dbfed.store.arrays import read_arrays
from secure_dbfed.store.fit import StoredFit
from secure_dbfed.store.folder import RunFolder


class Checksums(Document):
    upgrades = CHECKSUMS

    format_version: int = 2
    files: dict[str, str] = {}  # noqa: RUF012
    # Only at a site, which cannot repeat the closing sums alone: what came of them.
    report: str | None = None
    spec: ModelSpec | None = None


def read_checksums(folder: RunFolder) -> Checksums:
    """Empty if the file is missing or is itself damaged."""
    try:
        return read_document(folder.checksums, Checksums, "")
    except NewerFormatError:
        raise
    except InputError:
        return Checksums()


def note_results(folder: RunFolder) -> None:
    """Call it when all the results are sound."""
    noted = Checksums(files={path.name: digest(path) for path in folder.results if path.exists()})
    if folder.membership.exists() and folder.model.exists():
        report, spec = folder.report.read_text("utf-8"), read_arrays(folder.model, ModelSpec)[1]
        noted = noted.model_copy(update={"report": report, "spec": spec})
    write_atomically(folder.checksums, to_json(noted.model_dump(mode="json")))


def rewrite_page(folder: RunFolder, page: str) -> None:
    write_atomically(folder.page, page)
    if (noted := read_checksums(folder)).files:
        content = noted.model_dump(mode="json")
        content["files"][folder.page.name] = digest(folder.page)
        write_atomically(folder.checksums, to_json(content))


def damaged_results(folder: RunFolder) -> list[Path]:
    """Those that are missing, cannot be opened, or differ from their checksum."""
    noted = read_checksums(folder).files
    readers: dict[Path, Callable[[], object]] = {
        folder.model: lambda: read_arrays(folder.model, ModelSpec),
        folder.targets: lambda: StoredFit.read(folder.path),
        folder.report: folder.read_report,
    }

    def is_sound(path: Path) -> bool:
        try:
            readers.get(path, path.stat)()
            # Arrays carry checksums of their own.
            return path.suffix == ".safetensors" or noted.get(path.name) in (None, digest(path))
        except NewerFormatError:
            raise
        except (OSError, ValueError):
            return False

    lacked = [p for p in (folder.targets, folder.effects) if not (p.exists() or p.name in noted)]
    expected = (path for path in folder.results if path not in lacked)
    return [path for path in expected if not is_sound(path)]


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
