"""attendance.json: with which other sites one site has sent what, across machines."""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any, Literal

from pydantic import Field

from secure_dbfed.storage import Document

Keys = Literal["roster", "key-file", "unmasked"]  # the strongest first; the last two are history


class Span(Document):
    """Rounds that had the same sites."""

    first: int
    last: int
    absent: tuple[str, ...]

    @property
    def rounds(self) -> range:
        return range(self.first, self.last + 1)


class Sent(Document):
    """Unlike a checkpoint, it is written before anything leaves the site, and never rolled back."""

    format_version: int = 1
    spans: tuple[Span, ...] = ()
    closings: dict[int, tuple[str, ...]] = Field({})  # who was absent from each, the latest last
    keys: tuple[Keys, ...] = ()  # how the sites have known each other, in all attempts


def extended(spans: tuple[Span, ...], span: Span) -> tuple[Span, ...]:
    """`span` is merged into the last one if it continues it."""
    if (
        spans
        and spans[-1].absent == span.absent
        and spans[-1].first <= span.first <= spans[-1].last + 1
    ):
        return *spans[:-1], spans[-1].model_copy(update={"last": max(spans[-1].last, span.last)})
    return *spans, span


def attendance_of(
    sites: Sequence[str], rounds: int, forfeited: Collection[int], absences: Sequence[Span]
) -> list[dict[str, Any]]:
    """For a report: who was in which rounds. A forfeited round is in none of the entries."""
    absent = {round_: span.absent for span in absences for round_ in span.rounds}
    stretches = groupby(
        range(1, rounds + 1), lambda r: None if r in forfeited else absent.get(r, ())
    )
    return [
        {"first_round": own[0], "last_round": own[-1], "sites": [s for s in sites if s not in away]}
        for away, own in ((away, list(each)) for away, each in stretches)
        if away is not None
    ]
