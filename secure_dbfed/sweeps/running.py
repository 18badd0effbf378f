"""Run a sweep into a folder, from the start or from where it stopped."""

import logging
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from secure_dbfed.config.groups import MAY_CHANGE
from secure_dbfed.config.settings import option
from secure_dbfed.config.stated import ConfigLike, settings_of
from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.survey import Survey
from secure_dbfed.errors import InputError, SecureDbfedError, WriteError, command, listing
from secure_dbfed.federation.messages import FailedCheckError
from secure_dbfed.inference.loading import load
from secure_dbfed.inference.run import Run
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.devices import choose_device
from secure_dbfed.models.spec import CUSTOM
from secure_dbfed.progress import showing_progress, track
from secure_dbfed.results.own_metrics import Metrics, OwnMetrics
from secure_dbfed.runs import budget
from secure_dbfed.runs.callbacks import Callbacks, RoundResult
from secure_dbfed.runs.simulation import as_trained, planned
from secure_dbfed.runs.sources import Supplied, load_dataset
from secure_dbfed.storage import read_mapping, write_atomically
from secure_dbfed.store.folder import fresh_path
from secure_dbfed.store.report import Section
from secure_dbfed.sweeps import trainings
from secure_dbfed.sweeps.dropping import require_droppable, without_inputs
from secure_dbfed.sweeps.folder import DAMAGED, GUIDE, SHARED_GUIDE, Manifest, SweepFolder
from secure_dbfed.sweeps.jobs import in_jobs, is_parallel
from secure_dbfed.sweeps.plan import SweepPlan, Training
from secure_dbfed.sweeps.redrawing import dealt_for, recounts, require_dealt_rows
from secure_dbfed.sweeps.results import origin_note, remove_results, write_results
from secure_dbfed.sweeps.spending import planned_total
from secure_dbfed.sweeps.validation import Validator

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    """A finished sweep. `report` is the content of its report.json, with an entry for each run."""

    path: Path
    report: dict[str, Any] = field(repr=False)
    _model: CustomModel | None = field(default=None, repr=False)

    @property
    def runs(self) -> dict[str, Run]:
        """By name, in the order of `report["runs"]`."""
        folder, names = SweepFolder(self.path), (run["name"] for run in self.report["runs"])
        return {name: load(folder.run(name).path, model=self._model) for name in names}


def sweep(
    config: ConfigLike = None,
    *,
    out: str | Path | None = None,
    resume: str | Path | None = None,
    data: Any = None,
    test: Any = None,
    model: CustomModel | None = None,
    progress: bool = False,
    on_round: Callable[[RoundResult], object] | None = None,
    metrics: Metrics | None = None,
    jobs: int | None = None,
) -> Sweep:
    """Compare methods, privacy budgets and fairness targets on one split of the data.

    The arguments are those of `train`. In `config`, the settings `method`, `dp_epsilon`, `fair`,
    `max_gap`, `seed` and those of training may be lists, and `drop` a list of lists.
    Your own data needs `dp_epsilon`, in
    which "none" means no privacy. `resume` names a sweep whose unfinished and failed runs are to
    be finished, with the same data and model. `jobs` trainings run at once, through joblib.
    """
    settings = settings_of(config) | ({} if model is None else {"model": CUSTOM})
    stated: Any = settings.pop("jobs", None)
    jobs = stated if jobs is None else jobs
    if jobs is not None and (type(jobs) is not int or jobs < 1):
        raise InputError(f"--jobs must be a whole number from 1 up, not {jobs!r}.")
    if on_round and is_parallel(jobs):
        raise InputError("on_round would be called in other processes. Leave out it or jobs.")
    supplied = Supplied(data, test, model, Callbacks(on_round, OwnMetrics(metrics)))
    if resume and out and Path(out).resolve() != Path(resume).resolve():
        raise InputError("A resumed sweep stays in its folder. Leave out --out.")
    path = Path(resume or out or fresh_path("sweep"))
    folder = SweepFolder(path, settings.pop("private_out", None))
    with showing_progress(progress):
        (_resume if resume else _start)(folder, settings, supplied, jobs)
    report = folder.read_report()
    for run in report["runs"] if metrics else ():
        # Exact metrics of protected rows go to the caller who asked for them, and into no report.
        if (own := folder.run(run["name"]).metrics).exists():
            run["metrics"] = read_mapping(own, DAMAGED)
    return Sweep(folder.path, report, model)


