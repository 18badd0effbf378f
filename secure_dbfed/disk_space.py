"""Room on a disk, held back for files that must not fail to be written."""

import errno
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from weakref import WeakSet

from secure_dbfed.errors import WriteError

BLOCK = 4096  # file systems hand out room in pieces of about this size
_MOST_PIECES = 32

_rooms: "WeakSet[ReservedSpace]" = WeakSet()


class ReservedSpace:
    """Nameless files, which the system removes if the process dies.

    A write below `folder` that finds the disk full takes what it needs from them.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._pieces: list[FileIO] = []
        _rooms.add(self)

    def hold(self, sizes: Mapping[Path, int], besides: int = 0) -> None:
        """Be sure of room for files of these sizes, and for more bytes `besides`."""
        largest = max(sizes, key=sizes.__getitem__)
        total = sum(map(_in_blocks, sizes.values())) + besides
        # One piece is as long as the largest file, so a limit on a file's size shows here too.
        longest = max(sizes[largest], math.ceil(total / _MOST_PIECES))
        with errors_for(largest, total):
            try:
                for place, start in enumerate(range(0, total, longest)):
                    if place == len(self._pieces):
                        self._pieces.append(tempfile.TemporaryFile(buffering=0, dir=self.folder))  # noqa: SIM115
                    _extend(self._pieces[place], min(longest, total - start))
            except OSError:
                self.release()
                raise

    def give(self, size: int) -> bool:
        """Free so many bytes, as far as they are held. False if none were."""
        held = bool(self._pieces)
        while self._pieces and size > 0:
            length = self._pieces[-1].seek(0, os.SEEK_END)
            if length > size:
                self._pieces[-1].truncate(length - size)
            else:
                self._pieces.pop().close()
            size -= length
        return held

    def release(self) -> None:
        while self._pieces:
            self._pieces.pop().close()


def write_with_reserve(path: Path, size: int, write: Callable[[], object]) -> None:
    """Call `write`, and again with room that was held back if the disk is full."""
    with errors_for(path, size):
        while True:
            try:
                write()
                return
            except OSError as error:
                rooms = (room for room in list(_rooms) if path.is_relative_to(room.folder))
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                if not (is_full and any(room.give(_in_blocks(size)) for room in rooms)):
                    raise


@contextmanager
def errors_for(path: Path, size: int = 0) -> Iterator[None]:
    """The system's own error names a temporary file, or none."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError.of(error, path, size) from error


def _in_blocks(size: int) -> int:
    return (size // BLOCK + 1) * BLOCK


def _extend(piece: FileIO, size: int) -> None:
    length = piece.seek(0, os.SEEK_END)
    if length >= size:
        return
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(piece.fileno(), length, size - length)
            return
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
    while length < size:  # random, since a file system may compress zeros away
        length += piece.write(os.urandom(min(size - length, 1 << 20)))
