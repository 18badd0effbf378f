"""The rule for sites that come and go: nothing is sent twice for different rosters.

The difference of two such sums would be the absent site's own upload. So a round that was begun
with other sites is forfeited, and the closing sums can be made once more, with fresh answers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from secure_dbfed.federation.messages import CLOSINGS
from secure_dbfed.storage import read_document, write_atomically
from secure_dbfed.store.attendance import Keys, Sent, Span, extended
from secure_dbfed.store.folder import DAMAGED


def read_sent(path: Path) -> Sent:
    return read_document(path, Sent, DAMAGED) if path.exists() else Sent()


@dataclass
class Attendance:
    """Without a `path` all sites are in this process, and none can be absent."""

    absent: tuple[str, ...] = ()  # from this attempt
    may_lose_sites: bool = False
    path: Path | None = None
    sent: Sent = field(init=False)

    def __post_init__(self) -> None:
        self.sent = read_sent(self.path) if self.path else Sent()

    def rounds_with_others(self) -> set[int]:
        return {r for span in self.sent.spans if span.absent != self.absent for r in span.rounds}

    def open_closings(self, *, has_spare: bool, is_finished: bool) -> tuple[int, ...]:
        """Those that this site can make with the sites that are here."""
        made = self.sent.closings
        if is_finished:  # it only repeats the one that gave its results
            closing, absent = [*made.items()][-1] if made else (0, ())
            return (closing,) if absent == self.absent else ()
        closings = CLOSINGS if has_spare else CLOSINGS[:1]
        return tuple(one for one in closings if made.get(one, self.absent) == self.absent)

    def note_rounds(self, block: Sequence[int]) -> None:
        if self.may_lose_sites:
            span = Span(first=block[0], last=block[-1], absent=self.absent)
            self._note(spans=extended(self.sent.spans, span))

    def note_closing(self, closing: int) -> None:
        if self.may_lose_sites:
            others = {one: absent for one, absent in self.sent.closings.items() if one != closing}
            self._note(closings=others | {closing: self.absent})

    def note_keys(self, *keys: Keys) -> None:
        self._note(keys=tuple(dict.fromkeys((*self.sent.keys, *keys))))

    def _note(self, **changes: object) -> None:
        sent = self.sent.model_copy(update=changes)
        if self.path and sent.model_dump_json() != self.sent.model_dump_json():
            write_atomically(self.path, sent.model_dump_json() + "\n")
        self.sent = sent
