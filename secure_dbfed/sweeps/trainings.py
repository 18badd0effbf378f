"""One training of a sweep, taken as far as it goes. Budget that was spent is never spent again."""

from dataclasses import replace

from secure_dbfed.config.groups import MAY_CHANGE
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Dataset, Notices
from secure_dbfed.errors import InputError
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.inference.loading import load
from secure_dbfed.notices import Notice
from secure_dbfed.results.own_metrics import OwnMetrics
from secure_dbfed.runs.rebuilding import rebuild, scratch_in
from secure_dbfed.runs.simulation import as_trained
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.runs.training import continue_on, restore_config, start
from secure_dbfed.store.checksums import note_results
from secure_dbfed.store.folder import DAMAGED, RunFolder
from secure_dbfed.store.private import make_folder
from secure_dbfed.sweeps.folder import SweepFolder
from secure_dbfed.sweeps.plan import Training
from secure_dbfed.sweeps.retarget import retarget


def finish(
    sweep: SweepFolder, training: Training, dataset: Dataset, supplied: Supplied
) -> RunFolder:
    folder, config = sweep.run(training.name), training.config
    if folder.manifest.exists():
        sweep.note_begun(training.name)  # the sweep may have stopped just before it did so
        with folder.locked():
            _continue(folder, config, dataset, supplied)
        return folder
    if folder.report.exists():
        return folder
    if may_have_spent(sweep, training):
        raise InputError(
            f"{folder.path} has lost its files, and may have spent privacy budget, so it is not "
            "trained again. Restore it from a copy."
        )
    start(folder, config, dataset, supplied, lambda: sweep.note_begun(training.name))
    return folder


def may_have_spent(sweep: SweepFolder, training: Training) -> bool:
    """The sweep notes a training before any client sends, so deleting its files hides nothing."""
    folder = sweep.run(training.name)
    if sweep.has_begun(training.name):
        return True
    if any(file.exists() for file in (folder.manifest, folder.model, folder.report)):
        return True
    try:
        return folder.has_charges()
    except InputError:
        return True


def derive(
    sweep: SweepFolder, training: Training, target: Target | None, metrics: OwnMetrics
) -> RunFolder:
    """The run of another rule on a finished training. It reads no row, and so spends nothing."""
    folder = sweep.run(training.run_name(target))

    def write(into: RunFolder, _: object = None) -> None:
        trained = load(sweep.run(training.name).path, device=training.config.device)
        retarget(trained, into, target, metrics)

    if folder.manifest.exists():
        restore_config(folder)
        rebuild(folder, write)
        return folder
    folder.make_like(sweep.run(training.name))
    with scratch_in(folder) as fresh:
        write(fresh)
        note_results(fresh)
        # The manifest goes last, since it marks a whole copy.
        for source, to in {fresh.path: folder.path, fresh.private: folder.private}.items():
            made = (path for path in source.rglob("*") if path.is_file())
            for path in sorted(made, key=fresh.manifest.__eq__):
                make_folder((to / path.relative_to(source)).parent)
                path.replace(to / path.relative_to(source))
    return folder


def with_origin_noted(dataset: Dataset, note: Notice) -> Dataset:
    notices = replace(dataset.notices, warnings=[*dataset.notices.warnings, note])
    return replace(dataset, notices=notices)


def _continue(folder: RunFolder, wanted: TrainConfig, dataset: Dataset, supplied: Supplied) -> None:
    """As `train --resume` does, but on rows that the run's own settings would not load."""
    manifest = folder.read_manifest()

    def rows() -> Dataset:
        trained_on = as_trained(wanted, dataset)
        if manifest.data_fingerprint != trained_on.fingerprint():
            raise InputError(f"{folder.path} holds a run on other rows. {DAMAGED}")
        notices = Notices(manifest.warnings, manifest.private_warnings, manifest.not_covered)
        return replace(trained_on, survey=manifest.survey, notices=notices)

    config = TrainConfig(**manifest.settings | wanted.model_dump(include=MAY_CHANGE))
    continue_on(folder, config, rows, supplied)
