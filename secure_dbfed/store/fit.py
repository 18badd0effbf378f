"""targets.safetensors: what a --fair run keeps in order to fit other rules."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from secure_dbfed.fairness.scoring import ScoreCounts
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.models.predictor import confusion_tables, predictor_of
from secure_dbfed.storage import Document
from secure_dbfed.store.arrays import Arrays, prefixed, read_arrays, under, write_arrays
from secure_dbfed.store.folder import RunFolder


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
        return predictor_of(spec).predict(self.logits, self.groups)

    def probabilities(self, spec: ModelSpec) -> np.ndarray:
        return predictor_of(spec).predict_proba(self.logits)

    def by_score(self, spec: ModelSpec, group_count: int = 0) -> ScoreCounts:
        scores, outcomes = self.probabilities(spec)[:, spec.positive], self.labels == spec.positive
        return ScoreCounts.exact(scores, outcomes, self.groups, group_count or len(spec.groups))

    def counts(self, spec: ModelSpec, group_count: int = 0) -> np.ndarray:
        return confusion_tables(spec, self.logits, self.labels, self.groups, group_count)


@dataclass(frozen=True)
class StoredFit:
    """Rules are fitted from `sums` alone. The test rows only judge them."""

    sums: Arrays
    test: Scored
    warnings: list[str]  # those of the run that hold for any rule

    def write(self, run: Path) -> None:
        test = {"logits": self.test.logits.numpy(), "labels": self.test.labels}
        arrays = prefixed("test", test | {"groups": self.test.groups}) | prefixed("sums", self.sums)
        write_arrays(RunFolder(run).targets, arrays, _Description(warnings=self.warnings))

    @classmethod
    def read(cls, run: Path) -> "StoredFit":
        arrays, description = read_arrays(RunFolder(run).targets, _Description)
        test = under("test", arrays)
        scored = Scored(torch.from_numpy(test["logits"]), test["labels"], test["groups"])
        return cls(under("sums", arrays), scored, description.warnings)
