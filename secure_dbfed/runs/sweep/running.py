"""Run a sweep into a folder, from the start or from where it stopped."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from secure_dbfed.data.examples import Dataset, Examples
from secure_dbfed.errors import InputError, SecureDbfedError, command, listing
from secure_dbfed.models.devices import choose_device
from secure_dbfed.progress import showing_progress, track
from secure_dbfed.reporting.wording import Report
from secure_dbfed.runs.config import option
from secure_dbfed.runs.folder import fresh_path
from secure_dbfed.runs.sources import Supplied, load_dataset
from secure_dbfed.runs.sweep import trainings
from secure_dbfed.runs.sweep.folder import GUIDE, Manifest, SweepFolder
from secure_dbfed.runs.sweep.plan import SweepPlan, Training
from secure_dbfed.runs.sweep.results import origin_note, remove_results, write_results
from secure_dbfed.runs.sweep.validation import Validator, set_aside
from secure_dbfed.runs.training import MAY_CHANGE
from secure_dbfed.storage import write_atomically

_log = logging.getLogger(__name__)


def sweep(
    settings: Mapping[str, Any], *, out: Path | None = None, progress: bool = False
) -> SweepFolder:
    plan, folder = SweepPlan(settings), SweepFolder(out or fresh_path("sweep"))
    folder.require_unused()
    with showing_progress(progress):
        rows = _Rows.of(plan)
        for warning in rows.dataset.notices.private:
            _log.warning("%s", warning)
        with folder.locked():
            folder.require_unused()
            fingerprint = rows.dataset.fingerprint()
            folder.write_manifest(Manifest(settings=plan.settings(), data_fingerprint=fingerprint))
            _complete(folder, plan, rows)
    return folder


def resume(path: Path, settings: Mapping[str, Any], *, progress: bool = False) -> SweepFolder:
    """Finish what is unfinished or failed. `settings` may choose another device or key."""
    folder = SweepFolder(path)
    manifest = folder.read_manifest()
    plan = SweepPlan(manifest.settings | dict(settings))
    if changed := SweepPlan(manifest.settings).differences(plan) - MAY_CHANGE:
        raise InputError(
            f"A resumed sweep keeps its plan, but this changes "
            f"{listing(map(option, sorted(changed)))}. Undo that, or start a new sweep."
        )
    with folder.locked(), showing_progress(progress):
        rows = _Rows.of(plan)
        if rows.dataset.fingerprint() != manifest.data_fingerprint:
            raise InputError(
                f"The data or the schema has changed since the sweep in {path} began. "
                "Restore it, or start a new sweep."
            )
        _complete(folder, plan, rows)
    return folder


@dataclass(frozen=True)
class _Rows:
    dataset: Dataset
    validation: Sequence[Examples]
    settled: dict[str, Any]  # the settings that the rows decide

    @classmethod
    def of(cls, plan: SweepPlan) -> "_Rows":
        choose_device(plan.data_config.device)
        config, dataset = load_dataset(plan.data_config, Supplied())
        dataset, validation = set_aside(dataset, plan.validation, config.seed)
        settled = config.model_dump(include={"image_column", "image_size"})
        return cls(trainings.with_origin_noted(dataset, origin_note(plan)), validation, settled)


@dataclass
class _Outcome:
    runs: list[Report] = field(default_factory=list)
    errors: dict[str, Exception] = field(default_factory=dict)

    @contextmanager
    def surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.errors[name] = error.with_traceback(None)  # its frames hold a network
            _log.warning("The run %s failed, and the sweep goes on: %s", name, _message(error))


def _complete(folder: SweepFolder, plan: SweepPlan, rows: _Rows) -> None:
    outcome = _Outcome()
    try:
        remove_results(folder)  # they would understate the budget once more is spent
        write_atomically(folder.path / "README.txt", GUIDE)
        write_atomically(folder.config, plan.to_toml())
        for training in track(plan.trainings, "Trainings"):
            with outcome.surviving(training.name):
                _gather(folder, training, rows, outcome)
        failures = [{"name": n, "error": _shareable(e)} for n, e in outcome.errors.items()]
        validation_rows = sum(map(len, rows.validation))
        write_results(folder, plan, rows.dataset, validation_rows, outcome.runs, failures)
    except KeyboardInterrupt:
        interruption = KeyboardInterrupt()  # a run's own note would name the wrong command
        interruption.add_note(f"Continue with: {command('sweep', '--resume', folder.path)}")
        raise interruption from None
    if not outcome.runs:
        first = next(iter(outcome.errors.values()))
        kind = InputError if isinstance(first, InputError) else SecureDbfedError
        raise kind(f"Every run of the sweep in {folder.path} failed. {_message(first)}") from first


def _gather(folder: SweepFolder, training: Training, rows: _Rows, outcome: _Outcome) -> None:
    training = replace(training, config=training.config.changed(**rows.settled))
    config, trained = training.config, trainings.finish(folder, training, rows.dataset)
    validator = None
    if rows.validation and config.method != "local":  # which has no one model to recommend
        validator = Validator(trained, rows.validation, config.device)
    for target in training.targets:
        name = training.run_name(target)
        with outcome.surviving(name):
            run = trained if name == training.name else trainings.derive(folder, training, target)
            validation = validator.assess(run) if validator else None
            outcome.runs.append({"name": name} | run.read_report() | {"validation": validation})


def _message(error: Exception) -> str:
    return str(error) if isinstance(error, SecureDbfedError) else f"{type(error).__name__}: {error}"


def _shareable(error: Exception) -> str:
    """Another library's message might quote a row."""
    return str(error) if isinstance(error, SecureDbfedError) else type(error).__name__
