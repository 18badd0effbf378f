"""Rows as a network sees them. Torch is imported late, since `schema` needs only the notices."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np

from secure_dbfed.data.schema import Schema
from secure_dbfed.data.survey import Survey
from secure_dbfed.notices import Code, Notice

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_MANY_CATEGORIES = 100


class Inputs(Protocol):
    """Model inputs, which may be stored more compactly than a batch presents them."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one row."""

    def __len__(self) -> int: ...

    def take(self, rows: Tensor) -> Tensor: ...

    def select(self, rows: np.ndarray) -> Inputs: ...

    def to(self, device: torch.device) -> Inputs:
        """Resident on the device if there is room, and otherwise where it was."""

    def fingerprint(self) -> str: ...


def fits(device: torch.device, size: int) -> bool:
    """Whether `size` bytes leave most of a GPU's free memory for training."""
    import torch

    return device.type != "cuda" or size < torch.cuda.mem_get_info(device)[0] // 4


def digest(tensors: Iterable[Tensor]) -> str:
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(tensor.cpu().contiguous().numpy().data)
    return hasher.hexdigest()


@dataclass(frozen=True)
class TensorInputs:
    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape[1:])

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Tensor) -> Tensor:
        return self.values.index_select(0, rows.to(self.values.device, non_blocking=True))

    def select(self, rows: np.ndarray) -> TensorInputs:
        import torch

        return TensorInputs(self.take(torch.from_numpy(rows)))

    def to(self, device: torch.device) -> TensorInputs:
        return TensorInputs(self.values.to(device)) if fits(device, self.values.nbytes) else self

    def fingerprint(self) -> str:
        return digest([self.values])


@dataclass(frozen=True)
class Examples:
    inputs: Inputs
    labels: np.ndarray
    groups: np.ndarray  # -1 for a row without one
    people: np.ndarray | None = None  # a number for the person of each row, if that is known
    bins: np.ndarray | None = None  # of a table's cells, as `data.bins` gives them
    cells: np.ndarray | None = None  # as `data.cohort` reads them, only for a cohort table

    def __len__(self) -> int:
        return len(self.labels)

    def size(self, *, private: bool) -> int:
        """Exactly. Under DP by person, it counts the people."""
        return len(np.unique(self.people)) if private and self.people is not None else len(self)

    def select(self, rows: np.ndarray) -> Examples:
        optional = self.people, self.bins, self.cells
        selected = (None if one is None else one[rows] for one in optional)
        return Examples(self.inputs.select(rows), self.labels[rows], self.groups[rows], *selected)

    def row_hashes(self) -> np.ndarray:
        """Equal for rows that a model cannot tell apart, and that have one class and group."""
        import torch

        from secure_dbfed.data.hashing import hashes, mixed

        batches = map(self.inputs.take, torch.arange(len(self)).split(1024))
        keys = hashes(row.tobytes() for batch in batches for row in batch.cpu().numpy())
        return mixed(keys, self.labels, self.groups)

    def with_a_group(self) -> Examples:
        has_one = self.groups >= 0
        return self if has_one.all() else self.select(np.flatnonzero(has_one))

    def fingerprint(self) -> str:
        import torch

        parts = self.labels, self.groups, self.people, self.cells
        codes = digest(torch.from_numpy(part) for part in parts if part is not None)
        return hashlib.sha256((self.inputs.fingerprint() + codes).encode()).hexdigest()


@dataclass
class Notices:
    """What the user should know about their data."""

    warnings: list[Notice] = field(default_factory=list)  # for the report
    private: list[str] = field(default_factory=list)  # these quote or count cells
    not_covered: list[str] = field(default_factory=list)  # read from the rows, outside ε

    def add(self, code: Code, text: str) -> None:
        """The code decides whether the report gets it, or only the terminal."""
        if (notice := Notice.of(code, text)).may_be_shared:
            self.warnings.append(notice)
        else:
            self.private.append(text)


@dataclass(frozen=True)
class Ownership:
    """Whose each test row is."""

    sites: Sequence[str]
    codes: np.ndarray  # places in `sites`, and -1 for a row of none of them
    known: bool  # otherwise the rows were dealt at random

    def rows_of(self, site: int) -> np.ndarray:
        return np.flatnonzero(self.codes == site)


