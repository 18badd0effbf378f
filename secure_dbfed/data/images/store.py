"""Images decoded once into a memory-mapped file, which is named after what the sources hold.

A store is two files: `KEY.pixels`, the raw uint8 images, and `KEY.json`, their index. Images that
are not to be kept go to a nameless file, which the system removes with its last use.
"""

import errno
import hashlib
import os
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from io import BufferedReader, BytesIO
from itertools import chain
from pathlib import Path
from typing import IO, TypeVar

import numpy as np

from secure_dbfed.data.hashing import hashes
from secure_dbfed.data.images import decoding
from secure_dbfed.data.images.cache import cache_folder, keeps_copies, unwritable
from secure_dbfed.errors import InputError
from secure_dbfed.locks import locked
from secure_dbfed.progress import track
from secure_dbfed.storage import Document, write_atomically

Source = Path | bytes  # an image file, or its content
T = TypeVar("T")
R = TypeVar("R")

UNREAD = -1
LARGEST_SIZE = 1024
_MOST_THREADS = 8  # each may hold one image at the pixel limit
_CHUNK = 16  # images that a thread takes at a time
_BLOCK = 1 << 22


@dataclass(frozen=True, eq=False)
class ImageStore:
    key: str  # of the sources' bytes, the size and the decoder
    pixels: np.ndarray = field(repr=False)  # uint8 [N, 3, S, S], on disk
    units: np.ndarray = field(repr=False)  # equal where the pixels are equal
    # By backbone, so that the trainings of a sweep or an audit compute them once.
    features: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    @cached_property
    def hashes(self) -> np.ndarray:
        """Of each image's pixels."""
        return hashes(image.data for image in self.pixels)

    def __len__(self) -> int:
        return len(self.pixels)


@dataclass(frozen=True)
class StoredImages:
    store: ImageStore
    positions: np.ndarray  # of each source in the store, or UNREAD
    faults: dict[int, str]  # why a source was not read, by its place among the sources


class _Index(Document):
    faults: dict[str, str]  # by the digest of the source
    units: list[int]
    checksum: int  # of the pixels, continued over the two fields above

    def checksum_from(self, pixels: int) -> int:
        return zlib.crc32(self.model_dump_json(exclude={"checksum"}).encode(), pixels)


def store_images(sources: Sequence[Source], size: int, *, keep: bool = True) -> StoredImages:
    """Every source is hashed on every call, so a changed file can never meet its old pixels."""
    if not 1 <= size <= LARGEST_SIZE:
        raise InputError(f"--image-size must be between 1 and {LARGEST_SIZE}, not {size}.")
    checked = list(_in_threads(_check, sources, "Checking images"))
    by_digest = {digest: s for (digest, _), s in zip(checked, sources, strict=True) if digest}
    digests = sorted(by_digest)  # so that the rows' order, names and repeats do not matter
    key = hashlib.sha256("\n".join([decoding.DECODER, str(size), *digests]).encode()).hexdigest()

    folder = cache_folder() / "images"
    path, distinct = folder / f"{key}.pixels", [(d, by_digest[d]) for d in digests]
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        if keep and keeps_copies():
            # A second run waits, and finds it ready.
            with locked(path.with_suffix(".lock"), "the cache (SECURE_DBFED_CACHE)"):
                index = _intact_index(path) or _build(path, distinct, size)
                pixels = _mapped(path, index, size)
        else:
            with tempfile.TemporaryFile(dir=folder) as file:  # /tmp may be held in memory
                index = _decode_into(file, folder, distinct, size)
                pixels = _mapped(file, index, size)
    except OSError as error:
        raise unwritable(folder, error) from error

    position = {d: i for i, d in enumerate(d for d in digests if d not in index.faults)}
    return StoredImages(
        ImageStore(key, pixels, np.array(index.units, np.int64)),
        np.array([position.get(digest, UNREAD) for digest, _ in checked], np.int64),
        {i: why or index.faults[d] for i, (d, why) in enumerate(checked) if d not in position},
    )


def _open(source: Source) -> BufferedReader | BytesIO:
    return BytesIO(source) if isinstance(source, bytes) else source.open("rb")