def _start(
    folder: SweepFolder, settings: Mapping[str, Any], supplied: Supplied, jobs: int | None
) -> None:
    plan = SweepPlan(settings, has_own_rows=supplied.data is not None or supplied.test is not None)
    folder.prepare(split=any(plan.epsilons))
    rows = _Rows.of(plan, supplied)
    for warning in rows.dataset.notices.private:
        _log.warning("%s", warning)
    id_, surveys, plans = secrets.token_hex(8), recounts(plan, rows.dataset), []
    for training in plan.trainings if all(plan.epsilons) else ():
        config = training.config.changed(**rows.settled)
        dealt = dealt_for(plan, config.seed, without_inputs(rows.dataset, config.drop), surveys)
        plans.append(planned(config, as_trained(config, dealt)))
    if lifetime := budget.lifetime_of(plan.data_config, rows.dataset):
        budget.require_room(lifetime, [[*chain(*own.values())] for own in plans])
    with folder.locked():
        manifest = Manifest(
            settings=plan.settings(),
            survey=rows.dataset.survey,
            recounts=surveys,
            total=planned_total(plan, plans, rows.dataset, id_) if any(plan.epsilons) else None,
            data_fingerprint=rows.dataset.fingerprint(),
        )
        texts, schema = _texts(folder, plan), rows.dataset.schema
        with folder.starting(
            id_,
            texts | ({folder.schema: schema.to_toml()} if schema else {}),
            [folder.manifest],
        ):
            folder.write_manifest(manifest)
        _complete(folder, plan, rows, jobs)


def _resume(
    folder: SweepFolder, settings: Mapping[str, Any], supplied: Supplied, jobs: int | None
) -> None:
    manifest = folder.read_manifest()
    plan = SweepPlan(manifest.settings | dict(settings))
    if changed := SweepPlan(manifest.settings).differences(plan) - MAY_CHANGE:
        raise InputError(
            f"A resumed sweep keeps its plan, but this changes "
            f"{listing(map(option, sorted(changed)))}. Undo that, or start a new sweep."
        )
    with folder.locked():
        _complete(folder, plan, _rows_as_before(folder, plan, supplied), jobs)


def trained_rows(folder: SweepFolder, supplied: Supplied) -> Dataset:
    """What the sweep's runs trained on, without its validation rows."""
    return _rows_as_before(folder, SweepPlan(folder.read_manifest().settings), supplied).dataset


def _rows_as_before(folder: SweepFolder, plan: SweepPlan, supplied: Supplied) -> "_Rows":
    manifest = folder.read_manifest()
    # A draft is never made twice. Older sweeps have it only in their runs' folders.
    drafted = folder.schema, *(folder.run(name).schema for name in manifest.begun)
    schema = next((Schema.read(path) for path in drafted if path.exists()), None)
    rows = _Rows.of(plan, supplied, schema, manifest.survey)
    if rows.dataset.fingerprint() != manifest.data_fingerprint:
        raise InputError(
            f"The data or the schema has changed since the sweep in {folder.path} began. "
            "Restore it, or start a new sweep. Data that was given in Python must be again."
        )
    return rows


@dataclass(frozen=True)
class _Rows:
    dataset: Dataset
    settled: dict[str, Any]  # the settings that the rows decide
    supplied: Supplied

    @classmethod
    def of(
        cls,
        plan: SweepPlan,
        supplied: Supplied,
        schema: Schema | None = None,
        survey: Survey | None = None,
    ) -> "_Rows":
        choose_device(plan.data_config.device)
        config, dataset = load_dataset(plan.data_config, supplied, schema, survey=survey)
        require_dealt_rows(plan, config, dataset)
        require_droppable(plan, dataset)
        settled = config.model_dump(include={"image_column", "image_size"})
        return cls(trainings.with_origin_noted(dataset, origin_note(plan)), settled, supplied)


