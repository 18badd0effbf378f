"""Where each array lies in the stream of words. The layout is public, and travels in clear."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, ValidationError

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.aggregation.fixed_point import WIDE, Encoding, choose_encoding
from secure_dbfed.aggregation.integrity import IntegrityError
from secure_dbfed.aggregation.masks import Masks
from secure_dbfed.aggregation.parameters import DATA_WORDS
from secure_dbfed.errors import SecureDbfedError
from secure_dbfed.storage import Document

_BLOCK = 1 << 15  # values that are converted at once: few enough to stay in the cache


class Entry(Document):
    name: str
    dtype: Literal["int64", "float32", "float64"]
    shape: tuple[Annotated[int, Field(ge=0, lt=1 << 40)], ...] = Field(max_length=32)

    @classmethod
    def of(cls, name: str, array: np.ndarray) -> "Entry":
        if array.dtype.name not in WIDE:
            raise SecureDbfedError(
                f"{name!r} has type {array.dtype}, which cannot be encrypted. "
                f"Use one of {', '.join(WIDE)}."
            )
        return cls.model_validate({"name": name, "dtype": array.dtype.name, "shape": array.shape})


class ArrayLayout(Document):
    format_version: Literal[1] = 1
    arrays: tuple[Entry, ...]

    @classmethod
    def of(cls, values: Payload) -> "ArrayLayout":
        return cls(arrays=tuple(Entry.of(name, values[name]) for name in sorted(values)))

    @classmethod
    def parse(cls, content: bytes) -> "ArrayLayout":
        try:
            return cls.model_validate_json(content)
        except ValidationError:
            raise IntegrityError(
                "the layout is not valid, or comes from another release of secure-dbfed"
            ) from None


class Packing:
    """Turns the arrays of one layout into chunks of words, and back."""

    def __init__(self, layout: ArrayLayout, updates: Mapping[str, Encoding]) -> None:
        self._entries = layout.arrays
        self.encodings: dict[str, Encoding] = {
            entry.name: choose_encoding(entry.dtype, updates.get(entry.name))
            for entry in layout.arrays
        }
        words = sum(self.encodings[e.name].words(math.prod(e.shape)) for e in layout.arrays)
        self.chunks = max(1, -(-words // DATA_WORDS))  # even an empty sum carries its checks

    def split(self, values: Payload, masks: Masks) -> Iterator[np.ndarray]:
        stream = _Words(
            encoding.encode(block, masks)
            for name, encoding in self.encodings.items()
            for block in _blocks(values[name])
        )
        return (stream.take(DATA_WORDS) for _ in range(self.chunks))

    def join(self, chunks: Iterator[np.ndarray]) -> Payload:
        # Taken at once: its checks vouch for the layout, even that of a sum without values.
        stream = _Words(chain([next(chunks)], chunks))
        arrays = {entry.name: np.empty(entry.shape, entry.dtype) for entry in self._entries}
        for name, encoding in self.encodings.items():
            for block in _blocks(arrays[name]):
                block[:] = encoding.decode(stream.take(encoding.words(block.size)))[: block.size]
        return arrays


def _blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    flat = array.reshape(-1)
    return (flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK))


class _Words:
    """Reads a stream of arrays in pieces of another size."""

    def __init__(self, pieces: Iterable[np.ndarray]) -> None:
        self._pieces = iter(pieces)
        self._left = np.zeros(0, np.int64)

    def take(self, count: int) -> np.ndarray:
        """The next words: fewer than `count` only where the stream ends."""
        held, size = [self._left], self._left.size
        while size < count and (piece := next(self._pieces, None)) is not None:
            held.append(piece)
            size += piece.size
        words = np.concatenate(held) if len(held) > 1 else self._left
        self._left = words[count:]
        return words[:count]
