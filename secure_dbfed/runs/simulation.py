"""A whole federation in one process."""

from collections.abc import Iterable, Sequence

import numpy as np

from secure_dbfed.aggregation.plain import PlainAdder, PlainSealer
from secure_dbfed.data.examples import Dataset
from secure_dbfed.federation.coordinator import Coordinator, InProcess
from secure_dbfed.federation.site import Consensus, Exchange, Site
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.weights import get_weights
from secure_dbfed.privacy.guard import PrivacyGuard
from secure_dbfed.privacy.ledger import Ledger
from secure_dbfed.runs.assembly import method_of
from secure_dbfed.runs.config import TrainConfig
from secure_dbfed.runs.encryption import encrypted_aggregation
from secure_dbfed.runs.learner import learner_of


class Simulation:
    """The sites share one network and one consensus, so memory does not grow with their number."""

    def __init__(
        self, config: TrainConfig, dataset: Dataset, spec: ModelSpec, model: CustomModel | None
    ) -> None:
        self.config, self.dataset, self.method = config, dataset, method_of(config)
        self.learner = learner_of(config, spec, model)
        trainer = self.learner.trainer
        client_rows = [len(rows) for rows in dataset.clients.values()]
        self.meter = encrypted_aggregation(config, trainer, client_rows)
        self.consensus = Consensus(self.learner.spec, get_weights(trainer.network))
        self.test = self.learner.prepare(dataset.test)
        test_rows = np.array_split(np.arange(len(self.test)), len(dataset.clients))
        self.sites = [
            Site(
                name=name,
                index=index,
                examples=self.learner.prepare(rows),
                test=self.test.select(test_rows[index]),
                trainer=trainer,
                consensus=self.consensus,
                sealer=self.meter or PlainSealer(),
                exchanges=self.method.exchanges,
            )
            for index, (name, rows) in enumerate(dataset.clients.items())
        ]
        self._coordinator = Coordinator(InProcess(self.sites), self.meter or PlainAdder())

    @property
    def ledgers(self) -> list[Ledger]:
        return [site.guard.ledger for site in self.sites if site.guard]

    def guard_with(self, ledgers: Sequence[Ledger]) -> None:
        for site, ledger in zip(self.sites, ledgers, strict=False):
            site.guard = PrivacyGuard(ledger)

    def keep_meter_in_checkpoints(self) -> None:
        """The first site's memory holds the totals, so a resumed run goes on counting."""
        if self.meter:
            memory, totals = self.sites[0].memory, self.meter.totals
            totals.update(
                {name: memory.setdefault(f"meter.{name}", totals[name]) for name in totals}
            )

    def perform(self, exchanges: Iterable[Exchange], round_: int) -> None:
        for exchange in exchanges:
            self._coordinator.exchange(exchange.name, round_)
