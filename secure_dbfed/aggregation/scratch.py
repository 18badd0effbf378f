"""SEAL's bindings save and load by path only, so bytes reach them through a private file."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

_DESCRIPTORS = Path("/proc/self/fd")


@dataclass(frozen=True)
class Scratch:
    path: str
    file: FileIO

    def read(self) -> bytes:
        self.file.seek(0)
        return self.file.readall()

    def write(self, content: bytes) -> None:
        self.file.seek(0)
        if self.file.write(content) != len(content):
            raise OSError("There is no room for a temporary file.")
        self.file.truncate()


@contextmanager
def scratch_file() -> Iterator[Scratch]:
    """In memory and nameless on Linux; elsewhere in a folder that only its owner can enter."""
    if hasattr(os, "memfd_create") and _DESCRIPTORS.is_dir():
        with FileIO(os.memfd_create("secure-dbfed"), "r+") as file:
            os.fchmod(file.fileno(), 0o600)
            yield Scratch(str(_DESCRIPTORS / str(file.fileno())), file)
    else:
        with tempfile.TemporaryDirectory() as folder:
            descriptor, path = tempfile.mkstemp(dir=folder)
            with FileIO(descriptor, "r+") as file:
                yield Scratch(path, file)