def _digest(file: BufferedReader | BytesIO) -> str:
    file.seek(0)
    hasher = hashlib.sha256()
    while block := file.read(1 << 16):
        hasher.update(block)
    return hasher.hexdigest()


def _check(source: Source) -> tuple[str, str]:
    """The source's digest, or else why it has none."""
    try:
        if isinstance(source, Path) and not source.is_file():  # opening a pipe would never return
            return "", "not a file" if source.exists() else "missing"
        with _open(source) as file:
            return _digest(file), ""
    except OSError as error:
        return "", f"not readable ({error.strerror})"


def _intact_index(path: Path) -> _Index | None:
    try:
        index = _Index.model_validate_json(path.with_suffix(".json").read_bytes())
        checksum = 0
        with path.open("rb") as file:
            for _ in track(range(0, path.stat().st_size, _BLOCK), "Checking the image cache"):
                checksum = zlib.crc32(file.read(_BLOCK), checksum)
    except (OSError, ValueError):
        return None
    return index if index.checksum == index.checksum_from(checksum) else None


def _mapped(file: Path | IO[bytes], index: _Index, size: int) -> np.ndarray:
    shape = (len(index.units), 3, size, size)
    # An empty file cannot be mapped.
    return np.memmap(file, np.uint8, "r", 0, shape) if index.units else np.empty(shape)


def _build(path: Path, sources: Sequence[tuple[str, Source]], size: int) -> _Index:
    draft = path.with_suffix(".tmp")  # under the lock one name serves, and a killed run's is reused
    for unusable in (path, draft):
        unusable.unlink(missing_ok=True)
    try:
        draft.touch(0o600)
        with draft.open("wb") as file:
            index = _decode_into(file, path.parent, sources, size)
        draft.replace(path)  # no fsync: after a power cut the checksum would fail
    finally:
        draft.unlink(missing_ok=True)
    write_atomically(path.with_suffix(".json"), index.model_dump_json())
    return index


def _decode_into(
    file: IO[bytes], folder: Path, sources: Sequence[tuple[str, Source]], size: int
) -> _Index:
    needed = len(sources) * 3 * size**2
    if needed > shutil.disk_usage(folder).free:
        cause = f"at --image-size {size} the images need {needed / 1e9:.1f} GB, more than is free"
        raise OSError(errno.ENOSPC, cause)

    faults, units, checksum = {}, [], 0
    unit_of: dict[bytes, int] = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # of odd metadata, naming no file
        decoded = _in_threads(lambda pair: _decode(*pair, size), sources, "Decoding images")
        for (digest, _), pixels in zip(sources, decoded, strict=True):
            if isinstance(pixels, str):
                faults[digest] = pixels
                continue
            file.write(pixels)
            checksum = zlib.crc32(pixels, checksum)
            units.append(unit_of.setdefault(hashlib.sha256(pixels).digest(), len(unit_of)))
    file.flush()
    index = _Index(faults=faults, units=units, checksum=0)
    return index.model_copy(update={"checksum": index.checksum_from(checksum)})


def _decode(digest: str, source: Source, size: int) -> bytes | str:
    """The pixels, or why there are none."""
    name = str(source) if isinstance(source, Path) else "An image"
    result: bytes | str
    try:
        with _open(source) as file:
            result = decoding.decode(file, size, name).tobytes()
    except (decoding.UnreadableImageError, OSError) as error:
        result = str(error)
    # Neither new pixels nor a passing read error may be stored under the old content's key.
    if _check(source)[0] != digest:
        raise InputError(f"{name} changed while it was being read. Run again once it is settled.")
    return result


def _in_threads(work: Callable[[T], R], items: Sequence[T], description: str) -> Iterator[R]:
    """Results in order, with only a few chunks' worth in memory."""
    if not items:
        return
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    window = 4 * threads * _CHUNK

    def results(pool: ThreadPoolExecutor) -> Iterator[R]:
        for start in range(0, len(items), window):
            part = items[start : start + window]
            chunks = [part[i : i + _CHUNK] for i in range(0, len(part), _CHUNK)]
            yield from chain.from_iterable(pool.map(lambda chunk: list(map(work, chunk)), chunks))

    with ThreadPoolExecutor(threads) as pool:
        for _, result in zip(track(items, description), results(pool), strict=True):
            yield result
