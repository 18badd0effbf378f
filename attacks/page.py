"""The audit's pages: one to share, and one with real records."""

from collections.abc import Mapping, Sequence
from typing import Any

from secure_dbfed.attacks.exhibits import Pair
from secure_dbfed.attacks.updates import Display
from secure_dbfed.report.audit.findings import score_text
from secure_dbfed.report.audit.sections import audit_details, audit_summary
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
    word_columns,
)
from secure_dbfed.report.html import page
from secure_dbfed.results.pages import setting_of
from secure_dbfed.store.report import Section

_MAY_BE_SHARED = Note(
    "This page holds no records, and may be shared. Its figures were measured on the training "
    "rows, so ε does not cover them."
)
_HOLDS_RECORDS = Callout(
    "caution",
    "This page holds real records.",
    [
        "It shows training rows beside their reconstructions, and ε does not cover it. Keep it "
        "where you keep the data. To pass the result on, use audit-shareable.html."
    ],
)


def render_page(
    audit: Mapping[str, Any], report: Section, displays: Sequence[Display] | None = None
) -> str:
    """Without `displays` it is the page to share: no record, and no figure for any group."""
    run = Note(setting_of(report))
    if displays is None:
        return page("Leakage audit", [run, _MAY_BE_SHARED, *audit_summary(audit)])
    records = _records(displays, masked=audit["masked"])
    blocks = [run, _HOLDS_RECORDS, *audit_summary(audit), *records, *audit_details(audit)]
    return page("Leakage audit (holds real records)", blocks)


def _records(displays: Sequence[Display], *, masked: bool) -> Blocks:
    yield Heading("Originals beside reconstructions")
    if not displays:
        yield Text("No reconstruction could be tried. The reasons are below.")
        return
    worst_first = sorted(displays, key=lambda one: (one.scenario == "as-trained", one.summed))
    for place, one in enumerate(worst_first):
        seen = "the site's update" + ", if its masks failed" * masked
        if one.summed:
            seen = "the sum that a participant sees"
        arms: list[Block] = []
        for arm, exhibit in one.arms.items():
            shown = _pictures if exhibit.pairs[0].pictures else _rows
            arms += [Heading(f"{arm}, by {exhibit.method}", 3), shown(exhibit.pairs)]
        yield Folded(f"{one.site}, {one.scenario}, round {one.round}: {seen}", arms, not place)
    yield Note(
        "Guesses in bold red agree with the original. Many agree by chance, since each guess "
        "stands beside the original that suits it best: trust the verdicts, not the eye."
    )


def _guess(text: str, *, agrees: bool) -> Cell:
    return Cell(text, tone="bad" if agrees else None)


def _pictures(pairs: Sequence[Pair]) -> Block:
    items = []
    for pair in pairs:
        lines = [Cell(f"Original and reconstruction: {score_text(pair.score)} dB")]
        for one in pair.cells:
            text = f"{one.column} {one.original}, guessed {one.guess}"
            lines.append(_guess(text, agrees=one.agrees))
        items.append((dict(zip(("Original", "Reconstruction"), pair.pictures, strict=True)), lines))
    return Gallery(items)


def _rows(pairs: Sequence[Pair]) -> Block:
    header, rows = [""], [[Cell(one.column)] for one in pairs[0].cells]
    for pair in pairs:
        header += ["Original", f"Guess: {score_text(pair.score)}"]
        for row, one in zip(rows, pair.cells, strict=True):
            row += [Cell(one.original), _guess(one.guess, agrees=one.agrees)]
    return Table(word_columns(*header), rows, dense=True)
