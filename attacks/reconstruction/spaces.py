"""What kind of thing a row is. All of it is public."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import ClassVar

from secure_dbfed.data.encoding import width_of
from secure_dbfed.data.schema import Column, Schema


@dataclass(frozen=True)
class Images:
    """Pixels from 0 to 1, as [channels, height, width]."""

    shape: tuple[int, ...]
    most_rows: ClassVar[int] = 8


@dataclass(frozen=True)
class Vectors:
    """Unbounded numbers, such as a frozen backbone's features."""

    shape: tuple[int, ...]
    most_rows: ClassVar[int] = 32


@dataclass(frozen=True)
class Rows:
    """A table's rows as `data.encoding` encodes them."""

    schema: Schema
    most_rows: ClassVar[int] = 32

    @cached_property
    def columns(self) -> list[tuple[Column, slice]]:
        """Each input column and its slots."""
        columns = self.schema.inputs
        ends = accumulate(map(width_of, columns))
        return [(c, slice(end - width_of(c), end)) for c, end in zip(columns, ends, strict=True)]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.columns[-1][1].stop,)


Space = Images | Rows | Vectors
