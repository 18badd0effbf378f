"""How a FLARE job's process tells the command that started it what happens: one line each."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from secure_dbfed.errors import InputError, SecureDbfedError
from secure_dbfed.storage import Document


class Event(Document):
    kind: Literal[
        "note",
        "warning",
        "connected",  # a site's FLARE process has been let in
        "started",  # the coordinator's job runs
        "began",  # training has, after `round`
        "round",
        "finished",  # the results are saved
        "dismissed",
        "failed",
        "broken",  # the job was lost, and a new one can go on
        "ended",  # a site's job has
    ]
    text: str = ""
    round: int = 0
    rounds: int = 0
    bad_input: bool = False
    job: str = ""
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

    def tell(self, event: Event) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(event.model_dump_json(exclude_defaults=True) + "\n")

    def news(self) -> Iterator[Event]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._read_to)
            while (line := file.readline()).endswith(b"\n"):
                self._read_to += len(line)
                yield Event.model_validate_json(line)
