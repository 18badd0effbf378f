"""The fairness target's part of a report, and what a run keeps in order to fit other rules."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.fairness.confusion import count_confusion
from secure_dbfed.fairness.findings import describe_fit
from secure_dbfed.fairness.verdict import judge, verdict_warnings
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
        section = verdict or self.test.verdict(spec, spec.vocabulary)
        fitter = fitter_of(spec, self.sums)
        section["fit"], warnings = describe_fit(fitter, spec.rule.target, self.sums[LACKING])
        return section, warnings + verdict_warnings(section)
