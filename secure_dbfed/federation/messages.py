"""What the driver and a site's session say to each other."""

from collections.abc import Sequence
from typing import Literal

from secure_dbfed.errors import InputError, SecureDbfedError, listing
from secure_dbfed.storage import Document
from secure_dbfed.store.attendance import Span

NOT_STARTED = -1  # the opening sums are round 0
CLOSINGS = 0, 1  # the second is for when a site has left during the first


class RefusedError(InputError):
    """Its message may go to the coordinator: it rests on the job and the policy, not on rows."""


class FailedCheckError(RefusedError):
    """A site check has failed. All sites have worked out the same message, so it may be sent."""


class SitesNeededError(SecureDbfedError):
    """The run cannot go on without these sites, and can once they are back."""

    def __init__(self, sites: Sequence[str], why: str) -> None:
        super().__init__(f"The run needs {listing(sites)}, since {why}.")
        self.sites = tuple(sites)


class Progress(Document):
    """How far a site has come in a run."""

    checkpoints: tuple[int, ...] = (NOT_STARTED,)  # the rounds after which it can go on
    paid: tuple[int, ...] = ()  # the rounds that it has paid for, or begun with other sites
    has_folder: bool = False
    has_sent: bool = False  # anything in this run, which it can only have once all had a folder
    absent: tuple[str, ...] = ()  # from the round of its newest checkpoint
    closings: tuple[int, ...] = CLOSINGS[:1]  # those that it can make with the sites that are here
    is_finished: bool = False


class Begin(Document):
    after_round: int
    forfeited: tuple[int, ...]
    closing: int | None = CLOSINGS[0]  # None if every site has its results already


class RemainingSums(Document):
    rounds: int
    forfeited: tuple[int, ...]
    sums: tuple[tuple[str, int], ...]  # exchange and round, in order
    saved: tuple[int, ...] = ()  # the rounds that end in a checkpoint
    absences: tuple[Span, ...] = ()  # in the whole run, if these sites stay to its end


class Turn(Document):
    """A request to send one's part of a sum, or to receive the total."""

    exchange: str
    round: int
    phase: Literal["send", "receive"]

    @property
    def topic(self) -> str:
        return f"{self.exchange}@{self.round}"
