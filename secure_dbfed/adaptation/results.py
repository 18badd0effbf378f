"""What a finished adaptation leaves: both models, the sites' own networks, and the reports."""

from copy import deepcopy
from typing import Any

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
from secure_dbfed.adaptation.report.page import adapt_page
from secure_dbfed.adaptation.scoring import Truth
from secure_dbfed.adaptation.specific import fit_local
from secure_dbfed.config.groups import AdaptationSettings, names_in
from secure_dbfed.data.roles import ABSENT
from secure_dbfed.fairness.assessment import COLLAPSED_SHARE
from secure_dbfed.models.predictor import predictor_of
from secure_dbfed.models.spec import Weights
from secure_dbfed.models.weights import set_weights
from secure_dbfed.notices import Code, Exact, Notice
from secure_dbfed.results.findings import report_of
from secure_dbfed.results.one_site import with_federation
from secure_dbfed.results.outcome import Outcome
from secure_dbfed.results.writing import provenance_of, run_warnings, training_section
from secure_dbfed.storage import to_csv, to_json, write_atomically
from secure_dbfed.store.arrays import write_arrays
from secure_dbfed.store.folder import RunFolder, make_folder
from secure_dbfed.store.report import DataReport, Section

_FALLBACK = "The folder source-only in the run holds that model, and predict takes it."
_KEPT_AT_THE_SITE = (
    "every target row in predictions.csv and scores.csv, and the networks in local.safetensors, "
    "which are fitted without noise. These files stay at the site"
)


def write_adaptation(folder: RunFolder, outcome: Outcome) -> None:
    results, state = _Results(outcome), outcome.state
    plain = results.write_source_only()
    adapted = results.probabilities(state.weights, for_sources(state))
    further = results.comparison(adapted, plain) | results.disentangle()
    results.write(folder, "adapt", state.weights, adapted, plain, **further)


def keep_source_only(outcome: Outcome) -> str:
    """For a run that stops early. It returns a sentence that says what was kept."""
    if source_only(outcome.state) is None:
        return ""
    _Results(outcome).write_source_only()
    return f"The source-only model is kept in {outcome.folder.source_only}, and predict takes it."


