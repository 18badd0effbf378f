"""What the driver and a site's session say to each other."""

from typing import Literal

from secure_dbfed.errors import InputError
from secure_dbfed.storage import Document

NOT_STARTED = -1  # the opening sums are round 0


class RefusedError(InputError):
    """Its message may go to the coordinator: it rests on the job and the policy, not on rows."""


class Progress(Document):
    """How far a site has come in a run."""

    checkpoints: tuple[int, ...] = (NOT_STARTED,)  # the rounds after which it can go on
    paid: tuple[int, ...] = ()  # the rounds that its ledger has been charged for
    has_folder: bool = False
    has_sent: bool = False  # anything in this run, which it can only have once all had a folder


class Begin(Document):
    after_round: int
    forfeited: tuple[int, ...]


class RemainingSums(Document):
    rounds: int
    forfeited: tuple[int, ...]
    sums: tuple[tuple[str, int], ...]  # exchange and round, in order
    saved: tuple[int, ...] = ()  # the rounds that end in a checkpoint


class Turn(Document):
    """A request to send one's part of a sum, or to receive the total."""

    exchange: str
    round: int
    phase: Literal["send", "receive"]

    @property
    def topic(self) -> str:
        return f"{self.exchange}@{self.round}"
