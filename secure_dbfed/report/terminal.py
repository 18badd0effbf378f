"""Blocks in the terminal. Users' text is printed as text, never as markup or escapes."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from secure_dbfed.report import blocks

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_STYLES = {"bad": "red", "caution": "yellow", "good": "green"}


def plain(text: str, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text), style)


def draw(console: Console, described: Iterable[blocks.Block]) -> None:
    for block in described:
        match block:
            case blocks.Heading(text, level):
                console.print(plain("\n" * (level > 1) + text, "bold"))
            case blocks.Text(text):
                console.print(plain(text, "dim" * isinstance(block, blocks.Note)))
            case blocks.Bullets(items):
                console.print(_bullets(items))
            case blocks.Facts(by_title):
                console.print(_bullets([f"{title}: {fact}" for title, fact in by_title.items()]))
            case blocks.Table():
                console.print(_table(block))
            case blocks.Verdict(topic, tone, headline, detail):
                lead = f"{topic}: {headline.removesuffix('.')}."
                console.print(plain(lead, _STYLES.get(tone, "")), _bullets([detail]))
            case blocks.Callout(tone, title, lines):
                console.print(plain(f"\n{title}", f"bold {_STYLES.get(tone, '')}"), _bullets(lines))
            case blocks.Folded(_, inner, True):
                draw(console, inner)


def _bullets(lines: Sequence[str]) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for line in lines:
        grid.add_row(" -", plain(line))
    return grid


def _table(table: blocks.Table) -> Table:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    columns = {place: one for place, one in enumerate(table.columns) if not one.page_only}
    for one in columns.values():
        grid.add_column(plain(one.title), justify="left" if one.words else "right", overflow="fold")
    for row in table.cells:
        grid.add_row(*(_cell(row[place]) for place in columns))
    return grid


def _cell(cell: blocks.Cell) -> Text:
    text = plain(cell.text, _STYLES.get(cell.tone or "", ""))
    return Text("\n").join([text, plain(cell.below, "dim")]) if cell.below else text
