"""What a report is described in. `html` draws these blocks as a page, and `terminal` as text.

Every string in them is plain text, so a user's words never become markup.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from secure_dbfed.notices import Notice

Tone = Literal["good", "caution", "bad", "neutral"]
Points = list[tuple[float, float]]

# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


class Block:
    pass


Blocks = Iterator[Block]


@dataclass
class Heading(Block):
    text: str
    level: Literal[1, 2, 3] = 2


@dataclass
class Text(Block):
    text: str


class Note(Text):
    """It explains what stands above it."""


@dataclass
class Bullets(Block):
    items: Sequence[str]


@dataclass
class Cell:
    text: str
    below: str = ""  # in small print, such as an interval
    bar: float | None = None  # a share, which a page also draws
    tone: Tone | None = None


@dataclass
class Column:
    title: str
    words: bool = False  # figures are aligned to the right, except in the first column
    page_only: bool = False  # a terminal has no room for it


@dataclass
class Table(Block):
    header: Sequence[str | Column]
    rows: Sequence[Sequence[str | Cell]]
    dense: bool = False
    marked: Sequence[int] = ()  # the rows that a page shades

    @property
    def columns(self) -> list[Column]:
        first, *rest = (one if isinstance(one, Column) else Column(one) for one in self.header)
        return [Column(first.title, words=True), *rest]

    @property
    def cells(self) -> list[list[Cell]]:
        return [[one if isinstance(one, Cell) else Cell(one) for one in row] for row in self.rows]


def word_columns(*titles: str) -> list[Column]:
    return [Column(title, words=True) for title in titles]


@dataclass
class Facts(Block):
    by_title: dict[str, str]


@dataclass
class Verdict(Block):
    topic: str
    tone: Tone
    headline: str
    detail: str


def headlines(verdicts: Iterable[Verdict]) -> Blocks:
    return (Text(f"{one.topic}: {one.headline.removesuffix('.')}.") for one in verdicts)


@dataclass
class Callout(Block):
    tone: Tone
    title: str
    lines: Sequence[str]


@dataclass
class Folded(Block):
    """A page opens it on a click. The terminal shows it only if it is open."""

    summary: str
    blocks: Sequence[Block]
    is_open: bool = False


# The terminal leaves out all that follow.


@dataclass
class Warnings(Block):
    """Commands print them to standard error instead."""

    notices: Sequence[Notice]


@dataclass
class PageOnly(Block):
    blocks: Sequence[Block]
    on_one_sheet: bool = False


@dataclass
class Verbatim(Block):
    text: str


@dataclass
class Blanks(Block):
    """Lines to fill in by hand."""

    titles: Sequence[str]


@dataclass
class Image(Block):
    kind: Literal["png", "svg+xml"]
    content: bytes
    caption: str


@dataclass
class Gallery(Block):
    """Small PNG pictures in base 64 by their names, a few to each caption."""

    items: Sequence[tuple[dict[str, str], Sequence[Cell]]]


@dataclass
class Line:
    name: str
    look: int  # 0 is black and unbroken
    points: Points


@dataclass
class Panel:
    title: str
    x_title: str
    y_title: str
    x_end: float
    y_range: tuple[float, float]
    lines: list[Line]
    diagonal: bool = False
    upright: float | None = None


@dataclass
class Chart(Block):
    panels: Sequence[Panel]
    caption: str


@dataclass
class Mark:
    """An estimate and its interval, as shares of the axis."""

    name: str
    at: float
    low: float
    high: float
    beside: str = ""


@dataclass
class EffectPlot:
    title: str
    low: float
    high: float
    curve: list[Mark]  # evenly spaced
    ticks: list[tuple[float, str]]
    marks: list[Mark]  # one under the other
    footer: str


@dataclass
class EffectPlots(Block):
    plots: Sequence[EffectPlot]


@dataclass
class Segment:
    name: str
    colour: str
    shares: list[float]  # one for each bar


@dataclass
class StackedBars(Block):
    names: list[str]
    panels: dict[str, list[Segment]]
    caption: str