class _Results:
    def __init__(self, outcome: Outcome) -> None:
        self._outcome, self._state = outcome, outcome.state
        self._domains = outcome.dataset.domains
        self._inputs = [outcome.learner.prepare(one.rows).inputs for one in self._domains]
        # Under DP a report may be shared, so no exact figure in it rests on a training row.
        self._truth = Truth.of(self._domains, held_out_only=bool(outcome.ledgers))

    def probabilities(self, at_targets: Weights, at_sources: Weights) -> np.ndarray:
        """Of every row of every domain, in order."""
        logits = [
            self._outcome.learner.trainer.outputs(
                at_sources if one.is_source else at_targets, inputs
            )
            for one, inputs in zip(self._domains, self._inputs, strict=True)
        ]
        return predictor_of(self._state.spec).predict_proba(torch.cat(logits))

    def write_source_only(self) -> np.ndarray:
        """It is a run of its own, so that every command takes it."""
        outcome, weights = self._outcome, source_only(self._state)
        assert weights is not None and outcome.dataset.schema is not None
        inner, plain = RunFolder(outcome.folder.source_only), self.probabilities(weights, weights)
        make_folder(inner.path)
        write_atomically(inner.path / "README.txt", SOURCE_ONLY_GUIDE)
        write_atomically(inner.config, outcome.config.to_toml())
        write_atomically(inner.schema, outcome.dataset.schema.to_toml())
        inner.mark_adaptation()
        self.write(inner, "source-only", weights, plain)
        return plain

    def comparison(self, adapted: np.ndarray, plain: np.ndarray) -> Section:
        truth, spec, sums = self._truth, self._state.spec, self._state.sums
        after, before = adapted.argmax(1), plain.argmax(1)
        baseline = truth.assess(plain, spec.vocabulary)
        del baseline["notices"]
        comparison: Section = {
            "target": truth.compare(truth.scored, after, before),
            "target_held_out": truth.compare(truth.scored & truth.held_out, after, before),
            "source_held_out": truth.compare(
                truth.is_source & truth.held_out & truth.used, after, before
            ),
            "by_target": [
                {"name": one.name}
                | truth.compare(truth.scored & (truth.domains == index), after, before)
                for index, one in enumerate(self._domains)
                if not one.is_source
            ],
        }
        mixes, predicted = (
            (sums[SOURCE_MIX], sums[TARGET_MIX]),
            (after[truth.targets], before[truth.targets]),
        )
        comparison["agreement"] = (
            float(np.equal(*predicted).mean()) if truth.targets.any() else None
        )
        shift = None if self._outcome.config.same_class_mix else mixes[1] - mixes[0]
        signs = signs_of_harm(spec.classes, shift, predicted, comparison["source_held_out"])
        warnings = []
        if signs:
            warnings.append(
                Notice.of(
                    Code.ADAPTATION_MAY_HARM,
                    f"Adaptation may have done harm. {' '.join(signs)} Use the source-only model, "
                    f"unless labelled target rows show that the adapted one is better. {_FALLBACK}",
                )
            )
        if (ends := comparison["target"]["gain_interval"]) and ends[1] < 0:
            text = f"The source-only model is better on the target. {_FALLBACK}"
            warnings.append(Notice.of(Code.SOURCE_ONLY_IS_BETTER, text))
        for model, own in zip(("adapted", "source-only"), predicted, strict=True):
            if len(own) and (counts := np.bincount(own)).max() >= COLLAPSED_SHARE * len(own):
                warnings.append(
                    Notice.of(
                        Code.ONE_CLASS_ON_TARGET,
                        f"The {model} model predicts {spec.classes[counts.argmax()]!r} for nearly "
                        f"all target rows{', which makes any gap small' * (len(spec.groups) > 1)}.",
                    )
                )
        return {
            "source_only_accuracy": baseline["accuracy"],
            "source_only": baseline,
            "comparison": comparison,
            "class_mix": {
                side: dict(zip(spec.classes, mix.tolist(), strict=True))
                for side, mix in zip(("source", "target_estimate"), mixes, strict=True)
            },
            "signs_of_harm": signs,
            "recommended": "source-only" if signs else "adapted",
            "doubts": warnings,
        }

    def disentangle(self) -> Section:
        """Fit and keep each site's own networks, and measure the parts where that is allowed."""
        outcome, shared = self._outcome, self._outcome.learner.trainer.network
        assert isinstance(shared, SharedNetwork)
        set_weights(shared, self._state.weights)
        one_class = torch.from_numpy(self._state.sums[ONE_CLASS])
        networks = {}
        for name, rows in outcome.dataset.clients.items():
            index, inputs = (
                list(outcome.site_rows).index(name),
                outcome.learner.prepare(rows).inputs,
            )
            networks[index] = fit_local(outcome.config, shared, one_class, index, inputs)
        write_local_networks(outcome.folder, networks)
        if outcome.ledgers or len(networks) < len(outcome.site_rows):
            return {}  # the probes pool all sites' training rows
        from secure_dbfed.adaptation.measuring import measure  # slow to import

        device = outcome.learner.trainer.device
        splitters = [Splitter(shared, deepcopy(one).to(device)) for one in networks.values()]
        measured, plot = measure(self._domains, self._inputs, splitters, outcome.config.seed)
        write_atomically(outcome.folder.feature_plot, plot)
        return measured

    def write(
        self,
        folder: RunFolder,
        method: str,
        weights: Weights,
        probabilities: np.ndarray,
        plain: np.ndarray | None = None,
        **further: Any,
    ) -> None:
        outcome, spec, config = self._outcome, self._state.spec, self._outcome.config
        findings = self._truth.assess(probabilities, spec.vocabulary)
        warnings = [*run_warnings(outcome), *self._unscored(), *further.pop("doubts", ())]
        made = provenance_of(outcome, findings, [_KEPT_AT_THE_SITE])
        data = {"test_rows": int(self._truth.scored.sum()), "clients": self._clients()}
        data["held_out_only"] = bool(outcome.ledgers)
        if outcome.dataset.by_person:
            data["test_people"] = data["test_rows"]
        made.method, made.data = method, DataReport(**made.data.content() | data)
        own = config.model_dump(include=set(names_in(AdaptationSettings)))
        further["training"] = training_section(outcome) | own
        report = with_federation(
            report_of(made, spec, findings, warnings, **further), outcome
        ).content()

        set_weights(outcome.learner.trainer.network, weights)
        write_arrays(
            folder.model, outcome.learner.trained_state() | outcome.learner.frozen_state(), spec
        )
        self._write_rows(folder, probabilities, plain)
        plot = outcome.folder.read_feature_plot() if "probes" in report else None
        write_atomically(folder.page, adapt_page(report, config.to_toml(), plot))
        write_atomically(folder.report, to_json(report))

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

    def _clients(self) -> list[Section]:
        outcome = self._outcome
        held_out = {one.name: int(one.held_out.sum()) for one in self._domains}
        updates = outcome.trained.rounds - len(outcome.forfeited)
        size = sum(values.nbytes for values in self._state.weights.values())
        sent = {"feature_rows": 0, "feature_bytes": 0, "updates": updates}
        return [
            {
                "name": name,
                "role": "target" if name in (outcome.config.unlabelled_site or ()) else "source",
                "rows": rows,
                "held_out_rows": held_out.get(name),
                "sent": sent | {"update_bytes": updates * size},
            }
            for name, rows in outcome.site_rows.items()
        ]

    def _unscored(self) -> list[Notice]:
        rows, scored = int(self._truth.targets.sum()), int(self._truth.scored.sum())
        if scored in (0, rows):
            return []
        lacking = "no label or no group" if len(self._state.spec.groups) > 1 else "no label"
        some = Exact(f"{rows - scored:,} of {rows:,}", "Some")
        text = f" target rows have {lacking}, and are not scored."
        return [Notice.of(Code.UNSCORED_TARGET_ROWS, some, text)]
