"""What a finished adaptation leaves: both models, the sites' own networks, and the reports."""

from collections.abc import Iterator
from copy import deepcopy

import numpy as np
import torch

from secure_dbfed.adaptation.folder import INNER_GUIDE, write_local_networks
from secure_dbfed.adaptation.harm import signs_of_harm
from secure_dbfed.adaptation.method import (
    ADAPTED,
    ONE_CLASS,
    PLAIN,
    SOURCE_MIX,
    TARGET_MIX,
    Adapt,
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
from secure_dbfed.adaptation.scoring import Figures, Truth, exact_figures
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

_NAMES = {ADAPTED: "adapted", PLAIN: "source-only"}  # also of their folders
_IN_THE_ONE_FOLDER = (
    "every target row in predictions.csv and scores.csv, and the networks in local.safetensors, "
    "which are fitted without noise. These files stay at the site"
)


def write_adaptation(folder: RunFolder, outcome: Outcome) -> None:
    results = _Results(outcome, is_finished=True)
    results.write_apart(PLAIN)
    results.write_apart(ADAPTED)
    report = results.compared()
    results.write(folder, report, results.disentangle(report))


def keep_source_only(outcome: Outcome) -> str:
    """For a run that stops early. It returns a sentence that says what was kept."""
    if source_only(outcome.state) is None:
        return ""
    _Results(outcome, is_finished=False).write_apart(PLAIN)
    return f"The source-only model is kept in {outcome.folder.source_only}, and predict takes it."


class _Results:
    def __init__(self, outcome: Outcome, *, is_finished: bool) -> None:
        self._outcome, self._state = outcome, outcome.state
        self._domains, state, spec = outcome.dataset.domains, outcome.state, outcome.state.spec
        self._inputs = [outcome.learner.prepare(one.rows).inputs for one in self._domains]
        plain = source_only(state)
        assert plain is not None
        self._weights = {PLAIN: plain, ADAPTED: state.weights}
        self._method, outputs = Adapt(outcome.config), {PLAIN: self._outputs(plain, plain)}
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
        self._signs = signs_of_harm(state, same_class_mix=bool(outcome.config.same_class_mix))
        if not (is_finished and self._method.uses_targets):
            self._signs = []
        # Under DP only noised counts may decide which model is served.
        may_overrule = ledgers or not outcome.ledgers
        by_labels = self._better_on_target() if may_overrule else None
        self._recommended = by_labels or (PLAIN if self._signs else ADAPTED)

    def _better_on_target(self) -> str | None:
        """The model that labelled target rows show to be the better one, beyond chance."""
        if not ((both := self._figures.comparison) and (ends := both.target.gain_interval)):
            return None
        return ADAPTED if ends[0] > 0 else PLAIN if ends[1] < 0 else None

    def _outputs(self, at_targets: Weights, at_sources: Weights) -> torch.Tensor:
        """Of every row of every domain, in order."""
        outputs = self._outcome.learner.trainer.outputs
        each = zip(self._domains, self._inputs, strict=True)
        return torch.cat([outputs(at_sources if d.is_source else at_targets, x) for d, x in each])

    def _inner(self, model: str) -> RunFolder:
        outer = self._outcome.folder
        inner = RunFolder(outer.adapted if model == ADAPTED else outer.source_only)
        inner.make_like(outer)
        return inner

    def write_apart(self, model: str) -> None:
        """As a run of its own, so that every command takes it."""
        outcome, inner = self._outcome, self._inner(model)
        assert outcome.dataset.schema is not None
        write_atomically(inner.path / "README.txt", INNER_GUIDE.format(_NAMES[model]))
        write_atomically(inner.config, outcome.config.to_toml())
        write_atomically(inner.schema, outcome.dataset.schema.to_toml())
        inner.mark_adaptation()
        self.write(inner, self._report(model, *(self._doubts(model) if model == ADAPTED else ())))

    def compared(self) -> AdaptReport:
        """The report of the model that is served, with the other beside it."""
        figures, spec, sums = self._figures, self._state.spec, self._state.sums
        served = ADAPTED if self._outcome.config.early_source_only else self._recommended
        report = self._report(served, *self._doubts(served))
        report.source_only, report.comparison = figures.models[PLAIN], figures.comparison
        report.source_only_accuracy = report.source_only.accuracy
        report.source_only_rounds = self._method.source_only_rounds
        report.adapted = figures.models[ADAPTED] if served == PLAIN else None
        source, target = (
            dict(zip(spec.classes, sums[mix].tolist(), strict=True))
            for mix in (SOURCE_MIX, TARGET_MIX)
        )
        report.class_mix = ClassMix(source=source, target_estimate=target)
        report.signs_of_harm, report.recommended = self._signs, _NAMES[self._recommended]
        report.chosen_by_labels = self._recommended != (PLAIN if self._signs else ADAPTED)
        return report

    def _doubts(self, served: str) -> Iterator[Notice]:
        has_groups = len(self._state.spec.groups) > 1
        advice = (
            "This run therefore serves the source-only model. Its folder adapted holds the other."
            if served == PLAIN
            else "The folder source-only in the run holds that model, and predict takes it."
        )
        if self._better_on_target() == PLAIN:
            text = f"The source-only model is better on the target. {advice}"
            yield Notice.of(Code.SOURCE_ONLY_IS_BETTER, text)
        elif self._recommended == PLAIN:
            use = "Use the source-only model. " * (served == ADAPTED)
            text = f"Adaptation may have done harm. {' '.join(self._signs)} {use}{advice}"
            yield Notice.of(Code.ADAPTATION_MAY_HARM, text)
        for model, label in self._figures.one_class.items():
            yield Notice.of(
                Code.ONE_CLASS_ON_TARGET,
                f"The {_NAMES[model]} model predicts {label!r} for "
                f"nearly all target rows{', which makes any gap small' * has_groups}.",
            )

    def disentangle(self, report: AdaptReport) -> bytes | None:
        """Fit and keep each site's own networks, and measure the parts where that is allowed."""
        outcome, shared = self._outcome, self._outcome.learner.trainer.network
        assert isinstance(shared, SharedNetwork)
        set_weights(shared, self._weights[ADAPTED])
        one_class = torch.from_numpy(self._state.sums[ONE_CLASS])
        networks = {}
        for name, rows in outcome.dataset.clients.items():
            index = list(outcome.site_rows).index(name)
            inputs = outcome.learner.prepare(rows).inputs
            networks[index] = fit_local(outcome.config, shared, one_class, index, inputs)
        for folder in (outcome.folder, self._inner(ADAPTED)):
            write_local_networks(folder, networks)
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

    def write(self, folder: RunFolder, report: AdaptReport, plot: bytes | None = None) -> None:
        learner, content = self._outcome.learner, report.content()
        set_weights(learner.trainer.network, self._weights[report.method])
        write_arrays(
            folder.model, learner.trained_state() | learner.frozen_state(), self._state.spec
        )
        self._write_rows(folder, self._scores[report.method], both=bool(report.comparison))
        write_atomically(folder.page, adapt_page(content, self._outcome.config.to_toml(), plot))
        write_atomically(folder.report, to_json(content))

    def _write_rows(self, folder: RunFolder, scores: np.ndarray, *, both: bool) -> None:
        """Every usable target row, in order. A label or a group that it lacks is left empty."""
        truth, spec = self._truth, self._state.spec
        assert ABSENT == -1  # so it takes the last name
        classes, groups = np.array([*spec.classes, ""]), np.array([*spec.groups, ""])
        known = {"label": classes[truth.labels], "group": groups[truth.groups]}
        clients = np.array([one.name for one in self._domains])[truth.domains]

        def column(model: str) -> dict[str, np.ndarray]:
            name = f"prediction:{_NAMES[model]}"
            return {name: classes[self._scores[model].argmax(1)]} if both else {}

        predictions = {
            "prediction": classes[scores.argmax(1)],
            **column(PLAIN),
            "client": clients,
            "row": np.concatenate([one.places + 1 for one in self._domains]),
            "held_out": truth.held_out.astype(int),
            **column(ADAPTED),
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
        updates = outcome.trained.rounds + self._method.second_updates - len(outcome.forfeited)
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
