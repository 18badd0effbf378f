"""The audit's pages: one to share, and one with real records."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from secure_dbfed.attacks.reconstruction.attack import Reconstruction
from secure_dbfed.attacks.reconstruction.scoring import Trial, agree, pairs, similarity
from secure_dbfed.attacks.reconstruction.spaces import MISSING, Images, Rows, Space, read_cells
from secure_dbfed.data.calendars import date_of
from secure_dbfed.data.examples import Examples
from secure_dbfed.data.schema import POOLED, Column
from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.parts import NO_GROUP
from secure_dbfed.report.audit.findings import score_text
from secure_dbfed.report.audit.sections import describe_audit, shareable_audit
from secure_dbfed.report.blocks import (
    Block,
    Blocks,
    Callout,
    Cell,
    Folded,
    Gallery,
    Heading,
    Note,
    Table,
    Text,
    Tone,
    word_columns,
)
from secure_dbfed.report.html import page
from secure_dbfed.results.pages import setting_of
from secure_dbfed.store.report import Section

_MOST_PAIRS = 4
_MAY_BE_SHARED = Note(
    "This page holds no records, and no figure for a group. Its figures and verdicts come from "
    "exact rows, so ε does not cover them: whether to share it is for the data's owner to decide."
)
_HOLDS_RECORDS = Callout(
    "caution",
    "This page holds real records.",
    [
        "It shows training rows beside their reconstructions, and ε does not cover it. Keep it "
        "where you keep the data. To pass the result on, use audit-shareable.html."
    ],
)
_MISSING_TEXT = "(missing)"


class Display(NamedTuple):
    """The exhibits of one reconstruction finding."""

    site: str
    round: int
    scenario: str
    summed: bool
    arms: list[Block]


def render_page(
    audit: Mapping[str, Any], report: Section, displays: Sequence[Display] | None = None
) -> str:
    """Without `displays` it is the page to share: no record, and no figure for any group."""
    run = Note(setting_of(report))
    if displays is None:
        return page("Leakage audit", [run, _MAY_BE_SHARED, *shareable_audit(audit)])
    records = _records(displays, masked=audit["masked"])
    blocks = [run, _HOLDS_RECORDS, *describe_audit(audit, records)]
    return page("Leakage audit (holds real records)", blocks)


def _records(displays: Sequence[Display], *, masked: bool) -> Blocks:
    yield Heading("Originals beside reconstructions")
    if not displays:
        yield Text("No reconstruction could be tried. The reasons are above.")
        return
    worst_first = sorted(displays, key=lambda one: (one.scenario == "as-trained", one.summed))
    for place, (site, round_, scenario, summed, arms) in enumerate(worst_first):
        alone = "the site's update" + ", if its masks failed" * masked
        seen = "the sum that a participant sees" if summed else alone
        yield Folded(f"{site}, {scenario}, round {round_}: {seen}", arms, not place)
    yield Note(
        "Guesses in bold red agree with the original. Many agree by chance, since each guess "
        "stands beside the original that suits it best: trust the verdicts, not the eye."
    )


def exhibit_of(
    space: Space, trials: Sequence[Trial], rows: Examples, inputs: Tensor, names: Vocabulary
) -> Block:
    """Real records: the first few pairs of the matching that was scored, and not the best ones."""
    header, table, gallery = [""], defaultdict[tuple[int, str], list[Cell]](list), []
    for score, found, guess, row in islice(_matched(space, trials, inputs), _MOST_PAIRS):
        both = torch.stack([inputs[row].cpu(), found.inputs[guess]])
        texts = [("Label", names.classes[rows.labels[row]], names.classes[found.labels[guess]])]
        if found.groups is not None:
            groups = [*names.groups, NO_GROUP]
            texts += [("Group", groups[rows.groups[row]], groups[found.groups[guess]])]
        agreeing = [original == guessed for _, original, guessed in texts]
        if isinstance(space, Rows):
            true, rebuilt = decode_rows(space, both)
            texts += [(column, true[column], rebuilt[column]) for column in true]
            agreeing += agree(*read_cells(space, both)).tolist()
        header += ["Original", f"Guess: {score_text(score)}"]
        lines = [Cell(f"Original and reconstruction: {score_text(score)} dB")]
        for n, (column, original, guessed) in enumerate(texts):
            tone: Tone | None = "bad" if agreeing[n] else None
            table[n, column] += Cell(original), Cell(guessed, tone=tone)
            lines.append(Cell(f"{column} {original}, guessed {guessed}", tone=tone))
        if isinstance(space, Images):
            first, second = (base64.b64encode(png(one.expand(3, -1, -1))).decode() for one in both)
            gallery.append(({"Original": first, "Reconstruction": second}, lines))
    cells = [[Cell(column), *own] for (_, column), own in table.items()]
    return Gallery(gallery) if gallery else Table(word_columns(*header), cells, dense=True)


def _matched(
    space: Space, trials: Sequence[Trial], inputs: Tensor
) -> Iterator[tuple[float, Reconstruction, int, int]]:
    for trial in trials:
        table = similarity(space, trial.guess.inputs, inputs[trial.chosen])
        for place, guess in zip(*pairs(table.T), strict=True):
            yield table[guess, place], trial.guess, guess, trial.chosen[place]


def decode_rows(space: Rows, inputs: Tensor) -> list[dict[str, str]]:
    """By column name. A number beyond its column's bounds was encoded as the bound."""
    columns = [column for column, _ in space.columns]
    return [
        {column.name: _text(column, cell) for column, cell in zip(columns, row, strict=True)}
        for row in read_cells(space, inputs.detach().cpu().double()).tolist()
    ]


def png(image: Tensor) -> bytes:
    """Of [channels, height, width] from 0 to 1. Anything but three channels is shown in grey."""
    pixels = image.detach().cpu().clamp(0, 1)
    pixels = pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels.mean(0)
    file = io.BytesIO()
    Image.fromarray((pixels * 255).round().byte().numpy()).save(file, "PNG")
    return file.getvalue()


def _text(column: Column, cell: float) -> str:
    if not column.is_quantity:
        return (_MISSING_TEXT, POOLED, *(column.categories or ()))[int(cell)]
    if cell == MISSING:
        return _MISSING_TEXT
    assert column.min is not None and column.max is not None
    span = column.max - column.min
    above = math.expm1(cell * math.log1p(span)) if column.scale == "log" else cell * span
    if column.type == "date":
        return str(date_of(round(column.min + above)))
    # Float32 inputs hold about six digits of the range. Adding zero turns -0 into 0.
    reach = above + 1 if column.scale == "log" else span
    digits = 0 if column.integer else 5 - math.ceil(math.log10(reach))
    return np.format_float_positional(round(column.min + above, digits) + 0.0, trim="-")
