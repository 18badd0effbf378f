"""Make a finished run's damaged results again. Sound files stay as they are, and no ε is spent."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Dataset
from secure_dbfed.disk_space import errors_for
from secure_dbfed.errors import InputError
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.results.effects import write_effects
from secure_dbfed.results.pages import page_of
from secure_dbfed.results.writing import write_predictions
from secure_dbfed.runs.reopening import first_spec
from secure_dbfed.runs.sites import LocalSites
from secure_dbfed.storage import write_atomically
from secure_dbfed.store.arrays import read_arrays, under, write_arrays
from secure_dbfed.store.checkpoint import Checkpoint
from secure_dbfed.store.checksums import (
    damaged_results,
    digest,
    note_results,
    read_checksums,
    rewrite_page,
)
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.report import RunReport

_log = logging.getLogger(__name__)

_SCRATCH = ".rebuilding"


def rebuild(folder: RunFolder, write: Callable[[RunFolder, Sequence[Path]], None]) -> bool:
    """False if nothing was damaged. `write` makes those files anew, in the folder that it gets."""
    damaged = damaged_results(folder)
    if folder.membership.exists() and folder.targets in damaged:
        damaged.remove(folder.targets)  # it came from the other sites' sums, and no site reads it
    if not damaged:
        return False
    if wanted := [path for path in damaged if path not in (folder.page, folder.effects)]:
        try:
            with scratch_in(folder) as fresh:
                write(fresh, wanted)
                _require_same_training(folder, fresh, damaged)
                for path in wanted:
                    (path.parent / _SCRATCH / path.name).replace(path)
        except InputError as error:
            if folder.model in damaged or folder.report in damaged:
                raise
            # The run can be used as it is, and its private files may have been removed on purpose.
            _log.warning("%s cannot be rebuilt. %s", " and ".join(map(str, wanted)), error)
            if folder.page in damaged:
                rewrite_page(folder, page_of(folder))
            return True
    if folder.page in damaged:
        write_atomically(folder.page, page_of(folder))
    if folder.effects in damaged:
        write_effects(folder, RunReport.model_validate(folder.read_report()))
    note_results(folder)
    names = ", ".join(path.name for path in damaged)
    _log.warning("Rebuilt %s in %s. Nothing more was spent.", names, folder.path)
    return True


@contextmanager
def scratch_in(folder: RunFolder) -> Iterator[RunFolder]:
    """It has one name, so whatever a killed process left is removed the next time."""

    def clear() -> None:
        for place in (folder.path, folder.private):
            shutil.rmtree(place / _SCRATCH, ignore_errors=True)

    clear()
    try:
        fresh = RunFolder(folder.path / _SCRATCH)
        with errors_for(folder.path):
            fresh.path.mkdir(parents=True)
        fresh.make_like(folder)
        yield fresh
    except OSError as error:
        if error.filename:
            error.filename = str(error.filename).replace(f"{os.sep}{_SCRATCH}", "")
        raise
    finally:
        clear()


def write_at_site(
    folder: RunFolder,
    config: TrainConfig,
    rows: Callable[[], Dataset],
    fresh: RunFolder,
    wanted: Sequence[Path],
) -> None:
    """A site asks nobody: it has the weights, and has kept what the closing sums gave."""
    noted = read_checksums(folder)
    if folder.report in wanted:
        write_atomically(fresh.report, noted.report or "")
        _require_as_noted(folder, fresh.report)
    if folder.model not in wanted and folder.predictions not in wanted:
        return
    if config.adapts:
        raise InputError(
            "One site of an adaptation cannot rebuild its model or its predictions. Copy the model "
            "from another site, and use predict."
        )
    spec = (
        noted.spec or read_arrays(folder.model, ModelSpec, folder.from_elsewhere(folder.model))[1]
    )
    alone = config.model_copy(update={"encrypt": False, "fewest_sites": None})
    local = LocalSites(alone, rows(), first_spec(folder, folder.read_manifest()), None)
    state = local.state
    state.spec, state.weights = (
        spec,
        under("weights", read_arrays(folder.checkpoint, Checkpoint)[0]),
    )
    if folder.model in wanted:
        write_arrays(fresh.model, local.model_arrays(), spec)
        _require_as_noted(folder, fresh.model)
    else:
        stored = read_arrays(folder.model, ModelSpec)[0]
        state.weights = {name: stored[name] for name in state.weights}
    ((_, test),) = local.scored()
    write_predictions(fresh, spec, test, {"prediction": test.predictions(spec)})


def _require_as_noted(folder: RunFolder, made: Path) -> None:
    if read_checksums(folder).files.get(made.name) != digest(made):
        path = folder.path / made.name
        raise InputError(f"{path} is damaged, and cannot be rebuilt. {folder.from_elsewhere(path)}")


def _require_same_training(folder: RunFolder, fresh: RunFolder, damaged: Sequence[Path]) -> None:
    """An older checkpoint would give another model, with the later rounds forfeited."""
    if not (fresh.model.exists() and fresh.report.exists()):
        return
    if folder.model not in damaged:
        (now, spec), (then, stored) = (read_arrays(one.model, ModelSpec) for one in (fresh, folder))
        # A later release may fit another rule, and a report must describe the model that is used.
        is_same = (spec.rule, now.keys()) == (stored.rule, then.keys()) and all(
            now[name].tobytes() == then[name].tobytes() for name in now
        )
    elif folder.report not in damaged:
        made, kept = fresh.read_report(), folder.read_report()
        is_same = made["training"]["forfeited_rounds"] == kept["training"]["forfeited_rounds"]
        # Noised counts come from the ledger, whatever the model.
        is_alike = made["fairness"].items() >= kept["fairness"].items()
        is_same &= bool(kept.get("test_count_noise")) or is_alike
    else:
        is_same = read_checksums(folder).files.get(fresh.model.name) in (None, digest(fresh.model))
    if not is_same:
        raise InputError(
            f"{folder.checkpoint} does not give the model that the run finished with, so nothing "
            "was rebuilt. Restore the newest checkpoint, or the damaged files, from a copy."
        )
