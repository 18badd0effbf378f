"""How a FLARE job's process tells the command that started it what happens: one line each."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from secure_dbfed.disk_space import BLOCK, ReservedSpace, write_with_reserve
from secure_dbfed.errors import InputError, SecureDbfedError, WriteError
from secure_dbfed.storage import Document


class Event(Document):
    kind: Literal[
        "note",
        "warning",
        "connected",  # a site's FLARE process has been let in
        "started",  # the coordinator's job runs
        "began",  # training has, after `round`
        "round",  # every site has saved it
        "finished",  # the results are saved
        "dismissed",
        "paused",  # the coordinator has told a site why it leaves
        "failed",
        "stalled",  # a site did not answer in time
        "broken",  # the job was lost, and a new one can go on
        "regrouping",  # the job has ended between two rounds, to let a site back in
        "needs",  # the run cannot go on without `sites`
        "ended",  # a site's job has
    ]
    text: str = ""
    round: int = 0
    rounds: int = 0
    bad_input: bool = False
    job: str = ""
    sites: tuple[str, ...] = ()
    result: dict[str, Any] | None = None

    @classmethod
    def of_failure(cls, error: Exception) -> "Event":
        known = isinstance(error, SecureDbfedError | OSError)
        text = str(error) if known else f"Unexpected {type(error).__name__}: {error}"
        return cls(kind="failed", text=text, bad_input=isinstance(error, InputError))

    def error(self) -> SecureDbfedError:
        return (InputError if self.bad_input else SecureDbfedError)(self.text)


class EventFile:
    def __init__(self, path: Path) -> None:
        self._path, self._read_to = path, 0
        self._room = ReservedSpace(path.parent)

    def tell(self, event: Event) -> None:
        """It never fails: a site that broke off here would let the others pay for a round."""
        # The first line break ends whatever a full disk has left of an earlier event.
        line = f"\n{event.model_dump_json(exclude_defaults=True)}\n".encode()

        def append() -> None:
            with self._path.open("ab") as file:
                file.write(line)

        with suppress(WriteError):
            write_with_reserve(self._path, len(line), append)

    def with_room(self) -> "EventFile":
        """So that it can still tell of a full disk."""
        with suppress(WriteError):
            self._room.hold({self._path: BLOCK}, besides=4 * BLOCK)
        return self

    def news(self) -> Iterator[Event]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._read_to)
            while (line := file.readline()).endswith(b"\n"):
                self._read_to += len(line)
                with suppress(ValidationError):
                    yield Event.model_validate_json(line)
