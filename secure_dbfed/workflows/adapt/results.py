"""The reports of an adapted model and of its source-only twin."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from secure_dbfed.data.domains import Domains
from secure_dbfed.data.roles import ABSENT
from secure_dbfed.fairness.assessment import COLLAPSED_SHARE
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.storage import to_csv
from secure_dbfed.workflows.adapt.config import AdaptConfig
from secure_dbfed.workflows.adapt.scoring import Truth
from secure_dbfed.workflows.report import describe_task

_REPORTED_SETTINGS = ("model", "pretrained", "freeze_backbone", "image_size", "seed")
_SCHEDULE = ("rounds", "batch_size", "lr")
_TRAFFIC = ("feature_rows", "feature_bytes", "updates", "update_bytes")
_LARGEST_SOURCE_LOSS = 0.1  # of accuracy
_LARGEST_MIX_CHANGE = 0.05
_FALLBACK = "The folder source-only in the run holds that model, and predict takes it."


@dataclass(frozen=True)
class Outcome:
    """One trained model. It has predicted every row of every domain, in order."""

    predicted: np.ndarray
    sent: Mapping[str, Counter[str]]  # by the name of a client that took part


class Results:
    def __init__(self, config: AdaptConfig, domains: Domains, spec: ModelSpec, device: str) -> None:
        self._config, self._domains, self._spec, self._device = config, domains, spec, device
        self._truth = Truth.of(domains.members)

    def source_only_report(self, plain: Outcome) -> dict[str, Any]:
        return self._report("source-only", plain.predicted, plain.sent)

    def report(self, adapted: Outcome, plain: Outcome, measured: dict[str, Any]) -> dict[str, Any]:
        truth, members = self._truth, self._domains.members
        sent = {one.name: Counter[str]() for one in members}
        for outcome in adapted, plain:
            for name, counts in outcome.sent.items():
                sent[name].update(counts)
        report = self._report("adapt", adapted.predicted, sent)
        baseline = truth.assess(plain.predicted, self._spec.vocabulary)
        baseline["parity"] = truth.parity(plain.predicted, self._spec.vocabulary)
        del baseline["warnings"]

        def compare(rows: np.ndarray) -> dict[str, Any]:
            return truth.compare(rows, adapted.predicted, plain.predicted)

        comparison = {
            "target": compare(truth.scored),
            "target_held_out": compare(truth.scored & truth.held_out),
            "source_held_out": compare(truth.is_source & truth.held_out),
            "by_target": [
                {"name": one.name} | compare(truth.scored & (truth.domains == index))
                for index, one in enumerate(members)
                if not one.is_source
            ],
        }
        agreement = (adapted.predicted == plain.predicted)[~truth.is_source].mean()
        warnings = report.pop("warnings") + self._doubts(comparison, adapted, plain)
        return report | {
            "source_only_accuracy": baseline["accuracy"],
            "source_only": baseline,
            "comparison": comparison | {"agreement": float(agreement)},
            **measured,
            "warnings": warnings,
        }

    def predictions(self, predicted: Mapping[str, np.ndarray]) -> str:
        """Every usable target row, in order. A label or a group that it lacks is left empty."""
        truth, spec, members = self._truth, self._spec, self._domains.members
        assert ABSENT == -1  # so it takes the last name
        classes, groups = np.array([*spec.classes, ""]), np.array([*spec.groups, ""])
        columns = {
            "label": classes[truth.labels],
            "group": groups[truth.groups],
            **{name: classes[codes] for name, codes in predicted.items()},
            "client": np.array([one.name for one in members])[truth.domains],
            "row": np.concatenate([one.places + 1 for one in members]),
            "held_out": truth.held_out.astype(int),
        }
        rows = zip(*(own[~truth.is_source].tolist() for own in columns.values()), strict=True)
        return to_csv(list(columns), rows)

    def _report(
        self, method: str, predicted: np.ndarray, sent: Mapping[str, Counter[str]]
    ) -> dict[str, Any]:
        domains, truth, config = self._domains, self._truth, self._config
        found = truth.assess(predicted, self._spec.vocabulary)
        warnings = [*domains.notices.warnings, *self._unscored(), *found.pop("warnings")]
        clients = [
            {
                "name": one.name,
                "role": "source" if one.is_source else "target",
                "rows": int((~one.held_out).sum()),
                "held_out_rows": int(one.held_out.sum()),
                "sent": {what: sent.get(one.name, Counter())[what] for what in _TRAFFIC},
            }
            for one in domains.members
        ]
        return {
            "format_version": 1,
            "method": method,
            **describe_task(self._spec),
            **found,
            "parity": truth.parity(predicted, self._spec.vocabulary),
            "fair_target": None,
            "privacy": None,
            "encryption": None,
            "data": {
                "name": ", ".join(one.name for one in domains.members if not one.is_source),
                "target": domains.schema.target,
                "sensitive": list(domains.schema.sensitive),
                "training_rows": sum(
                    int((~o.held_out).sum()) for o in domains.members if o.name in sent
                ),
                "test_rows": int(truth.scored.sum()),
                "rows_left_out": domains.rows_left_out,
                "clients": clients,
            },
            "training": config.shared.model_dump(include={*_REPORTED_SETTINGS, *_SCHEDULE})
            | config.own.model_dump(exclude={"source", "target_domain"})
            | {"device": self._device},
            "warnings": warnings,
        }

    def _unscored(self) -> list[str]:
        truth = self._truth
        rows, scored = int((~truth.is_source).sum()), int(truth.scored.sum())
        if scored in (0, rows):
            return []
        lacking = "no label or no group" if self._domains.schema.sensitive else "no label"
        return [f"{rows - scored:,} of {rows:,} target rows have {lacking}, and are not scored."]

    def _doubts(self, comparison: dict[str, Any], adapted: Outcome, plain: Outcome) -> list[str]:
        doubts = []
        if (ends := comparison["target"]["gain_interval"]) and ends[1] < 0:
            doubts.append(
                f"The source-only model is better on the target. {_FALLBACK} If the domains differ "
                "in their mix of classes, try a lower --invariance-weight, such as 0.1."
            )
        on_sources = comparison["source_held_out"]
        if on_sources["gain"] < -_LARGEST_SOURCE_LOSS and on_sources["gain_interval"][1] < 0:
            doubts.append(
                "The adversarial training may have diverged: on the sources' held-out rows the "
                f"accuracy is {on_sources['accuracy']:.3f}, against "
                f"{on_sources['source_only_accuracy']:.3f} for the source-only model. Lower "
                f"--invariance-weight or --lr. {_FALLBACK}"
            )
        after, before = self._class_mix(adapted), self._class_mix(plain)
        doubts += [
            f"The {model} model predicts {self._spec.classes[mix.argmax()]!r} for {mix.max():.1%} "
            f"of the target rows{' (which makes any gap small)' * (len(self._spec.groups) > 1)}."
            for model, mix in (("adapted", after), ("source-only", before))
            if mix.max() >= COLLAPSED_SHARE
        ]
        if ends:
            doubts += self._mix_doubts()
        moved = int(np.abs(after - before).argmax())
        if not ends and abs(after[moved] - before[moved]) > _LARGEST_MIX_CHANGE:
            doubts.append(
                f"Adaptation moved the share of target rows predicted as "
                f"{self._spec.classes[moved]!r} from {before[moved]:.0%} to {after[moved]:.0%}. It "
                "pulls towards the sources' mix of classes, which does harm if the target's really "
                "differs. Label some target rows and evaluate both models on them, or lower "
                "--invariance-weight."
            )
        return doubts

    def _mix_doubts(self) -> list[str]:
        """For a target with labels, which show whether the method's one assumption holds."""
        truth, classes = self._truth, self._spec.classes
        sources, target = (
            np.bincount(truth.labels[rows], minlength=len(classes)) / rows.sum()
            for rows in (truth.is_source, truth.scored)
        )
        apart = int(np.abs(sources - target).argmax())
        chance = 1 / np.sqrt(truth.scored.sum())  # two standard errors of a share, at most
        if abs(sources[apart] - target[apart]) <= _LARGEST_MIX_CHANGE + chance:
            return []
        return [
            f"{classes[apart]!r} is {sources[apart]:.0%} of the sources and {target[apart]:.0%} of "
            "the target. Adaptation assumes one mix of classes, and pulls towards the sources'."
        ]

    def _class_mix(self, outcome: Outcome) -> np.ndarray:
        on_target = outcome.predicted[~self._truth.is_source]
        return np.bincount(on_target, minlength=len(self._spec.classes)) / len(on_target)
