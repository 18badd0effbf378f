"""From a config and rows to the session of the sites that live in this process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.lifetime import LifetimeLedger
from secure_dbfed.core.release import TEST_SCORES
from secure_dbfed.core.rows import Mechanism
from secure_dbfed.data.examples import Dataset
from secure_dbfed.fairness.scoring import ScoreCounts
from secure_dbfed.federation.attendance import Attendance
from secure_dbfed.federation.session import Session
from secure_dbfed.federation.site import Site
from secure_dbfed.federation.stage import State
from secure_dbfed.methods.local import own_weights
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.spec import ModelSpec, Weights
from secure_dbfed.models.weights import get_weights, set_weights
from secure_dbfed.results.outcome import OneSite, Outcome
from secure_dbfed.results.own_metrics import Models
from secure_dbfed.runs.assembly import method_of
from secure_dbfed.runs.encryption import encrypted_aggregation, simulated_keyring
from secure_dbfed.runs.learning import watch
from secure_dbfed.stages.evaluation import Evaluated
from secure_dbfed.stages.network.learner import learner_of
from secure_dbfed.stages.network.stage import Trained
from secure_dbfed.store.arrays import Arrays, prefixed
from secure_dbfed.store.checkpoint import Checkpoints
from secure_dbfed.store.fit import Scored
from secure_dbfed.store.folder import RunFolder

if TYPE_CHECKING:
    from secure_dbfed.aggregation.keyring import Keyring


@dataclass(frozen=True)
class Federated:
    """The whole federation, as a site on its own machine knows it."""

    rows: dict[str, int]  # each site's training rows, in the federation's order
    attendance: Attendance


class LocalSites:
    """All the sites of a simulation, or one of a `federated` run."""

    def __init__(
        self,
        config: TrainConfig,
        dataset: Dataset,
        spec: ModelSpec,
        model: CustomModel | None,
        federated: Federated | None = None,
    ) -> None:
        self.config, self.dataset, self._federated = config, dataset, federated
        own = dataset.sizes(private=config.dp_epsilon is not None)
        self.site_rows = site_rows = federated.rows if federated else own
        self.learner = learner = learner_of(config, spec, model, site_rows.values())
        self.test, method, trainer = (
            learner.prepare(dataset.test),
            method_of(config, len(spec.classes)),
            learner.trainer,
        )
        # Only the sum of the sites' test counts is used, so any dealing that keeps a person's rows
        # together gives the same result.
        units = np.arange(len(self.test)) if self.test.people is None else self.test.people
        shares = np.array_split(np.unique(units), len(own))
        test_rows = [np.flatnonzero(np.isin(units, share)) for share in shares]
        self._test_order = np.argsort(np.concatenate(test_rows))
        sites = []
        for (name, rows), held in zip(dataset.clients.items(), test_rows, strict=True):
            index, test = list(site_rows).index(name), self.test.select(held)
            mechanism = Mechanism(index, learner.prepare(rows), test, trainer, method.side_releases)
            mechanism.is_simulated = federated is None
            sites.append(Site(name, mechanism))
        is_simulated = config.encrypt and not federated  # other sites agree their keys later
        self._keyring = simulated_keyring(config, len(sites)) if is_simulated else None
        attendance = federated.attendance if federated else Attendance()
        here = {name: rows for name, rows in site_rows.items() if name not in attendance.absent}
        state = State(learner.spec, get_weights(trainer.network), here)
        self.session = Session(method, state, sites, attendance=attendance)
        watch(self.session, config, dataset, learner)

    def attach(self, folder: RunFolder, ledgers: Sequence[Ledger]) -> None:
        """From here on the sites save to the folder, and under DP they can pay for an answer."""
        self.folder = folder
        self.session.checkpoints = Checkpoints(folder, keep_earlier=self._federated is not None)
        for site, ledger in zip(self.session.sites, ledgers, strict=False):
            site.mechanism.guard = PrivacyGuard(ledger)
        if self._keyring:
            self.encrypt_with(self._keyring)

    def encrypt_with(self, keyring: "Keyring") -> None:
        """After `attach`, since the bound on an update can depend on the ledgers' plan."""
        session = self.session
        plan = session.ledgers[0].plan if session.ledgers else None
        rows = session.state.site_rows.values()
        session.meter = encrypted_aggregation(
            self.config, keyring, self.learner.trainer, rows, plan
        )

    def scored(self) -> Models:
        """The test rows under the shared model, or all of them under each client's own."""
        state, test = self.session.state, self.test
        if state.spec.clients:
            each = [self.learner.trainer.outputs(own, test.inputs) for own in self._own_weights()]
        else:
            parts = [site.mechanism.test_logits(state) for site in self.session.sites]
            each = [torch.cat(parts)[self._test_order]]
        return [
            (state.spec, Scored(logits, test.labels, test.groups, people=test.people))
            for logits in each
        ]

    def score_counts(self) -> ScoreCounts | None:
        """Of all sites' test rows, once the run is complete."""
        session, noised = self.session, bool(self.config.noise_test_counts)
        mechanism, state = session.sites[0].mechanism, session.state
        assert session.test_counts is not None
        if bins := mechanism.score_bins(state, noised=noised):
            variance = mechanism.variance(TEST_SCORES) * len(state.site_rows) if noised else 0.0
            return ScoreCounts(bins.scores, session.test_counts.values["scores"], variance**0.5)
        return None

    def outcome(self, lifetime: LifetimeLedger | None, site: OneSite | None = None) -> Outcome:
        session, evaluated = self.session, None
        if counts := session.test_counts:
            noise = float(np.sqrt(counts.variance or 0))
            evaluated = Evaluated(counts.values["confusion"], noise, self.score_counts())
        return Outcome(
            self.config,
            self.dataset,
            self.folder,
            self.site_rows,
            self.learner,
            session.state,
            session.forfeited,
            Trained(session.rounds, session.curves, session.stopping),
            session.state.fitting,
            evaluated,
            self.scored,
            self.model_arrays,
            session.ledgers,
            lifetime,
            session.meter,
            session.attendance.sent.keys,
            site,
        )

    def model_arrays(self) -> Arrays:
        def trained(weights: Weights) -> Arrays:
            set_weights(self.learner.trainer.network, weights)
            return self.learner.trained_state()

        arrays = self.learner.frozen_state()
        if not self.session.state.spec.clients:
            return arrays | trained(self.session.state.weights)
        for index, weights in enumerate(self._own_weights()):
            arrays |= prefixed(f"client-{index}", trained(weights))
        return arrays

    def _own_weights(self) -> list[Weights]:
        return [own_weights(self.session.state.weights, site.memory) for site in self.session.sites]
