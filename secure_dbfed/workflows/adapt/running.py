"""Train a source-only model and then an adapted one, into a run folder."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from secure_dbfed.data.domains import Domain, Domains
from secure_dbfed.errors import InputError
from secure_dbfed.methods.adapt.site import Diverged, LossWeights
from secure_dbfed.models.devices import choose_device
from secure_dbfed.models.disentangler import SharedNetwork, Splitter
from secure_dbfed.models.predictor import predictor_of
from secure_dbfed.models.weights import get_weights
from secure_dbfed.progress import showing_progress
from secure_dbfed.reporting.adapt.page import adapt_page
from secure_dbfed.reporting.adapt.plots import feature_plot
from secure_dbfed.storage import to_json, write_atomically
from secure_dbfed.store.arrays import write_arrays
from secure_dbfed.store.folder import RunFolder, fresh_path
from secure_dbfed.store.starting import starting
from secure_dbfed.workflows.adapt.config import AdaptConfig, adapt_config, adapt_settings
from secure_dbfed.workflows.adapt.folder import GUIDE, SOURCE_ONLY_GUIDE, write_local_networks
from secure_dbfed.workflows.adapt.loading import load_domains, spec_of
from secure_dbfed.workflows.adapt.measuring import measure, sample
from secure_dbfed.workflows.adapt.results import Outcome, Results
from secure_dbfed.workflows.adapt.simulation import AdaptSimulation
from secure_dbfed.workflows.learner import learner_of
from secure_dbfed.workflows.loading import load
from secure_dbfed.workflows.run import Run

_log = logging.getLogger(__name__)

# The learner wants a whole schedule. Adaptation reads only the rounds, the batch and the rate.
_UNUSED = {"local_epochs": 1, "lr_schedule": "linear", "weight_decay": 0.0}


def adapt(
    config: Mapping[str, Any] | str | Path | None = None,
    *,
    source: Any = None,
    target_domain: Any = None,
    out: str | Path | None = None,
    progress: bool = False,
) -> Run:
    """Learn from labelled sources for a target domain without labels, and write a run folder.

    `config` is a mapping of the command's options, such as {"target": "label"}, or the path of
    a TOML file. `source` and `target_domain` are each a data frame or a path, or a list or a
    dict of them with one for each client. Feature rows leave the clients, unprotected.
    """
    stated = adapt_config(adapt_settings(config))
    choose_device(stated.shared.device)
    if out is not None:
        RunFolder(Path(out)).require_unused()
    with showing_progress(progress):
        settled, domains = load_domains(stated, source, target_domain)
        for warning in domains.notices.private:
            _log.warning("%s", warning)
        folder = RunFolder(fresh_path("adapt") if out is None else Path(out))
        adaptation = _Adaptation(settled, domains, folder)
        with folder.locked():
            folder.claim()
            adaptation.run()
    return load(folder.path, device=settled.shared.device)


class _Adaptation:
    def __init__(self, config: AdaptConfig, domains: Domains, folder: RunFolder) -> None:
        self._config, self._domains, self._folder = config, domains, folder
        self._learner = learner_of(config.shared.changed(**_UNUSED), spec_of(config, domains), None)
        trainer = self._learner.trainer
        self._start = get_weights(trainer.network)
        self._members = [replace(d, rows=self._learner.prepare(d.rows)) for d in domains.members]
        self._results = Results(config, domains, self._learner.spec, trainer.device.type)

    def run(self) -> None:
        plain, folder, own = self._source_only(), self._folder, self._config.own
        losses = LossWeights(
            own.invariance_weight,
            own.specificity_weight,
            own.one_class_weight,
            own.reconstruction_weight,
            own.self_training_weight,
        )
        simulation = AdaptSimulation(self._learner, self._start, self._members, losses)
        kept = f"The source-only model is kept in {folder.source_only}, and predict takes it."
        try:
            adapted = self._train(simulation, self._members, "Adapting")
            self._write_model(folder)
            write_local_networks(folder, simulation.local_networks)
            measured = self._measure(simulation)
        except Diverged:
            folder.mark_adaptation(diverged_in=simulation.round)
            raise InputError(
                f"The adversarial training diverged in round {simulation.round}. Run it again "
                f"with a new --out, and a lower --lr or --invariance-weight. {kept}"
            ) from None
        except KeyboardInterrupt as interruption:
            interruption.add_note(kept)
            raise
        predicted = {"prediction": adapted.predicted, "prediction:source-only": plain.predicted}
        self._finish(folder, self._results.report(adapted, plain, measured), predicted)

    def _source_only(self) -> Outcome:
        """It is a whole run in a folder of its own, so no later failure can lose it."""
        sources = [domain for domain in self._members if domain.is_source]
        simulation = AdaptSimulation(self._learner, self._start, sources, None)
        try:
            plain = self._train(simulation, sources, "Training the source-only model")
        except Diverged:
            raise InputError(
                f"The loss diverged in round {simulation.round} of the source-only model, before "
                f"anything was written. Run it again with an --lr well below "
                f"{self._config.shared.lr:g}."
            ) from None
        inner = RunFolder(self._folder.source_only)
        texts, others = {}, [*inner.results]
        for folder, guide in (self._folder, GUIDE), (inner, SOURCE_ONLY_GUIDE):
            texts[folder.path / "README.txt"] = guide
            texts[folder.config] = self._config.to_toml()
            texts[folder.schema] = self._domains.schema.to_toml()
            others.append(folder.adaptation)
        with starting(self._folder.path, texts, others):
            self._folder.mark_adaptation()
            inner.mark_adaptation()
            self._write_model(inner)
            report = self._results.source_only_report(plain)
            self._finish(inner, report, {"prediction": plain.predicted})
        return plain

    def _train(self, simulation: AdaptSimulation, clients: list[Domain], what: str) -> Outcome:
        """The working network is left with the final weights."""
        weights, learner = simulation.train(what), self._learner
        logits = [learner.trainer.outputs(weights, one.rows.inputs) for one in self._members]
        if not all(own.isfinite().all() for own in logits):
            raise Diverged
        names = [client.name for client in clients]
        sent = dict(zip(names, simulation.traffic.sent, strict=True))
        return Outcome(np.concatenate(list(map(predictor_of(learner.spec).predict, logits))), sent)

    def _measure(self, simulation: AdaptSimulation) -> dict[str, Any]:
        shared, seed = self._learner.trainer.network, self._config.shared.seed
        assert isinstance(shared, SharedNetwork)
        training, held_out = [], []
        for domain, local in zip(self._members, simulation.local_networks, strict=True):
            training.append(sample(domain, Splitter(shared, local), ~domain.held_out, seed))
            held_out.append(sample(domain, Splitter(shared, local), domain.held_out, seed))
        if not all(np.isfinite(one.parts["random"]).all() for one in (*training, *held_out)):
            raise Diverged
        titles = [f"{d.name} ({'source' if d.is_source else 'target'})" for d in self._members]
        drawing = feature_plot(dict(zip(titles, (one.parts for one in held_out), strict=True)))
        write_atomically(self._folder.feature_plot, drawing)
        return measure(self._domains.members, training, held_out)

    def _write_model(self, folder: RunFolder) -> None:
        learner = self._learner
        write_arrays(folder.model, learner.trained_state() | learner.frozen_state(), learner.spec)

    def _finish(
        self, folder: RunFolder, report: dict[str, Any], predicted: dict[str, np.ndarray]
    ) -> None:
        write_atomically(folder.predictions, self._results.predictions(predicted))
        page = adapt_page(report, self._config.to_toml(), folder.read_feature_plot())
        write_atomically(folder.page, page)
        write_atomically(folder.report, to_json(report))
