"""What the coordinator asks of a site."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Step:
    """A request: to send one's part of a sum, or to receive the total."""

    exchange: str
    round: int
    phase: Literal["send", "receive"]

    @property
    def topic(self) -> str:
        return f"{self.exchange}@{self.round}"