@dataclass
class _Outcome:
    runs: list[Section] = field(default_factory=list)
    errors: dict[str, Exception] = field(default_factory=dict)

    @contextmanager
    def surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except (WriteError, FailedCheckError):  # every later run would fail too
            raise
        except Exception as error:
            self.errors[name] = error.with_traceback(None)  # its frames hold a network
            _log.warning("The run %s failed, and the sweep goes on: %s", name, _message(error))


def _texts(folder: SweepFolder, plan: SweepPlan) -> dict[Path, str]:
    guide = SHARED_GUIDE if folder.is_split and None not in plan.epsilons else GUIDE
    return {folder.path / "README.txt": guide, folder.config: plan.to_toml()}


def _complete(folder: SweepFolder, plan: SweepPlan, rows: _Rows, jobs: int | None) -> None:
    outcome, ledger, seen = _Outcome(), plan.data_config.budget, folder
    if is_parallel(jobs):  # a worker may have another working directory
        seen = SweepFolder(
            folder.path.absolute(), folder.private.absolute() if folder.is_split else None
        )
    done = in_jobs(
        [partial(_train, seen, plan, training) for training in plan.trainings],
        rows,
        partial(_rows_as_before, seen, plan, rows.supplied),
        jobs=jobs,
        folders=[folder.private, *([ledger.resolve().parent] if ledger else [])],
    )
    try:
        folder.forget_start()
        remove_results(folder)  # they would understate the budget once more is spent
        for path, text in _texts(folder, plan).items():
            write_atomically(path, text)
        for _, own in zip(track(plan.trainings, "Trainings"), done, strict=True):
            outcome.runs += own.runs
            outcome.errors |= own.errors
        failures = [{"name": n, "error": _stored(e, folder)} for n, e in outcome.errors.items()]
        has_test_file = bool(plan.data_config.test) or rows.supplied.test is not None
        write_results(folder, plan, rows.dataset, outcome.runs, failures, has_test_file)
    except KeyboardInterrupt:
        interruption = KeyboardInterrupt()  # a run's own note would name the wrong command
        interruption.add_note(f"Continue with: {command('sweep', '--resume', folder.path)}")
        raise interruption from None
    except WriteError as error:
        error.then = f"Then continue with: {command('sweep', '--resume', folder.path)}"
        raise
    if not outcome.runs:
        first = next(iter(outcome.errors.values()))
        kind = InputError if isinstance(first, InputError) else SecureDbfedError
        raise kind(f"Every run of the sweep in {folder.path} failed. {_message(first)}") from first


def _train(folder: SweepFolder, plan: SweepPlan, training: Training, rows: _Rows) -> _Outcome:
    outcome, manifest = _Outcome(), folder.read_manifest()
    with outcome.surviving(training.name):
        fewer = without_inputs(rows.dataset, training.dropped)
        dealt = dealt_for(plan, training.config.seed, fewer, manifest.recounts)
        supplied = replace(rows.supplied, sweep_total=manifest.total)
        _gather(folder, training, replace(rows, dataset=dealt, supplied=supplied), outcome)
    return outcome


def _gather(folder: SweepFolder, training: Training, rows: _Rows, outcome: _Outcome) -> None:
    training = replace(training, config=training.config.changed(**rows.settled))
    config, trained = (
        training.config,
        trainings.finish(folder, training, rows.dataset, rows.supplied),
    )
    validator = None
    if rows.dataset.validation and not config.trains_alone:  # that has no one model
        validator = Validator(trained, rows.dataset, config.device, rows.supplied.model)
    for index, target in enumerate(training.targets):
        name = training.run_name(target)
        with outcome.surviving(name):
            run = trained
            if name != training.name:
                run = trainings.derive(folder, training, target, rows.supplied.callbacks.metrics)
            validation = validator.assess(run, index) if validator else None
            named: Section = {"name": name}
            named |= {"variant": training.variant} if training.variant else {}
            named |= {"dropped": list(training.dropped)} if training.dropped else {}
            outcome.runs.append(named | run.read_report() | {"validation": validation})


def _message(error: Exception) -> str:
    return str(error) if isinstance(error, SecureDbfedError) else f"{type(error).__name__}: {error}"


def _stored(error: Exception, folder: SweepFolder) -> str:
    """Another library's message might quote a row, and our own might count some."""
    is_told = isinstance(error, SecureDbfedError) and not folder.is_shareable
    return str(error) if is_told else type(error).__name__
