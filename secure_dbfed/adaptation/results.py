"""What a finished adaptation leaves: both models, the sites' own networks, and the reports."""

from collections.abc import Iterator
from copy import deepcopy

import numpy as np
import torch

from secure_dbfed.adaptation.folder import SOURCE_ONLY_GUIDE, write_local_networks
from secure_dbfed.adaptation.harm import signs_of_harm
from secure_dbfed.adaptation.method import (
    ONE_CLASS,
    SOURCE_MIX,
    TARGET_MIX,
    for_sources,
    source_only,
)
from secure_dbfed.adaptation.networks import SharedNetwork, Splitter
from secure_dbfed.adaptation.noised import NoisedScoring
from secure_dbfed.adaptation.report.page import adapt_page
from secure_dbfed.adaptation.report.sections import (
    AdaptData,
    AdaptReport,
    ClassMix,
    DomainRows,
    Sent,
)
from secure_dbfed.adaptation.scoring import ADAPTED, PLAIN, Figures, Truth, exact_figures
from secure_dbfed.adaptation.specific import fit_local
from secure_dbfed.config.groups import AdaptationSettings, names_in
from secure_dbfed.data.roles import ABSENT
from secure_dbfed.models.predictor import predictor_of
from secure_dbfed.models.spec import Weights
from secure_dbfed.models.weights import set_weights
from secure_dbfed.notices import Code, Notice
from secure_dbfed.results.findings import report_of
from secure_dbfed.results.one_site import add_federation
from secure_dbfed.results.outcome import Outcome
from secure_dbfed.results.writing import provenance_of, run_warnings, training_section
from secure_dbfed.storage import to_csv, to_json, write_atomically
from secure_dbfed.store.arrays import write_arrays
from secure_dbfed.store.folder import RunFolder

_FALLBACK = "The folder source-only in the run holds that model, and predict takes it."
_IN_THE_ONE_FOLDER = (
    "every target row in predictions.csv and scores.csv, and the networks in local.safetensors, "
    "which are fitted without noise. These files stay at the site"
)


def write_adaptation(folder: RunFolder, outcome: Outcome) -> None:
    results = _Results(outcome, is_finished=True)
    results.write_source_only()
    report = results.compared()
    results.write(folder, report, outcome.state.weights, results.disentangle(report))


def keep_source_only(outcome: Outcome) -> str:
    """For a run that stops early. It returns a sentence that says what was kept."""
    if source_only(outcome.state) is None:
        return ""
    _Results(outcome, is_finished=False).write_source_only()
    return f"The source-only model is kept in {outcome.folder.source_only}, and predict takes it."


