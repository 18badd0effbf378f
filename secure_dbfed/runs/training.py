"""Train a simulated federation into a run folder, from the start or from a checkpoint."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from secure_dbfed.config.defaults import with_weights_named
from secure_dbfed.config.files import is_cut
from secure_dbfed.config.groups import MAY_CHANGE
from secure_dbfed.config.settings import TrainConfig, option
from secure_dbfed.config.stated import ConfigLike, settings_of
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.data.examples import Dataset, Notices
from secure_dbfed.data.schema import Schema
from secure_dbfed.errors import InputError, WriteError, listing, quoted
from secure_dbfed.federation.driver import drive
from secure_dbfed.federation.messages import FailedCheckError
from secure_dbfed.inference.loading import load
from secure_dbfed.inference.run import Run
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.devices import choose_device
from secure_dbfed.models.spec import CUSTOM
from secure_dbfed.progress import showing_progress
from secure_dbfed.results.own_metrics import Metrics, OwnMetrics
from secure_dbfed.results.privacy import privacy_warnings
from secure_dbfed.runs import budget
from secure_dbfed.runs.attempt import Attempt
from secure_dbfed.runs.callbacks import Callbacks, RoundResult
from secure_dbfed.runs.kinds import Kind, kind_of
from secure_dbfed.runs.rebuilding import rebuild, write_at_site
from secure_dbfed.runs.reopening import require_same_data
from secure_dbfed.runs.retraining import EarlierRun
from secure_dbfed.runs.simulation import as_trained, resolved
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.storage import read_document, read_mapping, write_atomically
from secure_dbfed.store.folder import DAMAGED, Manifest, RunFolder, fresh_path
from secure_dbfed.store.membership import membership_of

_log = logging.getLogger(__name__)

_MIGRATED = {"early_source_only"}  # a run that has begun has it, and its config.toml does not


def train(
    config: ConfigLike = None,
    *,
    out: str | Path | None = None,
    data: Any = None,
    test: Any = None,
    model: CustomModel | None = None,
    progress: bool = False,
    on_round: Callable[[RoundResult], object] | None = None,
    metrics: Metrics | None = None,
) -> Run:
    """Train, evaluate, and write a run folder at `out` (by default, a new one under `runs/`).

    `config` is a TrainConfig, a mapping of its fields, or the path of a TOML file. `data` is a
    data frame or an (inputs, labels, groups) triple to deal out, or a list or a dict of them
    with one for each client. `test` is one more. `model` is an `nn.Module`, which is copied, or
    a function (inputs, outputs) that builds one.

    `on_round` is called after each round. `metrics` maps names to functions of the test rows'
    (labels, predictions), whose values appear in `Run.report`. They are exact, so report.json
    has them only if no ε covers those rows.
    """
    settings = settings_of(config) | ({} if model is None else {"model": CUSTOM})
    stated = TrainConfig(**settings)
    choose_device(stated.device)
    if stated.job:
        raise InputError(f"This is the config of {stated.job}. Remove its line job, to train.")
    if stated.model == CUSTOM and model is None:
        raise InputError("--model custom needs the network itself: pass model= in Python.")
    if stated.adapts and (on_round or metrics):
        raise InputError("An adaptation takes no on_round or metrics. Use evaluate on its run.")
    private_out, is_private = stated.private_out, stated.dp_epsilon is not None
    if private_out and not is_private:
        _log.warning(
            "Without --dp-epsilon all files stay in the run folder, despite --private-out."
        )
    if out is not None:
        RunFolder(Path(out), private_out).prepare(split=is_private)
    supplied = Supplied(data, test, model, Callbacks(on_round, OwnMetrics(metrics)))
    with showing_progress(progress):
        earlier = EarlierRun.read(stated.init_from) if stated.init_from else None
        stated = earlier.inherited(stated) if earlier else stated
        stated, dataset = kind_of(stated).load(
            stated, supplied, earlier.schema if earlier else None
        )
        for warning in dataset.notices.private:
            _log.warning("%s", warning)
        folder = RunFolder(fresh_path(stated.method) if out is None else Path(out), private_out)
        start(folder, stated, dataset, supplied, earlier=earlier)
    return _finished(folder, supplied, stated.device)


def resume(
    path: str | Path,
    config: ConfigLike = None,
    *,
    data: Any = None,
    test: Any = None,
    model: CustomModel | None = None,
    progress: bool = False,
    on_round: Callable[[RoundResult], object] | None = None,
    metrics: Metrics | None = None,
) -> Run:
    """Finish an interrupted run, or rebuild a finished one's damaged results at no cost in ε.

    Pass the `data`, `test` and `model` that it began with.
    `config` may choose another device or micro-batch size, and say where the private folder is.
    Any other change is refused.
    """
    settings = settings_of(config)
    folder = RunFolder(Path(path), settings.get("private_out"))
    manifest = folder.read_manifest()
    if folder.job:
        raise InputError(folder.remedy(folder.model))
    if folder.membership.exists() and not folder.is_finished:
        raise InputError(
            f"{path} is one site's part of a federation, which cannot go on alone. "
            f"Continue it with{folder.how_to_continue}"
        )
    settled = TrainConfig(**manifest.settings)
    if not is_cut(folder.config):
        own = TrainConfig(**settings_of(folder.config) | settled.model_dump(include=_MIGRATED))
        _require_same(settled, own, f"{folder.config} changes")
    wanted = with_weights_named(settled.changed(**settings))
    _require_same(settled, wanted, "A resumed run keeps its plan, but this changes")
    supplied = Supplied(data, test, model, Callbacks(on_round, OwnMetrics(metrics)))
    rows = partial(reload_dataset, folder, wanted, manifest, supplied)
    with folder.locked(), showing_progress(progress):
        if not continue_on(folder, wanted, rows, supplied):
            _log.warning("The run in %s had already finished. Nothing more was spent.", path)
    return _finished(folder, supplied, wanted.device)


def _finished(folder: RunFolder, supplied: Supplied, device: str) -> Run:
    """Exact metrics of protected rows go to the caller who asked for them, and into no report."""
    run = load(folder.path, model=supplied.model, device=device)
    if supplied.callbacks.metrics and folder.metrics.exists():
        run.report["metrics"] = read_mapping(folder.metrics, DAMAGED)
    return run


def start(
    folder: RunFolder,
    stated: TrainConfig,
    dataset: Dataset,
    supplied: Supplied,
    before_spending: Callable[[], None] = lambda: None,
    earlier: EarlierRun | None = None,
    kind: Kind | None = None,
) -> None:
    """Set up a run on prepared rows, and train it."""
    dataset = as_trained(stated, dataset)
    config = resolved(stated, dataset)

    def announce(ledgers: Sequence[Ledger]) -> None:
        for warning in privacy_warnings(ledgers, ()):  # while Ctrl-C still helps
            _log.warning("%s", warning)
        before_spending()

    lifetime = budget.lifetime_of(config, dataset)
    attempt = Attempt(
        folder,
        config,
        dataset,
        supplied,
        lifetime,
        is_new=True,
        earlier=earlier,
        kind=kind,
        before_spending=announce,
    )
    with _saying_how_to_continue(folder):
        _run(attempt, supplied.callbacks)


def reload_dataset(
    folder: RunFolder, config: TrainConfig, manifest: Manifest, supplied: Supplied
) -> Dataset:
    """The rows that a run began with, or a refusal."""
    if folder.sweep:
        raise InputError(
            f"{folder.path} is part of a sweep, which has a split of its own. Resume the sweep "
            "itself, or train a run with --config and this config.toml."
        )
    if manifest.data_in_python and supplied.data is None and supplied.test is None:
        given = "source= and target_domain=" if config.adapts else "data="
        raise InputError(f"This run's data was given in Python. Pass the same {given} there again.")
    schema = read_document(folder.schema, Schema, DAMAGED) if folder.schema.exists() else None
    member = membership_of(folder)
    _, dataset = kind_of(config).load(
        config, supplied, schema, member.site if member else None, manifest.survey
    )
    dataset = as_trained(config, dataset)
    require_same_data(folder, manifest, dataset)
    notices = Notices(manifest.warnings, manifest.private_warnings, manifest.not_covered)
    return replace(dataset, notices=notices)


def continue_on(
    folder: RunFolder, config: TrainConfig, rows: Callable[[], Dataset], supplied: Supplied
) -> bool:
    """Go on from the checkpoint, with the rows that the run began with.

    False if the run had finished, and all its results are sound.
    """

    def run(into: RunFolder | None = None, _: object = None) -> None:
        dataset = rows()
        lifetime = budget.lifetime_of(config, dataset)
        attempt = Attempt(folder, config, dataset, supplied, lifetime, is_new=False)
        _run(attempt, supplied.callbacks, into)

    with _saying_how_to_continue(folder):
        restore_config(folder)
        if folder.is_finished:
            is_site = folder.membership.exists()
            return rebuild(folder, partial(write_at_site, folder, config, rows) if is_site else run)
        run()
        return True


def restore_config(folder: RunFolder) -> None:
    if is_cut(folder.config):
        write_atomically(folder.config, TrainConfig(**folder.read_manifest().settings).to_toml())
        _log.warning("%s had lost its end, and was written again from run.json.", folder.config)


def _run(attempt: Attempt, callbacks: Callbacks, into: RunFolder | None = None) -> None:
    def on_round(round_: int) -> None:
        callbacks.after_round(attempt.session, attempt.local.scored, round_)

    with closing(attempt):
        try:
            drive(
                attempt,
                attempt,
                title="Training rounds",
                on_round=on_round,
                has_stopped=lambda: attempt.session.training.has_stopped,
            )
        except (InputError, KeyboardInterrupt) as stop:
            if (kept := attempt.salvage()) and isinstance(stop, InputError):
                raise InputError(f"{stop} {kept}") from stop
            if kept:
                stop.add_note(kept)
            raise
        attempt.finish(into=into)


@contextmanager
def _saying_how_to_continue(folder: RunFolder) -> Iterator[None]:
    """A start that has failed leaves no run to continue, and says what to do itself."""
    try:
        yield
    except KeyboardInterrupt as interruption:
        if folder.manifest.exists():
            interruption.add_note(f"Continue with{folder.how_to_continue}")
        raise
    except FailedCheckError as error:
        if folder.sweep:
            raise
        raise FailedCheckError(f"{error} --resume {quoted(folder.path)}") from None
    except WriteError as error:
        if folder.manifest.exists():
            error.then = f"Then continue with{folder.how_to_continue}"
        raise


def _require_same(settled: TrainConfig, other: TrainConfig, what: str) -> None:
    before, after = settled.settings(), other.settings()
    changed = [n for n in sorted(before.keys() | after.keys()) if before.get(n) != after.get(n)]
    if names := [option(name) for name in changed if name not in MAY_CHANGE]:
        raise InputError(f"{what} {listing(names)}. Undo that, or start a new run.")
