"""The sites that live in this process: all of a simulation, or one of a real federation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secure_dbfed.aggregation.plain import PlainSealer
from secure_dbfed.data.examples import Dataset
from secure_dbfed.federation.site import Consensus, Site
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.weights import get_weights
from secure_dbfed.privacy.guard import PrivacyGuard
from secure_dbfed.privacy.ledger import Ledger
from secure_dbfed.runs.assembly import method_of
from secure_dbfed.runs.config import TrainConfig
from secure_dbfed.runs.encryption import encrypted_aggregation
from secure_dbfed.runs.learner import learner_of


@dataclass(frozen=True)
class Federated:
    """The whole federation, as a site on its own machine knows it."""

    rows: dict[str, int]  # each site's training rows, in the federation's order
    session: str  # tells this attempt's encrypted sums from all others


class LocalSites:
    """They share one network and one consensus, so memory does not grow with their number."""

    def __init__(
        self,
        config: TrainConfig,
        dataset: Dataset,
        spec: ModelSpec,
        model: CustomModel | None,
        federated: Federated | None = None,
    ) -> None:
        self.config, self.dataset, self.method = config, dataset, method_of(config)
        self.learner = learner_of(config, spec, model)
        own = {name: len(rows) for name, rows in dataset.clients.items()}
        self.everyone = federated.rows if federated else own
        index_of = {name: index for index, name in enumerate(self.everyone)}
        trainer = self.learner.trainer
        self.meter = encrypted_aggregation(
            config,
            trainer,
            list(self.everyone.values()),
            metered=index_of[next(iter(own))],
            session=federated.session if federated else None,
        )
        self.consensus = Consensus(self.learner.spec, get_weights(trainer.network))
        self.test = self.learner.prepare(dataset.test)
        test_rows = np.array_split(np.arange(len(self.test)), len(own))
        self.sites = [
            Site(
                name=name,
                index=index_of[name],
                examples=self.learner.prepare(rows),
                test=self.test.select(held),
                trainer=trainer,
                consensus=self.consensus,
                sealer=self.meter or PlainSealer(),
                exchanges=self.method.exchanges,
            )
            for (name, rows), held in zip(dataset.clients.items(), test_rows, strict=True)
        ]

    @property
    def ledgers(self) -> list[Ledger]:
        return [site.guard.ledger for site in self.sites if site.guard]

    @property
    def rounds(self) -> int:
        return self.learner.trainer.schedule.rounds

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

    def remaining_rounds(self, finished: int, forfeited: Sequence[int]) -> list[int]:
        return [r for r in range(max(finished, 0) + 1, self.rounds + 1) if r not in forfeited]
