"""The run folder: where each file lies, and whether the folder can be used."""

from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from secure_dbfed.data.survey import Survey
from secure_dbfed.errors import InputError, command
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
from secure_dbfed.store.description import DescriptionReport, is_description
from secure_dbfed.store.private import Folder, PrivateFile, SharedFile, read_link
from secure_dbfed.store.report import Report, RunReport, Training
from secure_dbfed.store.starting import MARK

DAMAGED = "The run folder is damaged. Restore it from a copy, or train again with a new --out."

COORDINATOR_RECORD = "coordinator.json"
SWEEP_MANIFEST = "sweep.json"

_SET_UP_FILES = ("README.txt", "config.toml", "schema.toml", "checkpoint.safetensors")

Part = Literal["training", "test", "validation"]


class AdaptMark(Document):
    """adapt.json, in place of run.json: in each model's own folder, and in the first release's."""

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


class RunFolder(Folder):
    config = SharedFile("config.toml")
    schema = SharedFile("schema.toml")
    model = SharedFile("model.safetensors")
    effects = SharedFile("effects.csv")
    page = SharedFile("report.html")
    report = SharedFile("report.json")  # written last: a run with one is finished
    adaptation = SharedFile("adapt.json")
    adapted = SharedFile("adapted")
    source_only = SharedFile("source-only")
    feature_plot = SharedFile("features.png")  # only without DP

    checkpoint = PrivateFile("checkpoint.safetensors")
    earlier_checkpoint = PrivateFile("checkpoint-earlier.safetensors")
    first_round = PrivateFile("round-first.safetensors")
    last_round = PrivateFile("round-last.safetensors")
    membership = PrivateFile("federation.json")
    attendance = PrivateFile("attendance.json")
    predictions = PrivateFile("predictions.csv")
    scores = PrivateFile("scores.csv")
    curves = PrivateFile("curves.csv")
    metrics = PrivateFile("metrics.json")  # the user's own, where ε covers the test rows
    targets = PrivateFile("targets.safetensors")
    checksums = PrivateFile("checksums.json")
    personal = PrivateFile("personal.json")
    local_networks = PrivateFile("local.safetensors")
    audit = PrivateFile("audit.json")
    ledgers = PrivateFile("ledger")

    def ledger(self, site: int, part: Part = "training") -> Path:
        return self.ledgers / f"{'client' if part == 'training' else part}-{site}.json"

    def withdraw_failed_start(self) -> None:
        """Its draft and its counts were never paid for, and the next start draws them anew."""
        if self.is_split and (self.path / MARK).exists():
            for path in (self.schema, self.config):
                path.unlink(missing_ok=True)

    @property
    def results(self) -> tuple[Path, ...]:
        return self.model, self.targets, self.predictions, self.effects, self.page, self.report

    @property
    def is_finished(self) -> bool:
        """Its results may have been damaged or lost since."""
        return self.report.exists() or (self.has_private and self.checksums.exists())

    @property
    def sweep(self) -> Path | None:
        """The folder of the sweep that this run is part of."""
        above = self.path.resolve().parent.parent
        return above if is_sweep(above) else None

    @property
    def job(self) -> str | None:
        """What was done here in place of training."""
        with suppress(InputError):
            return read_mapping(self.config, "").get("job")
        return None

    @property
    def how_to_continue(self) -> str:
        if self.membership.exists() and not self.is_finished:
            return " the same `secure-dbfed join` command that began it."
        if self.job:
            return " the same command and a new --out. What it has spent stays spent."
        return f": {self._resuming()}"

    def remedy(self, result: Path) -> str:
        """What works for one of the results that is missing or damaged."""
        if result == self.model and (job := self.job):
            return f"{self.path} was written by {job}, which trains no model."
        if self.job:
            return "Restore it from a copy."
        if self.adaptation.exists():
            again = command("adapt", "--config", self.config)
            return f"Restore it from a copy, or adapt again: {again}"
        if not (self.sweep or self.has_private):
            return f"Copy it again. Its owner can rebuild it with --resume and {self.private}."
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

    def require_unused(self, known: Collection[str] = ()) -> list[Path]:
        if not self.manifest.exists():
            if self.first_round.exists() or self.has_charges():
                raise InputError(
                    f"{self.private} holds a run that has lost its run.json. {DAMAGED}"
                )
            # An earlier release left no mark of a start. No user has made such a folder.
            if not self.is_split and (self.sweep or self.membership.exists()):
                ledgers = (f"ledger/{path.name}" for path in self.ledgers.glob("client-*"))
                known = [*_SET_UP_FILES, self.manifest.name, self.membership.name, *ledgers]
        return super().require_unused(known)

    def has_charges(self) -> bool:
        if not (paths := list(self.ledgers.glob("*.json"))):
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
        if (self.path / MARK).exists() and not self.manifest.exists():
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
        self.require_private()
        return read_document(self.manifest, Manifest, DAMAGED)

    def read_report(self) -> dict[str, Any]:
        self.require_existing()
        is_set_up = self.manifest.exists() or (self.is_split and not self.adaptation.exists())
        if is_set_up and not self.is_finished:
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
            (DescriptionReport if is_description(report) else kind).model_validate(report)
        except ValidationError as error:
            field = error.errors()[0]["loc"][0]
            raise InputError(f"{self.report} lacks or garbles {field!r}. {remedy}") from error
        return report

    def mark_adaptation(self) -> None:
        write_atomically(self.adaptation, to_json(AdaptMark().model_dump()))

    def read_feature_plot(self) -> bytes | None:
        return self.feature_plot.read_bytes() if self.feature_plot.exists() else None


def is_sweep(path: Path) -> bool:
    link = read_link(path)
    return link.kind == "sweep" if link else (path / SWEEP_MANIFEST).exists()


def fresh_path(label: str) -> Path:
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{label}"
    paths = (Path("runs", f"{name}-{n}" if n > 1 else name) for n in count(1))
    return next(path for path in paths if not (path.exists() or Path(f"{path}.private").exists()))
