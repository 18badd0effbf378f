"""What a run learns of its rows before it is planned. Under DP all of that is noised."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from secure_dbfed.data.schema import Schema
from secure_dbfed.data.table import Table
from secure_dbfed.storage import Document

if TYPE_CHECKING:
    from secure_dbfed.data.examples import Notices


class Survey(Document):
    """It is stored with the run, since noise must never be drawn twice for one answer."""

    sizes: dict[str, int] | None = None  # each site's noisy count of training rows or people
    epsilon: float = 0.0  # of those counts
    delta: float = 0.0  # that a threshold lets a name or a value of one person through
    schema_noise: float | None = None  # the noise multiplier of the whole draft, if there was one
    shape: tuple[int, int] | None = None  # the classes and groups that were found in tensors
    by_position: bool = False  # the run began with a release that split by position
    grouped_only: bool = False  # and that left out the rows without a group

    @property
    def total(self) -> int:
        return sum((self.sizes or {}).values())


class Surveyor(Protocol):
    """The private core, as reading the rows needs it. Each unit is one row, or one person."""

    def count(self, names: Sequence[str], sites: np.ndarray) -> Survey:
        """`sites` has each training unit's place among the public `names`."""

    def find_sites(self, names: Sequence[str], sites: np.ndarray) -> Survey:
        """Likewise for names that came from the rows. Only those of many units come out."""

    def draft(
        self,
        survey: Survey,
        schema: Schema,
        tables: Sequence[Table],
        people: np.ndarray | None,
        notices: "Notices",
    ) -> tuple[Survey, Schema]:
        """Complete the schema from these training rows."""

    def find_shape(
        self, survey: Survey, labels: np.ndarray, groups: np.ndarray, people: np.ndarray | None
    ) -> Survey:
        """How many classes and groups the training rows of tensors have."""
