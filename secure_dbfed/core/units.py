"""What bounds a person's influence on an answer.

In a count or a sum their rows share a bounded weight. A step of training uses a few of them, which
share one clip norm.
"""

from collections.abc import Iterator

import numpy as np

ROW, PERSON = "one record, added or removed", "one person, added or removed"

MOST_ROWS_IN_A_STEP = 8  # of one person, which bounds a step's time and memory


def unit_of(by_person: bool) -> str:
    return PERSON if by_person else ROW


class People:
    """The rows of each person. People are numbered from 0, in the order of their codes."""

    def __init__(self, codes: np.ndarray) -> None:
        self._rows = np.argsort(codes, kind="stable")
        _, self._first, self._sizes = np.unique(
            codes[self._rows], return_index=True, return_counts=True
        )

    def __len__(self) -> int:
        return len(self._first)

    def one_row_each(self, generator: np.random.Generator) -> np.ndarray:
        return self.some_rows_each(generator, np.arange(len(self)), most=1)

    def some_rows_each(
        self, generator: np.random.Generator, sample: np.ndarray, most: int = MOST_ROWS_IN_A_STEP
    ) -> np.ndarray:
        """Of each person in `sample`, up to `most` different rows. All are equally likely."""
        sizes, first = self._sizes[sample, None], self._first[sample, None]
        starts, steps = (generator.random(sizes.shape) * sizes).astype(np.int64), np.arange(most)
        return np.asarray(self._rows[(first + (starts + steps) % sizes)[steps < sizes]])


def rows_of_person(people: np.ndarray) -> np.ndarray:
    """For each row, how many its person has."""
    _, owners, sizes = np.unique(people, return_inverse=True, return_counts=True)
    return np.asarray(sizes[owners])


def row_weights(people: np.ndarray, most: int) -> np.ndarray:
    """The rows of one person weigh at most `most` together, whoever else is there."""
    return np.asarray(np.minimum(1, most / rows_of_person(people)))


def whole_people(
    sample: np.ndarray, people: np.ndarray, rows: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Micro-batches of about so many `rows` that part nobody, with each row's owner in its batch.

    A person who was in two batches would have a clip norm in each.
    """
    _, owners, sizes = np.unique(people[sample], return_inverse=True, return_counts=True)
    batches = ((np.cumsum(sizes) - sizes) // rows)[owners]
    for batch in np.unique(batches):
        own = batches == batch
        yield sample[own], owners[own] - owners[own].min()
