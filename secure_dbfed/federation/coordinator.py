"""The coordinator only adds. It knows no method, model or key."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from secure_dbfed.aggregation.base import Adder, Payload
from secure_dbfed.federation.step import Step

if TYPE_CHECKING:  # a coordinator on its own machine never loads torch
    from secure_dbfed.federation.site import Site


class Federation(Protocol):
    def ask(self, step: Step, payload: Payload) -> Iterator[Payload]:
        """Every site's reply."""


@dataclass(frozen=True)
class InProcess:
    """Sites in this process. They reply in turn, so one update is in memory at a time."""

    sites: Sequence["Site"]

    def ask(self, step: Step, payload: Payload) -> Iterator[Payload]:
        return (site.respond(step, payload) for site in self.sites)


@dataclass(frozen=True)
class Coordinator:
    federation: Federation
    adder: Adder

    def exchange(self, name: str, round_: int) -> None:
        total = self.adder.add(self.federation.ask(Step(name, round_, "send"), {}))
        deque(self.federation.ask(Step(name, round_, "receive"), total), maxlen=0)
