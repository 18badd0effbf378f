"""A report of `adapt` in the terminal."""

from rich.console import Console

from secure_dbfed.adaptation.report import words
from secure_dbfed.report.terminal import (
    heading,
    plain,
    show_fairness,
    show_protections,
    show_report,
    table,
)
from secure_dbfed.report.wording import Report


def show_any_report(console: Console, report: Report) -> None:
    """Of `train` or of `adapt`."""
    (show_adaptation if words.is_adaptation(report) else show_report)(console, report)


def show_adaptation(console: Console, report: Report) -> None:
    console.print(plain(words.setting(report), "bold"))
    _show(console, words.accuracy_section(report))
    for section in filter(None, (words.ranking_section(report), words.mix_section(report))):
        _show(console, section)
    if report["fairness"]:
        show_fairness(console, report)
    later = words.fairness_section(report), words.feature_section(report)
    for section in filter(None, (*later, *words.privacy_sections(report))):
        _show(console, section)
    if not words.sent_feature_rows(report):
        show_protections(console, report)


def _show(console: Console, section: words.Section) -> None:
    heading(console, section.title)
    if section.rows:
        # An interval goes under its figure, or three of them would not fit 80 columns.
        stacked = len(section.header) > 4
        rows = [
            [name, *(cell.replace(" (", "\n(") if stacked else cell for cell in cells)]
            for name, *cells in section.rows
        ]
        console.print(table(section.header, rows))
    for note in section.notes:
        console.print(plain(note))
