"""The fairness target's part of a report, and what a run keeps in order to fit other rules."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from secure_dbfed.errors import listing
from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.fairness.confusion import count_confusion
from secure_dbfed.fairness.fitting import Fit
from secure_dbfed.fairness.verdict import judge, verdict_warnings, widest
from secure_dbfed.methods.fair import LACKING, fitter_of
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.runs.arrays import Arrays, prefixed, read_arrays, under, write_arrays
from secure_dbfed.storage import Document

_FILE = "targets.safetensors"


class _Description(Document):
    format_version: int = 1
    warnings: list[str]


@dataclass(frozen=True)
class Scored:
    """Labelled rows, and the network's outputs for them."""

    logits: torch.Tensor
    labels: np.ndarray
    groups: np.ndarray

    def predictions(self, spec: ModelSpec) -> np.ndarray:
        return spec.decide(self.logits, self.groups)

    def counts(self, spec: ModelSpec, names: Vocabulary) -> np.ndarray:
        return count_confusion(self.groups, self.labels, self.predictions(spec), names.shape)

    def verdict(self, spec: ModelSpec, names: Vocabulary) -> dict[str, Any]:
        before = self.counts(spec.model_copy(update={"rule": None}), names)
        return verdict_of(spec, before, self.counts(spec, names), names)


def verdict_of(
    spec: ModelSpec, before: np.ndarray, after: np.ndarray, names: Vocabulary, noise: float = 0.0
) -> dict[str, Any]:
    assert spec.rule is not None
    return judge(spec.rule.target, before, after, names, noise) | {"known_group": spec.known_group}


@dataclass(frozen=True)
class Kept:
    """Rules are fitted from `sums` alone. The test rows only judge them."""

    sums: Arrays
    test: Scored
    warnings: list[str]  # those of the run that hold for any rule

    def write(self, run: Path) -> None:
        test = {"logits": self.test.logits.numpy(), "labels": self.test.labels}
        arrays = prefixed("test", test | {"groups": self.test.groups}) | prefixed("sums", self.sums)
        write_arrays(run / _FILE, arrays, _Description(warnings=self.warnings))

    @classmethod
    def read(cls, run: Path) -> "Kept":
        arrays, description = read_arrays(run / _FILE, _Description)
        test = under("test", arrays)
        scored = Scored(torch.from_numpy(test["logits"]), test["labels"], test["groups"])
        return cls(under("sums", arrays), scored, description.warnings)

    def section(
        self, spec: ModelSpec, verdict: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], list[str]]:
        """`fair_target` in report.json, and its warnings. Without a `verdict`, `test` gives it."""
        assert spec.rule is not None
        names, fit = spec.vocabulary, fitter_of(spec, self.sums).fit(spec.rule.target)
        apart = widest(fit.rates, names)
        section = verdict or self.test.verdict(spec, names)
        section["fit"] = {
            "aimed_gap": fit.aimed_gap,
            "training_gap": apart["gap"] if apart else None,
            "groups_left_out": _groups(np.isnan(fit.rates), names),
        }
        warnings = _fit_warnings(fit, names, self.sums[LACKING])
        return section, warnings + verdict_warnings(section)


def _groups(marked: np.ndarray, names: Vocabulary) -> list[str]:
    return [names.groups[group] for group in np.flatnonzero(marked.any((0, 2))).tolist()]


def _fit_warnings(fit: Fit, names: Vocabulary, lacking: np.ndarray) -> list[str]:
    warnings, max_gap = [], fit.rule.max_gap
    if left_out := _groups(np.isnan(fit.rates), names):
        warnings.append(
            f"The groups {listing(left_out)} have too few training rows, in all or in a class, to "
            "tell from the noise. The fairness rule leaves those rates out, and does not hold "
            "them to the target. Merge groups or classes, or raise --dp-epsilon."
        )
    if unsure := _groups(fit.errors > max_gap, names):
        warnings.append(
            f"The groups {listing(unsure)} are too small for a gap of {max_gap:g}: sampling and "
            f"noise leave their rates uncertain by up to {np.nanmax(fit.errors):.3f}. The rule is "
            "the best that their counts allow."
        )
    if (apart := widest(fit.rates, names)) and apart["gap"] > max_gap + 1e-4:
        warnings.append(
            f"No rule was found that meets the target on the training rows. The best leaves a gap "
            f"of about {apart['gap']:.3f} between the groups {listing(apart['groups'])}."
        )
    if absent := [name for name, clients in zip(names.groups, lacking, strict=True) if clients]:
        warnings.append(
            f"Some clients have no training rows of the groups {listing(absent)}, or too few to "
            "tell from the noise. The target is for all clients' rows together, not for each one's."
        )
    return warnings
