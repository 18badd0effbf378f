"""What provision, serve and join share."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from secure_dbfed.cli.output import tell, warn
from secure_dbfed.errors import InputError

if TYPE_CHECKING:
    from secure_dbfed.deploy.events import Event

FLARE_VERSION = "2.9.0"
_MOST_MARKS, _MOST_BRIEF = 15, 3

KitPath = Annotated[Path, typer.Option(metavar="DIR", help="This party's folder from provision.")]


def require_flare() -> None:
    """A site is hardened through FLARE's private API, so no other version will do."""
    try:
        found = version("nvflare")
    except PackageNotFoundError:
        found = None
    if found != FLARE_VERSION:
        raise InputError(
            f"This command needs NVIDIA FLARE {FLARE_VERSION}{f', not {found}' if found else ''}. "
            'Install it with: pip install "secure-dbfed[deploy]", or in a clone: pip install '
            '".[deploy]"'
        )
    if sys.platform != "linux":
        raise InputError("A federation across machines runs on Linux only.")


class _ProgressLine:
    """A terminal has it rewritten. In a log, as a service keeps one, it grows a few times."""

    def __init__(self) -> None:
        self._is_open, self._step = False, -1

    def show(self, round_: int, rounds: int) -> None:
        text, step = f"Round {round_} of {rounds}.", round_ * _MOST_MARKS // rounds
        if sys.stderr.isatty():
            sys.stderr.write(f"\r{text}")
        elif step != self._step:
            sys.stderr.write(" " * self._is_open + text)
        else:
            return
        sys.stderr.flush()
        self._is_open, self._step = True, step

    def end(self) -> None:
        sys.stderr.write("\n" * self._is_open)
        self._is_open = False


@contextmanager
def narrating(how_to_continue: str) -> Iterator[Callable[["Event"], None]]:
    line = _ProgressLine()

    def narrate(event: "Event") -> None:
        if event.kind in ("warning", "note", "began"):
            line.end()
        if event.kind == "warning":
            warn([event.text])
        elif event.kind == "note":
            tell(event.text)
        elif event.kind == "began" and event.rounds:
            where = f" in {event.text}" if event.text else ""
            after = f", after round {event.round}" if event.round > 0 else ""
            tell(f"Training {event.rounds} rounds{where}{after}.")
        elif event.kind == "round" and event.round:
            line.show(event.round, event.rounds)

    try:
        yield narrate
    except KeyboardInterrupt as interruption:
        interruption.add_note(how_to_continue)
        raise
    finally:
        line.end()


def warn_briefly(report: dict[str, Any]) -> None:
    """A grave warning is given whole, and any other by its first sentence."""
    from secure_dbfed.notices import gravest_first
    from secure_dbfed.store.report import Noticed

    notices = gravest_first(Noticed.model_validate(report).notices)
    grave = [one for one in notices if one.severity == "high"]
    medium = [one for one in notices if one.severity == "medium"][:_MOST_BRIEF]
    warn([*grave, *(re.split(r"(?<=\.) (?=[A-Z-])", str(one))[0] for one in medium)])
    if rest := len(notices) - len(grave) - len(medium):
        tell(f"The page has {rest} more warning{'s' * (rest > 1)}.")
