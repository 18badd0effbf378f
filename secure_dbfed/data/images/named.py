"""What the readers of the named sets share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from secure_dbfed.data.examples import Notices
from secure_dbfed.data.images.rows import ImageTable
from secure_dbfed.data.reading import ReadOptions
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.errors import InputError

PATH_COLUMN = "file"

# The paper's bins under FairFace's names, and the last year of each but the open one.
AGE_BINS = ("0-2", "3-9", "10-19", "20-29", "30-39", "40-49", "50-59", "60-69", "more than 70")
AGE_CUTS = (2, 9, 19, 29, 39, 49, 59, 69)


@dataclass(frozen=True)
class Request:
    root: Path | None
    all_races: bool
    binned: frozenset[str]  # keys of the columns that the user cuts into bins
    options: ReadOptions


@dataclass(frozen=True)
class NamedSet:
    training: ImageTable
    test: ImageTable | None  # where the makers give one
    schema: Schema
    notices: Notices = field(default_factory=Notices)
    left_out: int = 0  # images that never became rows


def public_schema(categories: Mapping[str, Sequence[str]], target: str, sensitive: str) -> Schema:
    """The categories are those that the makers document, so no row informs them."""
    path = Column(name=PATH_COLUMN, type="ignore", reason="names the image")
    rest = (Column(name=n, type="category", categories=tuple(c)) for n, c in categories.items())
    return Schema(public=True, target=target, sensitive=(sensitive,), columns=(path, *rest))


@dataclass(frozen=True)
class Layout:
    """Where a set's parts may lie under its root, and what to say when they do not."""

    title: str
    address: str
    arrangement: str
    wrappers: Sequence[str]  # folders that unpacking may have put around everything

    def find(
        self,
        root: Path | None,
        what: str,
        places: Sequence[str],
        present: Callable[[Path], bool] = Path.is_file,
    ) -> Path:
        if root is None:
            raise self.missing(f"{self.title} is not included with secure-dbfed.")
        try:
            if not root.is_dir():
                raise self.missing(f"{root} is not a folder, so {self.title} was not found.")
            for wrapper in ("", *self.wrappers):
                for place in places:
                    if present(path := root / wrapper / place):
                        return path
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
        raise self.missing(f"{self.title} was not found: {root} lacks {what}.")

    def missing(self, cause: str) -> InputError:
        return InputError(
            f"{cause} Download it from {self.address}, unpack it so that a folder ROOT holds "
            f"{self.arrangement}, and give --data ROOT."
        )
