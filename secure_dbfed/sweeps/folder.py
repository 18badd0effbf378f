"""The sweep folder: where each file lies, and which trainings have begun."""

from pathlib import Path
from typing import Any

from secure_dbfed.data.survey import Survey
from secure_dbfed.errors import InputError, command
from secure_dbfed.locks import locked
from secure_dbfed.migrations.settings import SWEEP
from secure_dbfed.storage import (
    Document,
    read_document,
    read_mapping,
    require_known_version,
    to_json,
    write_atomically,
)
from secure_dbfed.store.folder import SWEEP_MANIFEST, RunFolder
from secure_dbfed.store.private import Folder, SharedFile
from secure_dbfed.store.report import PrivacyTotal
from secure_dbfed.sweeps.plan import NONE

DAMAGED = "The sweep folder is damaged. Restore it from a copy, or sweep again with a new --out."

_FILES = """\
  report.html, plots/       the results
  summary.tex               the page's main table, for LaTeX
  report.json               every figure of every run
  runs.csv, summary.csv     a row for each run and for each setting
  groups.csv                accuracy and AUC by group
  alternatives.csv          if --drop varies, what each choice costs and gains
  config.toml, schema.toml  the settings, with the paths of the data, and the columns
  runs/                     a folder for each run, with its own README.txt
"""
SHARED_GUIDE = f"""\
This folder holds one sweep of secure-dbfed under differential privacy. Open report.html.
It may be handed on whole, once you accept what report.json lists under privacy.not_covered.
The exact data and the ledgers are in a private folder, which stays with its owner. That lies
beside this one with the ending .private, unless --private-out moved it.

{_FILES}"""
GUIDE = f"""\
This folder holds one sweep of secure-dbfed. Open report.html. Do not hand the folder on whole.
Runs without --dp-epsilon are unprotected: their models and figures can reveal rows, and their
folders hold exact data. The page and the plots hide counts of under ten people, and the other
files hide nothing. Never edit or delete a run's ledgers, which record the privacy budget spent.

{_FILES}"""


class Manifest(Document):
    """sweep.json. `begun` tells a run folder that was deleted from one that was never made."""

    upgrades = SWEEP

    format_version: int = 4
    settings: dict[str, Any]
    survey: Survey
    recounts: dict[int, Survey] = {}  # noqa: RUF012  # with --redraw, for each later seed
    total: PrivacyTotal | None = None  # as planned, for the runs' cards
    data_fingerprint: str
    begun: tuple[str, ...] = ()


class Leakage(Document):
    """leakage.json: membership over all rounds of a training, as the mean of its sites."""

    format_version: int = 1
    auc: float | None = None
    true_positive_rate: float | None = None
    false_positive_rate: float | None = None
    reason: str | None = None  # why it could not be measured


class SweepFolder(Folder):
    kind, manifest_name = "sweep", SWEEP_MANIFEST

    schema = SharedFile("schema.toml")
    config = SharedFile("config.toml")
    report = SharedFile("report.json")  # written last

    @property
    def is_shareable(self) -> bool:
        """Whether it may be handed on whole, which takes DP in every training."""
        return self.is_split and NONE not in self.read_manifest().settings["dp_epsilon"]

    @property
    def audited(self) -> Path:
        """The folder for the results with their leakage."""
        return self.private if self.is_shareable else self.path

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / "runs" / name)

    def leakage(self, name: str) -> Path:
        return self.run(name).private / "leakage.json"

    def read_leakage(self, name: str) -> Leakage | None:
        path = self.leakage(name)
        return (
            read_document(path, Leakage, "Delete it, and audit again.") if path.exists() else None
        )

    def read_manifest(self) -> Manifest:
        self.require_private()
        if not self.manifest.exists():
            raise InputError(f"There is no sweep in {self.path}. Give the folder that sweep wrote.")
        return read_document(self.manifest, Manifest, DAMAGED)

    def write_manifest(self, manifest: Manifest) -> None:
        write_atomically(self.manifest, to_json(manifest.model_dump(mode="json")))

    def has_begun(self, name: str) -> bool:
        return name in self.read_manifest().begun

    def note_begun(self, name: str) -> None:
        with locked(self.private / "begun.lock", "the sweep"):  # trainings may run at once
            manifest = self.read_manifest()
            if name not in manifest.begun:
                self.write_manifest(manifest.model_copy(update={"begun": (*manifest.begun, name)}))

    def read_report(self) -> dict[str, Any]:
        if not self.report.exists():
            raise InputError(
                f"The sweep in {self.path} has no report.json: it has not finished. "
                f"Continue it with: {command('sweep', '--resume', self.path)}"
            )
        again = command("sweep", "--resume", self.path)
        report = read_mapping(self.report, f"Rebuild it, at no cost in ε, with: {again}")
        require_known_version(report, 1, str(self.report))
        return report