class _Results:
    def __init__(self, outcome: Outcome, *, is_finished: bool) -> None:
        self._outcome, self._state = outcome, outcome.state
        self._domains, state, spec = outcome.dataset.domains, outcome.state, outcome.state.spec
        self._inputs = [outcome.learner.prepare(one.rows).inputs for one in self._domains]
        plain = source_only(state)
        assert plain is not None
        self._plain, outputs = plain, {PLAIN: self._outputs(plain, plain)}
        if is_finished:
            outputs[ADAPTED] = self._outputs(state.weights, for_sources(state))
        self._scores = {n: predictor_of(spec).predict_proba(own) for n, own in outputs.items()}
        # Under DP a report may be shared, so no exact figure in it rests on a training row.
        self._truth = Truth.of(self._domains, held_out_only=bool(outcome.ledgers))
        if not (ledgers := outcome.held_out.get("test")):
            self._figures = exact_figures(self._truth, self._domains, self._scores, spec.vocabulary)
        elif is_finished:
            self._figures = NoisedScoring(spec, self._domains, outputs, ledgers).figures()
        else:  # the budget is for counting both models together
            self._figures = Figures.withheld()

    def _outputs(self, at_targets: Weights, at_sources: Weights) -> torch.Tensor:
        """Of every row of every domain, in order."""
        outputs = self._outcome.learner.trainer.outputs
        each = zip(self._domains, self._inputs, strict=True)
        return torch.cat([outputs(at_sources if d.is_source else at_targets, x) for d, x in each])

    def write_source_only(self) -> None:
        """It is a run of its own, so that every command takes it."""
        outcome = self._outcome
        assert outcome.dataset.schema is not None
        inner = RunFolder(outcome.folder.source_only)
        inner.make_like(outcome.folder)
        write_atomically(inner.path / "README.txt", SOURCE_ONLY_GUIDE)
        write_atomically(inner.config, outcome.config.to_toml())
        write_atomically(inner.schema, outcome.dataset.schema.to_toml())
        inner.mark_adaptation()
        self.write(inner, self._report(PLAIN), self._plain)

    def compared(self) -> AdaptReport:
        """The adapted model's report, with the source-only model beside it."""
        figures, spec, sums = self._figures, self._state.spec, self._state.sums
        shift = None if self._outcome.config.same_class_mix else sums[TARGET_MIX] - sums[SOURCE_MIX]
        signs = signs_of_harm(spec.classes, shift, figures)
        report = self._report(ADAPTED, *self._doubts(signs))
        report.source_only, report.comparison = figures.models[PLAIN], figures.comparison
        report.source_only_accuracy = report.source_only.accuracy
        source, target = (
            dict(zip(spec.classes, sums[mix].tolist(), strict=True))
            for mix in (SOURCE_MIX, TARGET_MIX)
        )
        report.class_mix = ClassMix(source=source, target_estimate=target)
        report.signs_of_harm, report.recommended = signs, "source-only" if signs else "adapted"
        return report

    def _doubts(self, signs: list[str]) -> Iterator[Notice]:
        both, has_groups = self._figures.comparison, len(self._state.spec.groups) > 1
        if signs:
            yield Notice.of(
                Code.ADAPTATION_MAY_HARM,
                f"Adaptation may have done harm. {' '.join(signs)} Use the source-only model, "
                f"unless labelled target rows show that the adapted one is better. {_FALLBACK}",
            )
        if both and (ends := both.target.gain_interval) and ends[1] < 0:
            text = f"The source-only model is better on the target. {_FALLBACK}"
            yield Notice.of(Code.SOURCE_ONLY_IS_BETTER, text)
        for model, label in self._figures.one_class.items():
            yield Notice.of(
                Code.ONE_CLASS_ON_TARGET,
                f"The {'adapted' if model == ADAPTED else model} model predicts {label!r} for "
                f"nearly all target rows{', which makes any gap small' * has_groups}.",
            )

    def disentangle(self, report: AdaptReport) -> bytes | None:
        """Fit and keep each site's own networks, and measure the parts where that is allowed."""
        outcome, shared = self._outcome, self._outcome.learner.trainer.network
        assert isinstance(shared, SharedNetwork)
        set_weights(shared, self._state.weights)
        one_class = torch.from_numpy(self._state.sums[ONE_CLASS])
        networks = {}
        for name, rows in outcome.dataset.clients.items():
            index = list(outcome.site_rows).index(name)
            inputs = outcome.learner.prepare(rows).inputs
            networks[index] = fit_local(outcome.config, shared, one_class, index, inputs)
        write_local_networks(outcome.folder, networks)
        if outcome.ledgers or len(networks) < len(outcome.site_rows):
            return None  # the probes pool all sites' training rows
        from secure_dbfed.adaptation.measuring import measure  # slow to import

        device = outcome.learner.trainer.device
        splitters = [Splitter(shared, deepcopy(one).to(device)) for one in networks.values()]
        plot = measure(report, self._domains, self._inputs, splitters, outcome.config.seed)
        write_atomically(outcome.folder.feature_plot, plot)
        return plot

    def _report(self, method: str, *doubts: Notice) -> AdaptReport:
        outcome, figures = self._outcome, self._figures
        findings = figures.models[method]
        made = provenance_of(
            outcome, findings, [_IN_THE_ONE_FOLDER] * (not outcome.folder.is_split)
        )
        data = AdaptData(**made.data.content() | {"clients": self._clients()})
        data.test_rows, data.held_out_only = figures.rows, bool(outcome.ledgers)
        if outcome.dataset.by_person:
            data.test_people = data.test_rows
        made.method, made.data = method, data
        notices = [*run_warnings(outcome), *figures.notices, *doubts]
        report = report_of(AdaptReport, made, self._state.spec, findings, notices)
        report.training = training_section(outcome, names_in(AdaptationSettings))
        if figures.noise:
            report.test_count_noise = figures.noise
        add_federation(report, outcome)
        if report.federation:
            report.federation.own_test_rows = figures.held_out.get(report.federation.site)
        return report

    def write(
        self, folder: RunFolder, report: AdaptReport, weights: Weights, plot: bytes | None = None
    ) -> None:
        learner, content = self._outcome.learner, report.content()
        set_weights(learner.trainer.network, weights)
        write_arrays(
            folder.model, learner.trained_state() | learner.frozen_state(), self._state.spec
        )
        plain = self._scores[PLAIN] if report.method == ADAPTED else None
        self._write_rows(folder, self._scores[report.method], plain)
        write_atomically(folder.page, adapt_page(content, self._outcome.config.to_toml(), plot))
        write_atomically(folder.report, to_json(content))

    def _write_rows(self, folder: RunFolder, scores: np.ndarray, plain: np.ndarray | None) -> None:
        """Every usable target row, in order. A label or a group that it lacks is left empty."""
        truth, spec = self._truth, self._state.spec
        assert ABSENT == -1  # so it takes the last name
        classes, groups = np.array([*spec.classes, ""]), np.array([*spec.groups, ""])
        known = {"label": classes[truth.labels], "group": groups[truth.groups]}
        clients = np.array([one.name for one in self._domains])[truth.domains]
        predictions = {
            "prediction": classes[scores.argmax(1)],
            **({} if plain is None else {"prediction:source-only": classes[plain.argmax(1)]}),
            "client": clients,
            "row": np.concatenate([one.places + 1 for one in self._domains]),
            "held_out": truth.held_out.astype(int),
        }
        by_class = {f"score:{name}": own for name, own in zip(spec.classes, scores.T, strict=True)}
        for path, columns in (
            (folder.predictions, known | predictions),
            (folder.scores, known | {"site": clients} | by_class),
        ):
            rows = zip(*(own[~truth.is_source].tolist() for own in columns.values()), strict=True)
            write_atomically(path, to_csv(list(columns), rows))

    def _clients(self) -> list[DomainRows]:
        outcome = self._outcome
        updates = outcome.trained.rounds - len(outcome.forfeited)
        size = sum(values.nbytes for values in self._state.weights.values())
        sent = Sent(feature_rows=0, feature_bytes=0, updates=updates, update_bytes=updates * size)
        return [
            DomainRows(
                name=name,
                role="target" if name in (outcome.config.unlabelled_site or ()) else "source",
                rows=rows,
                held_out_rows=self._figures.held_out.get(name),
                sent=sent,
            )
            for name, rows in outcome.site_rows.items()
        ]
