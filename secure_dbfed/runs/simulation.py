"""A whole federation in one process."""

from collections.abc import Iterable

from secure_dbfed.aggregation.plain import PlainAdder
from secure_dbfed.federation.coordinator import Coordinator, InProcess
from secure_dbfed.federation.site import Exchange
from secure_dbfed.runs.sites import LocalSites


class Simulation(LocalSites):
    def perform(self, exchanges: Iterable[Exchange], round_: int) -> None:
        coordinator = Coordinator(InProcess(self.sites), self.meter or PlainAdder())
        for exchange in exchanges:
            coordinator.exchange(exchange.name, round_)