@dataclass(frozen=True)
class Units:
    """What places each row. Each number follows from that row's own cells."""

    keys: np.ndarray  # shared by a person's rows, or else by the copies of an image
    strata: np.ndarray  # of its class and its group
    are_people: bool = False
    copies: np.ndarray | None = None  # numbers of images, for a split by position
    lateness: np.ndarray | None = None  # 1 after the value of --test-after, 0 up to it, or NaN

    def select(self, rows: np.ndarray) -> Units:
        copies, lateness = (
            one if one is None else one[rows] for one in (self.copies, self.lateness)
        )
        return Units(self.keys[rows], self.strata[rows], self.are_people, copies, lateness)

    def one_row_each(self, marked: np.ndarray) -> np.ndarray:
        """The marked rows, but only one of each person."""
        rows = np.flatnonzero(marked)
        return rows[np.unique(self.keys[rows], return_index=True)[1]] if self.are_people else rows


@dataclass(frozen=True)
class Domain:
    """One client of an adaptation, with all of its rows."""

    name: str
    is_source: bool
    rows: Examples  # every usable row, in order; every group and a target's labels are 0
    held_out: np.ndarray  # marks the rows that training never sees
    counted: np.ndarray  # under DP, a person counts in only one domain
    places: np.ndarray  # of the rows in their file
    truth: tuple[np.ndarray, np.ndarray] | None = None  # a target's labels and groups, for scoring

    @property
    def training(self) -> Examples:
        return self.rows.select(np.flatnonzero(self.counted & ~self.held_out))


@dataclass(frozen=True)
class Dataset:
    """A federation's rows: each client's training rows, and the test rows."""

    name: str
    clients: dict[str, Examples]
    test: Examples
    classes: Sequence[str]
    groups: Sequence[str]
    positive: int
    schema: Schema | None
    notices: Notices
    rows_left_out: int = 0
    agreed: Schema | None = None  # of `describe`: the schema before it got knots, to be stored
    test_owners: np.ndarray | None = None  # as `Ownership.codes`, where the data says
    domains: Sequence[Domain] = ()  # in an adaptation, which is scored on these and not on `test`
    validation: Examples | None = None  # set aside from the sites' training rows
    held_back: dict[str, Examples] = field(default_factory=dict)  # by site, to aim for a recall
    survey: Survey = field(default_factory=Survey)
    # The site that holds each test and validation row, by its place among the clients.
    test_sites: np.ndarray | None = None
    validation_sites: np.ndarray | None = None
    units: Units | None = None  # of the clients' rows, one client after another
    coverage: dict[str, dict[str, float]] | None = None  # from exact rows, so never under DP
    test_site: str | None = None  # it has all the test rows. In a simulation they lie at place 0
    # Where others have a say in the classes, a change of any row must show, labelled or not.
    all_rows_digest: str = ""

    @property
    def test_holders(self) -> list[str]:
        """Whose the test rows at each client's place are."""
        sites = list(self.clients)
        return [self.test_site, *sites[1:]] if self.test_site and len(self.test) else sites

    def ownership(self) -> Ownership:
        sites, rows = self.test_holders[: 1 if self.test_site else None], len(self.test)
        if len(sites) == 1:
            return Ownership(sites, np.zeros(rows, np.int64), known=True)
        if self.test_owners is not None:
            return Ownership(sites, self.test_owners, known=True)
        assert self.test_sites is not None
        return Ownership(sites, self.test_sites, known=False)

    @property
    def by_person(self) -> bool:
        return self.test.people is not None

    @property
    def has_drafted_schema(self) -> bool:
        return self.schema is not None and self.schema.is_from_exact_rows

    def sizes(self, *, private: bool) -> dict[str, int]:
        """Of each site. Under DP they are the noisy ones, unless the run began without those."""
        if private and (noisy := self.survey.sizes):
            is_pooled = len(self.clients) == 1
            return dict.fromkeys(self.clients, sum(noisy.values())) if is_pooled else noisy
        each = {name: rows.size(private=private) for name, rows in self.clients.items()}
        # A site across machines may have none, and sums are weighted by these.
        return each if len(each) > 1 else {name: max(size, 1) for name, size in each.items()}

    @property
    def columns(self) -> int:
        return len(self.schema.inputs) if self.schema else int(np.prod(self.test.inputs.shape))

    @property
    def codes(self) -> int:
        """The categories in all inputs that have very many, as diagnoses and postcodes do."""
        counts = (len(c.categories or ()) for c in self.schema.inputs) if self.schema else ()
        return sum(count for count in counts if count > _MANY_CATEGORIES)

    def fingerprint(self) -> str:
        parts = [(name, rows.fingerprint()) for name, rows in self.clients.items()]
        if self.validation and not self.survey.by_position:  # earlier releases left these out
            parts.append(("", self.validation.fingerprint()))
        parts += [(name, rows.fingerprint()) for name, rows in self.held_back.items()]
        facts = parts, self.test.fingerprint(), list(self.classes), list(self.groups)
        return hashlib.sha256(ascii(facts).encode()).hexdigest()
