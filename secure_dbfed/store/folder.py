"""The run folder: where each file lies, and whether the folder can be used."""

import errno
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError

from secure_dbfed.data.survey import Survey
from secure_dbfed.disk_space import errors_for
from secure_dbfed.errors import InputError, WriteError, command, quoted
from secure_dbfed.migrations.settings import RUN
from secure_dbfed.notices import Notice
from secure_dbfed.registry import ADAPT, ADAPT_TITLES
from secure_dbfed.storage import (
    Document,
    read_document,
    read_mapping,
    require_known_version,
    to_json,
    write_atomically,
)
from secure_dbfed.store.report import Report, RunReport, Training
from secure_dbfed.store.starting import MARK, remove, require_empty

DAMAGED = "The run folder is damaged. Restore it from a copy, or train again with a new --out."

COORDINATOR_RECORD = "coordinator.json"
SWEEP_MANIFEST = "sweep.json"

_SET_UP_FILES = ("README.txt", "config.toml", "schema.toml", "checkpoint.safetensors")

GUIDE = """\
This folder holds one run of secure-dbfed.

May be shared, once you accept what report.json lists under privacy.not_covered.
Without --dp-epsilon nothing here is protected.
  model.safetensors       the model
  report.html             the model card; it hides counts of under ten people
  schema.toml             the columns; a drafted one came from the data
  config.toml             the settings, with the paths of the data

Keep at the site:
  report.json             every figure, even of a group of one person
  predictions.csv         the test rows' labels and groups
  scores.csv              the same, with each row's site and probabilities
  curves.csv              the learning curves, as exact figures
  personal.json           after `secure-dbfed personalize`: each site's own calibration
  run.json                a hash of the data, and warnings that quote cells
  checksums.json          by which --resume finds damaged results, to rebuild them
  checkpoint.safetensors  each site's own state
  federation.json, attendance.json, checkpoint-earlier.safetensors
                          after `secure-dbfed join`: the sites, who was there when, and the round
                          before the last
  targets.safetensors     with --fair, summed counts and the test rows' outputs and labels
  round-first.safetensors, round-last.safetensors
                          the global weights as those rounds began, for `secure-dbfed attack`
  audit.json, audit.html  what `secure-dbfed attack` found; the page holds real records
  audit-shareable.html    the audit's summary, without any record
  ledger/                 the privacy budget spent; never edit, delete or roll it back
"""


class AdaptMark(Document):
    """adapt.json, in place of run.json: in source-only/, and in the first release's adaptations."""

    format_version: int = 1
    diverged_in: int | None = None  # the round


