"""Originals beside their reconstructions, ready for the page. These are real records."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from secure_dbfed.attacks.lineup import Trial
from secure_dbfed.attacks.reconstruction import display, scoring
from secure_dbfed.attacks.reconstruction.spaces import Images, Rows, Space
from secure_dbfed.data.examples import Examples
from secure_dbfed.fairness.assessment import Vocabulary

_MOST_PAIRS = 4


@dataclass(frozen=True)
class Cell:
    column: str
    original: str
    guess: str
    agrees: bool


@dataclass(frozen=True)
class Pair:
    score: float
    cells: list[Cell]
    pictures: list[str]  # the original and the guess, as base64 PNG


@dataclass(frozen=True)
class Exhibit:
    method: str
    pairs: list[Pair]


def exhibit_of(
    space: Space, trials: Sequence[Trial], rows: Examples, inputs: Tensor, names: Vocabulary
) -> Exhibit:
    """The first few pairs of the matching that was scored, and not the best ones."""
    pairs: list[Pair] = []
    for trial in trials:
        found = trial.guess
        table = scoring.similarity(space, found.inputs, inputs[trial.chosen])
        matching = sorted(zip(*scoring.pairs(table), strict=True), key=lambda pair: pair[1])
        for guess, place in matching[: _MOST_PAIRS - len(pairs)]:
            row = trial.chosen[place]
            cells = [_named("Label", names.classes, rows.labels[row], found.labels[guess])]
            if found.groups is not None:
                cells.append(_named("Group", names.groups, rows.groups[row], found.groups[guess]))
            both = inputs[row], found.inputs[guess]
            if isinstance(space, Rows):
                cells += _cells(space, *both)
            shown = both if isinstance(space, Images) else ()
            pictures = [base64.b64encode(display.png(x.expand(3, -1, -1))).decode() for x in shown]
            pairs.append(Pair(float(table[guess, place]), cells, pictures))
    return Exhibit(trials[0].guess.method, pairs)


def _named(column: str, names: Sequence[str], original: int, guess: int) -> Cell:
    return Cell(column, names[original], names[guess], bool(original == guess))


def _cells(space: Rows, original: Tensor, guess: Tensor) -> list[Cell]:
    (true,), (guessed,) = (display.decode_rows(space, row[None]) for row in (original, guess))
    (agreeing,) = scoring.agreeing_cells(space, guess[None], original[None])
    return [
        Cell(column, true[column], guessed[column], bool(agrees))
        for column, agrees in zip(true, agreeing, strict=True)
    ]
