"""What provision, serve and join share."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from secure_dbfed.cli.output import tell, warn
from secure_dbfed.errors import InputError

if TYPE_CHECKING:
    from secure_dbfed.deploy.events import Event

FLARE_VERSION = "2.9.0"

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


@contextmanager
def narrating(how_to_continue: str) -> Iterator[Callable[["Event"], None]]:
    """Plain lines and no bar: these commands mostly run as services, into a log."""

    def narrate(event: "Event") -> None:
        if event.kind == "warning":
            warn([event.text])
        elif event.kind == "note":
            tell(event.text)
        elif event.kind == "began":
            where = f" in {event.text}" if event.text else ""
            after = f", after round {event.round}" if event.round > 0 else ""
            tell(f"Training {event.rounds} rounds{where}{after}.")
        elif event.kind == "round" and event.round:
            tell(f"Round {event.round} of {event.rounds} is finished.")

    try:
        yield narrate
    except KeyboardInterrupt as interruption:
        interruption.add_note(how_to_continue)
        raise
