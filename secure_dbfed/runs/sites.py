"""From a config and rows to the session of the sites that live in this process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.rows import ExactRows, PrivateRows, Rows
from secure_dbfed.core.sharing import Cohort
from secure_dbfed.data.examples import Dataset
from secure_dbfed.fairness.rules import Rule
from secure_dbfed.federation.attendance import Attendance
from secure_dbfed.federation.journal import Journal
from secure_dbfed.federation.meter import Meter
from secure_dbfed.federation.session import Session
from secure_dbfed.federation.site import Site
from secure_dbfed.federation.stage import Stage, State
from secure_dbfed.methods.local import own_weights
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.spec import ModelSpec, Weights
from secure_dbfed.models.weights import get_weights, set_weights
from secure_dbfed.results.own_metrics import Models
from secure_dbfed.runs.assembly import method_of, stages_after, stages_before
from secure_dbfed.runs.learning import watch
from secure_dbfed.stages.additive.stage import AdditiveTraining
from secure_dbfed.stages.network.curves import VALIDATION, LearningCurves
from secure_dbfed.stages.network.learner import learner_of
from secure_dbfed.stages.network.model import NetworkModel, OwnModels
from secure_dbfed.stages.network.stage import NoTraining, Training
from secure_dbfed.stages.network.together import SitesTogether
from secure_dbfed.stages.network.validation import NoisedMeasures
from secure_dbfed.stages.rule import FittingRule, KeepingRule
from secure_dbfed.store.arrays import Arrays, prefixed
from secure_dbfed.store.fit import Scored


@dataclass(frozen=True)
class Federated:
    """The whole federation, as a site on its own machine knows it."""

    run: str  # the coordinator's name for it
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
        stages: Sequence[Stage[Any]] | None = None,
    ) -> None:
        """`stages` are those of a job that trains nothing."""
        self.config, self.dataset = config, dataset
        own = dataset.sizes(private=config.dp_epsilon is not None)
        self.site_rows: Mapping[str, int] = federated.rows if federated else own
        self.learner = learner = learner_of(config, spec, model, self.site_rows.values())
        self.method, trainer = method_of(config), learner.trainer
        self.rows = {name: learner.prepare(rows) for name, rows in dataset.clients.items()}
        self.test = learner.prepare(dataset.test)
        holders = np.zeros(len(self.test)) if dataset.test_sites is None else dataset.test_sites
        held = [np.flatnonzero(holders == place) for place in range(len(own))]
        self._tests = [ExactRows(self.test.select(rows)) for rows in held]
        self._test_order = np.argsort(np.concatenate(held))
        absent = federated.attendance.absent if federated else ()
        self._curves: LearningCurves | None
        self._stages: list[Stage[Any]]
        here = {name: rows for name, rows in self.site_rows.items() if name not in absent}
        self.state = State(learner.spec, get_weights(trainer.network), here)
        self.state.left_out = left_out = dataset.test_site
        if left_out and not config.shares_noise:  # which needs every part
            holder = left_out if federated else next(iter(here))
            self.state.idle_in_training = frozenset({left_out} & here.keys())
            self.state.idle_in_testing = frozenset(here.keys() - {holder})
        self._model, self._sites = NetworkModel(trainer, self.state), list[Site]()
        if stages is not None:
            self._curves, self._stages = None, [NoTraining(), *stages]
            return
        validation = None if dataset.validation is None else learner.prepare(dataset.validation)
        tests = [one.examples for one in self._tests]
        self._curves, stopping = watch(config, trainer, [*self.rows.values()], validation, tests)
        after = stages_after(
            config,
            len(spec.classes),
            across_machines=bool(federated),
            by_position=dataset.survey.by_position,
            by_person=dataset.by_person,
            schema=dataset.schema,
        )
        self._stages = [
            *stages_before(config, len(spec.classes), dataset.schema, by_person=dataset.by_person),
            (AdditiveTraining if spec.curves else Training)(
                self.method, trainer, self._curves, stopping
            ),
            *after,
        ]

    def keep_rule(self, rule: Rule) -> None:
        kept = KeepingRule(rule)
        self._stages = [kept if isinstance(one, FittingRule) else one for one in self._stages]

    def session(
        self,
        journal: Journal | None = None,
        meter: Meter | None = None,
        *,
        uses_spare: bool = False,
    ) -> Session:
        """Under DP it needs the journal, whose ledgers pay for each answer."""
        absent = journal.attendance.absent if journal else ()
        cohort = Cohort(meter.sites if meter else 1, absent, uses_spare)
        trainer, tested = self.learner.trainer, None
        if self.config.trains_alone:
            tested = OwnModels(trainer, self.state, self._own_weights)
        if journal and self._curves and (ledgers := journal.held_out.get("validation")):
            validation = PrivateRows(self._curves.rows[VALIDATION], ledgers[0])
            self._curves.protect(NoisedMeasures(validation, self._model))
        for place, (name, examples) in enumerate(self.rows.items()):
            exact = self._tests[place]
            test: Rows = exact
            if self.config.dp_epsilon is None:
                rows: Rows = ExactRows(examples)
            else:
                assert journal is not None
                rows = PrivateRows(examples, journal.ledgers[place], cohort)
                if self.config.noise_test_counts:
                    # A run that began with an earlier release has one ledger for both parts.
                    ledger = journal.held_out.get("test", journal.ledgers)[place]
                    test = PrivateRows(exact.examples, ledger, cohort)
            index = list(self.site_rows).index(name)
            site = Site(name, index, rows, test, tested=tested)
            if name in self.dataset.held_back:
                site.held_back = ExactRows(self.learner.prepare(self.dataset.held_back[name]))
            self._sites.append(site)
        model = replace(self._model, together=self._together())
        return Session(self._stages, self.state, model, self._sites, meter, journal)

    def scored(self) -> Models:
        """The test rows under the shared model, or all of them under each site's own."""
        state, test = self.state, self.test
        if state.spec.clients:
            each = [self.learner.trainer.outputs(own, test.inputs) for own in self._own_weights()]
        else:
            parts = [rows.outputs(self._model) for rows in self._tests]
            each = [torch.cat(parts)[self._test_order]]
        return [
            (state.spec, Scored(logits, test.labels, test.groups, people=test.people))
            for logits in each
        ]

    def model_arrays(self) -> Arrays:
        def trained(weights: Weights) -> Arrays:
            set_weights(self.learner.trainer.network, weights)
            return self.learner.trained_state()

        arrays = self.learner.frozen_state()
        if not self.state.spec.clients:
            return arrays | trained(self.state.weights)
        for index, weights in enumerate(self._own_weights()):
            arrays |= prefixed(f"client-{index}", trained(weights))
        return arrays

    def _together(self) -> SitesTogether | None:
        private = [site.rows for site in self._sites if isinstance(site.rows, PrivateRows)]
        suits = len(private) > 1 and SitesTogether.suits(self.learner.trainer)
        return SitesTogether(self.learner.trainer, private) if suits else None

    def _own_weights(self) -> Sequence[Weights]:
        return [own_weights(self.state.weights, site.memory) for site in self._sites]
