"""Progress bars on standard error. The library is quiet unless a caller turns them on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

T = TypeVar("T")
_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def showing_progress(enabled: bool = True) -> Iterator[None]:
    if not enabled or _display.get():
        yield
        return
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
    token = _display.set(display)
    try:
        yield
    finally:
        if display.live.is_started:
            display.stop()
        _display.reset(token)


def track(items: Sequence[T], description: str, *, done: int = 0) -> Iterator[T]:
    """Yield `items` under a bar. `done` counts those finished earlier."""
    display = _display.get()
    if display is None:
        yield from items
        return
    display.start()
    nested = any(not task.finished for task in display.tasks)
    task = display.add_task(description, total=done + len(items), completed=done)
    try:
        for item in items:
            yield item
            display.advance(task)
    finally:
        if nested:
            display.remove_task(task)