class Manifest(Document):
    """run.json: what --resume must find unchanged. It is written last when a run is set up."""

    upgrades = RUN

    format_version: int = 5
    id: str | None = None  # of a private run, in reports and in a lifetime ledger
    earlier_runs: tuple[Training, ...] = ()  # those that its first weights came from
    settings: dict[str, Any]
    survey: Survey
    data_fingerprint: str
    data_in_python: bool
    model: dict[str, Any]
    warnings: list[Notice]
    private_warnings: list[str]
    not_covered: list[str]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "run.json"
        self.config = path / "config.toml"
        self.schema = path / "schema.toml"
        self.checkpoint = path / "checkpoint.safetensors"
        self.first_round = path / "round-first.safetensors"
        self.last_round = path / "round-last.safetensors"
        self.audit = path / "audit.json"
        self.membership = path / "federation.json"
        self.attendance = path / "attendance.json"
        self.earlier_checkpoint = path / "checkpoint-earlier.safetensors"
        self.model = path / "model.safetensors"
        self.predictions = path / "predictions.csv"
        self.scores = path / "scores.csv"
        self.curves = path / "curves.csv"
        self.personal = path / "personal.json"
        self.page = path / "report.html"
        self.report = path / "report.json"  # written last: a run with one is finished
        self.targets = path / "targets.safetensors"
        self.results = self.model, self.targets, self.predictions, self.page, self.report
        self.checksums = path / "checksums.json"
        self.shortage = path / ".shortage.json"
        self.start_mark = path / MARK
        self.adaptation = path / "adapt.json"
        self.source_only = path / "source-only"
        self.local_networks = path / "local.safetensors"
        self.feature_plot = path / "features.png"

    def ledger(self, client: int) -> Path:
        return self.path / "ledger" / f"client-{client}.json"

    @property
    def is_finished(self) -> bool:
        """Its results may have been damaged or lost since."""
        return self.report.exists() or self.checksums.exists()

    @property
    def sweep(self) -> Path | None:
        """The folder of the sweep that this run is part of."""
        above = self.path.resolve().parent.parent
        return above if (above / SWEEP_MANIFEST).exists() else None

    @property
    def how_to_continue(self) -> str:
        if self.membership.exists() and not self.is_finished:
            return " the same `secure-dbfed join` command that began it."
        return f": {self._resuming()}"

    def remedy(self, result: Path) -> str:
        """What works for one of the results that is missing or damaged."""
        if self.adaptation.exists():
            again = command("adapt", "--config", self.config)
            return f"Restore it from a copy, or adapt again: {again}"
        if not self.sweep and not (self.manifest.exists() and self.checkpoint.exists()):
            return "Copy it again from the run's own folder, where --resume can also rebuild it."
        return f"Rebuild it, at no cost in ε, with: {self._resuming()}"

    def from_elsewhere(self, result: Path) -> str:
        """For a site that cannot rebuild a result."""
        if result == self.model:
            return "Copy it from another site of the run, since all have the same model."
        return "Restore it from a copy. Another site's report.json has the same figures."

    def _resuming(self) -> str:
        if self.sweep:
            return command("sweep", "--resume", self.sweep)
        with suppress(InputError):
            manifest = read_document(self.manifest, Manifest, DAMAGED)
            given = ["data=..."] * manifest.data_in_python
            given += ["model=..."] * (manifest.settings.get("model") == "custom")
            if manifest.settings.get("method") == ADAPT:
                call = (
                    f"secure_dbfed.adapt(resume={str(self.path)!r}, source=..., target_domain=...)"
                )
                return call if given else command("adapt", "--resume", self.path)
            if given:
                return f"secure_dbfed.resume({str(self.path)!r}, {', '.join(given)})"
        return command("train", "--resume", self.path)

    def require_unused(self) -> list[Path]:
        """It may hold what a failed start left, which is returned."""
        if self.manifest.exists():
            resume = f", or continue it with --resume {quoted(self.path)}"
            raise InputError(
                f"{self.path} already exists and holds a run, which is never overwritten. "
                f"Choose another --out{'.' if self.report.exists() else resume}"
            )
        if self.first_round.exists() or self._has_charges():
            raise InputError(f"{self.path} holds a run that has lost its run.json. {DAMAGED}")
        known: list[str] = []
        if self.sweep or self.membership.exists():  # no user has made this folder
            ledgers = (f"ledger/{path.name}" for path in self.path.glob("ledger/client-*"))
            known = [*_SET_UP_FILES, self.manifest.name, self.membership.name, *ledgers]
        return require_empty(self.path, known)

    def claim(self) -> None:
        """Empty the folder of a failed start. The caller holds the lock."""
        remove(self.require_unused())

    def _has_charges(self) -> bool:
        if not (paths := list(self.path.glob("ledger/client-*.json"))):
            return False
        from secure_dbfed.core.ledger import Ledger  # NumPy is slow to load

        return any(Ledger(path).charges() for path in paths)

    def require_existing(self) -> None:
        if not self.path.is_dir():
            raise InputError(f"There is no run folder at {self.path}. Check the path.")
        if (self.path / COORDINATOR_RECORD).exists():
            raise InputError(
                f"{self.path} is a coordinator's folder, which holds no model and no report. "
                "Use the folder that join wrote at a site."
            )
        if self.start_mark.exists() and not self.manifest.exists():
            raise InputError(
                f"The run in {self.path} stopped while it was being set up, and spent nothing. "
                "Run the command that began it again."
            )
        if not any(file.exists() for file in (self.manifest, self.report, self.config)):
            raise InputError(f"{self.path} is not a run folder. Give the folder that train wrote.")

    def read_manifest(self) -> Manifest:
        self.require_existing()
        if self.adaptation.exists():
            raise InputError(
                f"{self.path} was written by adapt without a checkpoint, so it cannot be resumed "
                f"or attacked. To run it anew: secure-dbfed adapt --config {self.config}"
            )
        return read_document(self.manifest, Manifest, DAMAGED)

    def read_report(self) -> dict[str, Any]:
        self.require_existing()
        if not self.is_finished and self.manifest.exists():
            raise InputError(
                f"The run in {self.path} has no report.json: it has not finished. "
                f"Continue it with{self.how_to_continue}"
            )
        if self.adaptation.exists() and not self.report.exists():
            diverged_in = read_document(self.adaptation, AdaptMark, DAMAGED).diverged_in
            cause = f"diverged in round {diverged_in}" if diverged_in else "has not finished"
            finished = RunFolder(self.source_only).report.exists()
            kept = f" Its source-only model is in {self.source_only}." if finished else ""
            raise InputError(
                f"The adaptation in {self.path} {cause}. Run adapt again, with a new --out.{kept}"
            )
        remedy = self.remedy(self.report)
        report = read_mapping(self.report, remedy)
        require_known_version(report, 1, str(self.report))
        kind = Report if str(report.get("method")) in ADAPT_TITLES else RunReport
        try:
            kind.model_validate(report)
        except ValidationError as error:
            field = error.errors()[0]["loc"][0]
            raise InputError(f"{self.report} lacks or garbles {field!r}. {remedy}") from error
        return report

    def mark_adaptation(self) -> None:
        write_atomically(self.adaptation, to_json(AdaptMark().model_dump()))

    def read_feature_plot(self) -> bytes | None:
        return self.feature_plot.read_bytes() if self.feature_plot.exists() else None

    def locked(self) -> AbstractContextManager[None]:
        return locked_folder(self.path, f"Another process is training in {self.path}. Let it end.")


@contextmanager
def locked_folder(path: Path, when_busy: str) -> Iterator[None]:
    """The operating system frees the lock when its holder dies."""
    make_folder(path)
    lock = FileLock(path / ".lock", timeout=0)
    with errors_for(path / ".lock"):
        try:
            lock.acquire()
        except Timeout:
            raise InputError(when_busy) from None
    try:
        yield
    finally:
        lock.release()


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise WriteError.of(error, path) from error
        raise InputError(
            f"Cannot create {path}: {error.strerror}. Choose another --out."
        ) from error


def fresh_path(label: str) -> Path:
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{label}"
    paths = (Path("runs", f"{name}-{n}" if n > 1 else name) for n in count(1))
    return next(path for path in paths if not path.exists())
