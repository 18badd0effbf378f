"""targets.safetensors: what a --fair run keeps in order to make a run for each of its targets."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from secure_dbfed.data.examples import Ownership
from secure_dbfed.fairness.cell_sizes import cell_sizes
from secure_dbfed.fairness.confusion import Margins
from secure_dbfed.fairness.findings import FittedRules
from secure_dbfed.fairness.person_bootstrap import resampled_margins
from secure_dbfed.fairness.scoring import ScoreCounts
from secure_dbfed.fairness.sections import (
    CellSizes,
)
from secure_dbfed.migrations.runs import FIT
from secure_dbfed.models.predictor import confusion_tables, predictor_of
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.notices import Notice
from secure_dbfed.storage import Document
from secure_dbfed.store.arrays import Arrays, prefixed, read_arrays, under, write_arrays
from secure_dbfed.store.folder import RunFolder


class _Description(Document):
    upgrades = FIT

    format_version: int = 4
    rules: FittedRules = FittedRules()
    warnings: list[Notice]
    sites: tuple[str, ...] = ()
    own_test_rows: bool = False
    tables: tuple[str, ...] = ()


@dataclass(frozen=True)
class Scored:
    """Labelled rows, and the network's outputs for them."""

    logits: torch.Tensor
    labels: np.ndarray
    groups: np.ndarray
    rule_groups: np.ndarray | None = None  # for a rule to read, if `groups` are not the model's
    people: np.ndarray | None = None

    def predictions(self, spec: ModelSpec) -> np.ndarray:
        groups = self.groups if self.rule_groups is None else self.rule_groups
        return predictor_of(spec).predict(self.logits, groups)

    def probabilities(self, spec: ModelSpec) -> np.ndarray:
        return predictor_of(spec).predict_proba(self.logits)

    def by_score(self, spec: ModelSpec, group_count: int = 0) -> ScoreCounts:
        scores, outcomes = self.probabilities(spec)[:, spec.positive], self.labels == spec.positive
        return ScoreCounts.exact(
            scores, outcomes, self.groups, group_count or len(spec.groups), self.people
        )

    def by_person(self, spec: ModelSpec, group_count: int = 0) -> Margins | None:
        """Resamples of the people, where it is known whose each row is."""
        if self.people is None:
            return None
        shape = group_count or len(spec.groups), len(spec.classes)
        return resampled_margins(
            self.people, self.groups, self.labels, self.predictions(spec), shape
        )

    def cell_sizes(self, spec: ModelSpec, group_count: int = 0) -> CellSizes | None:
        if self.people is None:
            return None
        rows = self.people, self.groups, self.labels, self.predictions(spec)
        return cell_sizes(
            *rows, group_count=group_count or len(spec.groups), positive=spec.positive
        )

    def as_last_group(self, group_count: int) -> "Scored":
        """With the rows that have no group as one more. A rule still reads what it did."""
        read = self.groups if self.rule_groups is None else self.rule_groups
        return replace(self, groups=self.groups % (group_count + 1), rule_groups=read)

    def one_row_each(self) -> np.ndarray:
        """Counts of these rows never overstate the people in a cell."""
        if self.people is None:
            return np.arange(len(self.labels))
        return np.unique(self.people, return_index=True)[1]

    def counts(self, spec: ModelSpec, group_count: int = 0) -> np.ndarray:
        rows = self.logits, self.labels, self.groups
        return confusion_tables(spec, *rows, group_count, self.rule_groups)


@dataclass(frozen=True)
class StoredFit:
    """The rules were fitted to the training rows. The test rows only judge them."""

    rules: FittedRules
    test: Scored
    owners: Ownership
    warnings: list[Notice]  # those of the run that hold for any rule
    counts: Arrays = field(default_factory=dict)  # the noised ones of protected test rows
    tables: tuple[str, ...] = ()  # the target that each table of those was counted for

    def write(self, run: Path) -> None:
        test = {"logits": self.test.logits.numpy(), "labels": self.test.labels}
        test |= {"groups": self.test.groups, "sites": self.owners.codes}
        if self.test.people is not None:
            test["people"] = self.test.people
        description = _Description(
            rules=self.rules,
            warnings=self.warnings,
            sites=tuple(self.owners.sites),
            own_test_rows=self.owners.known,
            tables=self.tables,
        )
        write_arrays(
            RunFolder(run).targets,
            prefixed("test", test) | prefixed("counts", self.counts),
            description,
        )

    @classmethod
    def read(cls, run: Path) -> "StoredFit":
        arrays, description = read_arrays(RunFolder(run).targets, _Description)
        test = under("test", arrays)
        scored = Scored(
            torch.from_numpy(test["logits"]),
            test["labels"],
            test["groups"],
            people=test.get("people"),
        )
        owners = Ownership(description.sites, test["sites"], description.own_test_rows)
        rules, counts = description.rules, under("counts", arrays)
        return cls(rules, scored, owners, description.warnings, counts, description.tables)
