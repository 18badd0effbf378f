"""What bounds a person's influence: of all their rows, any one answer uses a single one."""

import numpy as np

ROW, PERSON = "one record, added or removed", "one person, added or removed"


class People:
    """The rows of each person. People are numbered from 0, in the order of their codes."""

    def __init__(self, codes: np.ndarray) -> None:
        self._rows = np.argsort(codes, kind="stable")
        _, self._first, self._sizes = np.unique(
            codes[self._rows], return_index=True, return_counts=True
        )

    def __len__(self) -> int:
        return len(self._first)

    def one_row_each(
        self, generator: np.random.Generator, sample: np.ndarray | None = None
    ) -> np.ndarray:
        """A random row of each person in `sample`, or of everyone."""
        chosen = slice(None) if sample is None else sample
        sizes = self._sizes[chosen]
        places = (generator.random(len(sizes)) * sizes).astype(np.int64)
        return np.asarray(self._rows[self._first[chosen] + places])
