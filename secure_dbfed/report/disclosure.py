"""Which sums of a table may be shown, so that no small cell follows by adding and subtracting."""

import numpy as np

from secure_dbfed.parts import SMALLEST_SHOWN

DIGITS = 6  # counts come from rates, and a row may be a small part of a person

# A group's cells: true and false positives, false negatives, and the others right and wrong.
SUMS = {
    "rows": ([1, 1, 1, 1, 1], [0, 0, 0, 0, 0]),
    "base_rate": ([1, 0, 1, 0, 0], [0, 1, 0, 1, 1]),
    "selection_rate": ([1, 1, 0, 0, 0], [0, 0, 1, 1, 1]),
    "accuracy": ([1, 0, 0, 1, 0], [0, 1, 1, 0, 1]),
    "true_positive_rate": ([1, 0, 0, 0, 0], [0, 0, 1, 0, 0]),
    "false_positive_rate": ([0, 1, 0, 0, 0], [0, 0, 0, 1, 1]),
}


def is_small(count: float) -> bool:
    return bool(0 < round(count, DIGITS) < SMALLEST_SHOWN)


def split_shown(parts: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
    """Which lines of `parts[line, part]` may be shown beside their total."""
    shown = np.asarray((parts.round(DIGITS) >= SMALLEST_SHOWN).all(1))
    shown &= True if allowed is None else allowed
    filled = parts.sum(1) > 0
    for line in np.argsort(parts.sum(1), kind="stable"):
        rest = parts[~shown & filled]
        if not len(rest) or (len(rest) > 1 and (rest.sum(0) >= SMALLEST_SHOWN).all()):
            break
        shown[line] = False  # or the total would give away the rest
    return shown


def rates_shown(cells: np.ndarray, *, noised: bool = False) -> dict[str, np.ndarray]:
    """For each of `SUMS`, the groups that may show it. `cells` is [group, cell]."""
    sums = {name: np.array(pair) for name, pair in SUMS.items()}
    shown = {"rows": split_shown(cells.sum(1, keepdims=True))}
    # These two do not depend on the model, so all runs on the same rows hide the same ones.
    shown["base_rate"] = split_shown(cells @ sums["base_rate"].T, shown["rows"])
    each, everyone = np.eye(len(cells)), np.ones(len(cells))

    def reader(delicate: np.ndarray) -> _Reader:
        told = _Reader(cells.ravel() >= SMALLEST_SHOWN, delicate.ravel())
        for name in ("rows", "base_rate"):
            for groups in (everyone, *each[shown[name]]):
                told.learn(np.kron(groups, sums[name]), whatever_follows=True)
        return told

    few = (cells < SMALLEST_SHOWN) & (cells.sum(1, keepdims=True) > 0)
    few[:, 4] &= cells[:, 4].any()  # two classes never have this cell
    overall = np.kron(everyone, sums["accuracy"])
    # An empty cell holds nobody, but it can tell where the few others are.
    told = reader(few & ((cells > 0) | ~shown["base_rate"][:, None] | noised))
    if not told.learn(overall):
        told = reader(few)
        if not any(map(is_small, overall @ cells.ravel())):
            told.learn(overall, whatever_follows=True)
    for name in list(SUMS)[2:]:
        shown[name] = np.zeros(len(cells), bool)
        needs = shown["base_rate" if name.endswith("positive_rate") else "rows"]
        for group in np.argsort(-cells.sum(1), kind="stable"):
            if needs[group] and not any(map(is_small, sums[name] @ cells[group])):
                shown[name][group] = told.learn(np.kron(each[group], sums[name]))
    return shown


def cells_shown(counts: np.ndarray) -> np.ndarray:
    """Which cells of a table may be shown beside the totals of its lines and columns."""
    large = counts.round(DIGITS).ravel() >= SMALLEST_SHOWN
    if large.all():
        return large.reshape(counts.shape)
    (lines, columns), told = counts.shape, _Reader(large, ~large)
    told.learn(np.kron(np.eye(lines), np.ones(columns)), whatever_follows=True)
    told.learn(np.kron(np.ones(lines), np.eye(columns)), whatever_follows=True)
    shown = np.zeros_like(large)
    for cell in np.argsort(-counts.ravel(), kind="stable")[: large.sum()]:
        shown[cell] = told.learn(np.eye(1, counts.size, cell))
    return shown.reshape(counts.shape)


class _Reader:
    """All that follows from the sums shown so far.

    A sum of delicate cells alone follows exactly when the sums have a higher rank with those
    cells than without them. Their differences may follow, while all could still be larger together.
    """

    def __init__(self, large: np.ndarray, delicate: np.ndarray) -> None:
        self._large, self._delicate = large, delicate & ~large
        self._bases = [view[:0] for view in self._views(np.zeros((1, len(large))))]

    def learn(self, sums: np.ndarray, *, whatever_follows: bool = False) -> bool:
        bases = list(map(_extended, self._bases, self._views(sums)))
        without, apart, together = map(len, bases)
        safe = together == without or apart - without <= len(self._bases[1]) - len(self._bases[0])
        if safe or whatever_follows:
            self._bases = bases
        return safe

    def _views(self, sums: np.ndarray) -> list[np.ndarray]:
        """Without the delicate cells, with each of them, and with all of them as one."""
        large, delicate = sums[:, self._large], sums[:, self._delicate]
        return [large, np.c_[large, delicate], np.c_[large, delicate.sum(1)]]


def _extended(basis: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    for vector in vectors:
        rest = vector - (basis @ vector) @ basis
        if (length := np.linalg.norm(rest)) > 1e-6:
            basis = np.vstack([basis, rest / length])
    return basis
