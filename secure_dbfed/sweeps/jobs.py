"""A sweep's trainings as joblib tasks: in this process, in several, or on a cluster.

A worker reads the rows from their files, and writes to the same folders and ledgers under the same
locks. So a task that is run twice continues the first attempt, and spends nothing twice.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, TypeVar

from secure_dbfed.disk_space import errors_for
from secure_dbfed.errors import InputError

T = TypeVar("T")
Rows = TypeVar("Rows")

_log = logging.getLogger("secure_dbfed")
# Trainings share torch's generator, so one that seeded it would undo another's secret seed.
_one_at_a_time = threading.RLock()
_loaded: dict[tuple[Path, ...], Any] = {}  # the rows of the sweep that this process serves


def in_jobs(
    tasks: Sequence[Callable[[Rows], T]],
    rows: Rows,
    load: Callable[[], Rows],
    *,
    jobs: int | None,
    folders: Sequence[Path],
) -> Iterator[T]:
    """The results, in order. Other processes `load` the `rows`, and must see the same `folders`."""
    from joblib import Parallel, delayed
    from joblib.parallel import get_active_backend

    if not is_parallel(jobs):
        yield from (task(rows) for task in tasks)
        return
    form = "generator" if get_active_backend()[0].supports_return_generator else "list"
    with ExitStack() as exits:
        markers = tuple(exits.enter_context(_marked(folder)) for folder in folders)
        calls = (delayed(_perform)(task, load, markers) for task in tasks)
        # Without max_nbytes, joblib would copy large arrays of exact rows to a temporary folder.
        parallel = Parallel(jobs, return_as=form, batch_size=1, max_nbytes=None)
        for result, warnings in parallel(calls):
            for warning in warnings:
                _log.warning("%s", warning)
            yield result


def is_parallel(jobs: int | None) -> bool:
    """Without `jobs`, that is up to joblib's `parallel_config`."""
    from joblib import effective_n_jobs
    from joblib.parallel import LokyBackend, get_active_backend

    return effective_n_jobs(jobs) > 1 or not isinstance(get_active_backend()[0], LokyBackend)


@contextmanager
def _marked(folder: Path) -> Iterator[Path]:
    with errors_for(folder):
        marker = NamedTemporaryFile(dir=folder, prefix=".sweep-")  # noqa: SIM115
    with marker:
        yield Path(marker.name).absolute()


def _perform(
    task: Callable[[Rows], T], load: Callable[[], Rows], markers: tuple[Path, ...]
) -> tuple[T, list[str]]:
    for marker in markers:
        if not marker.exists():  # or it would start a budget of its own there
            raise InputError(
                f"A worker does not see this machine's {marker.parent}. The sweep's folder, the "
                "data and any --budget must be on a file system that all workers share."
            )
    warnings = BufferingHandler(10_000)
    with _one_at_a_time:
        if markers not in _loaded:
            _loaded.clear()
            _loaded[markers] = load()
        before = _log.handlers, _log.propagate
        _log.handlers, _log.propagate = [warnings], False
        try:
            return task(_loaded[markers]), [record.getMessage() for record in warnings.buffer]
        finally:
            _log.handlers, _log.propagate = before
