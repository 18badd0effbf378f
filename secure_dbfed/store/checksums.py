"""checksums.json: what a run's results were when it finished, so that damage to them shows."""

import csv
import hashlib
import io
from contextlib import suppress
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
    """Empty for a run of an older release, and if the file is itself damaged."""
    try:
        return read_document(folder.checksums, Checksums, "")
    except NewerFormatError:
        raise
    except InputError:
        return Checksums()


def note_results(folder: RunFolder) -> None:
    """Call it when all the results are sound."""
    noted = Checksums(files={path.name: digest(path) for path in folder.results if path.exists()})
    if folder.membership.exists():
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
    """Those that are missing too. Without checksums, a file is judged by its form."""
    noted = read_checksums(folder).files

    def is_sound(path: Path) -> bool:
        try:
            if path in (folder.model, folder.targets, folder.report) or path.name not in noted:
                _require_form(folder, path)
            # Arrays carry checksums of their own.
            return path.suffix == ".safetensors" or noted.get(path.name) in (None, digest(path))
        except NewerFormatError:
            raise
        except (OSError, ValueError, csv.Error):
            return False

    has_rule = folder.targets.exists() or folder.targets.name in noted
    expected = (path for path in folder.results if has_rule or path != folder.targets)
    return [path for path in expected if not is_sound(path)]


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _require_form(folder: RunFolder, path: Path) -> None:
    if path == folder.model:
        read_arrays(path, ModelSpec)
    elif path == folder.targets:
        StoredFit.read(folder.path)
    elif path == folder.report:
        folder.read_report()
    else:
        text = path.read_text("utf-8")
        is_whole = text.rstrip().endswith("</html>") if path == folder.page else text[-1:] == "\n"
        if not is_whole or "\0" in text or (path != folder.page and _lacks_rows(folder, text)):
            raise ValueError(path)


def _lacks_rows(folder: RunFolder, predictions: str) -> bool:
    header, *rows = csv.reader(io.StringIO(predictions))
    expected = len(rows)
    with suppress(InputError):
        report = folder.read_report()
        if site := report.get("federation"):
            expected = site["own_test_rows"]
        elif not report.get("test_count_noise"):  # or else the report's count is noised
            expected = report["data"]["test_rows"]
    return header[:3] != ["label", "group", "prediction"] or len(rows) != expected
