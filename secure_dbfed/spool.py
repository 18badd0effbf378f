"""What is too much to hold in memory, kept in a nameless temporary file."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Generic, TypeVar

import pyarrow as pa

from secure_dbfed.errors import WriteError

T = TypeVar("T")
_IN_MEMORY = 2**22  # bytes


class Spool:
    """Blocks of bytes. Only its owner can read the file, and it is gone if the process dies."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._blocks: list[tuple[int, int, int]] = []  # the place, and the size there and in full
        weakref.finalize(self, _discard, self._file)

    def add(self, block: bytes | pa.Buffer) -> int:
        """Returns its number."""
        packed = pa.compress(block, "lz4")
        self._blocks.append((self._file.seek(0, os.SEEK_END), len(packed), len(block)))
        try:
            self._file.write(packed)
            self._file.flush()
        except OSError as cause:
            error = WriteError.of(cause, f"a temporary file in {tempfile.tempdir}")
            error.then = "Or set TMPDIR to another folder."
            raise error from cause
        return len(self._blocks) - 1

    def __getitem__(self, number: int) -> bytes:
        place, stored, size = self._blocks[number]
        self._file.seek(place)
        return bytes(pa.decompress(self._file.read(stored), size, "lz4", asbytes=True))

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self._blocks)))

    def add_array(self, values: pa.Array | pa.ChunkedArray) -> int:
        table, sink = pa.table([values], ["values"]), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        return self.add(sink.getvalue())

    def array(self, number: int) -> pa.ChunkedArray:
        return pa.ipc.open_stream(self[number]).read_all()[0]


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing would try a failed write again
        file.close()


class Spooled(Generic[T]):
    """A list that holds only its first item in memory, and the others as arrays in a spool."""

    def __init__(
        self, spool: Spool, pack: Callable[[T], pa.Array], unpack: Callable[[pa.ChunkedArray], T]
    ) -> None:
        self._spool, self._pack, self._unpack = spool, pack, unpack
        self._first: list[T] = []
        self._later: list[int] = []

    def append(self, item: T) -> None:
        if self._first:
            self._later.append(self._spool.add_array(self._pack(item)))
        else:
            self._first.append(item)

    def __len__(self) -> int:
        return len(self._first) + len(self._later)

    def __getitem__(self, place: int) -> T:
        place = range(len(self))[place]
        return self._unpack(self._spool.array(self._later[place - 1])) if place else self._first[0]

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))
