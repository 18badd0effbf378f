"""Permutation importance: how much worse the model does when one column is shuffled."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from secure_dbfed.data.examples import Inputs
from secure_dbfed.fairness.assessment import number
from secure_dbfed.fairness.scoring import auc_of
from secure_dbfed.inference.new_rows import Labelled
from secure_dbfed.models.predictor import predictor_of
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.progress import track
from secure_dbfed.store.report import Importance

REPEATS = 5


@dataclass(frozen=True)
class _Shuffled:
    """Rows in which one column's inputs are another row's. No table is read or encoded again."""

    inputs: Inputs
    column: slice
    order: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs.shape

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, rows: Tensor) -> Tensor:
        batch = self.inputs.take(rows)
        batch[:, self.column] = self.inputs.take(self.order[rows])[:, self.column]
        return batch


def importance_of(
    spec: ModelSpec, network: nn.Module, rows: Labelled, columns: Mapping[str, slice]
) -> list[Importance]:
    """The columns, with the most important first. `columns` are their places among the inputs."""
    predictor, examples = predictor_of(spec, network), rows.examples
    groups = examples.groups if rows.rule_groups is None else rows.rule_groups

    def quality(inputs: Inputs | _Shuffled) -> np.ndarray:
        scores = predictor.scores(inputs, groups)
        positive = predictor.probabilities(scores)[:, spec.positive]
        auc = auc_of(positive, examples.labels == spec.positive)
        return np.array([auc, np.mean(predictor.decide(scores) == examples.labels)], float)

    generator, whole = np.random.default_rng(0), quality(examples.inputs)
    orders = [torch.from_numpy(generator.permutation(len(examples))) for _ in range(REPEATS)]
    entries = []
    for name in track(list(columns), "Shuffling columns"):
        drops = [whole - quality(_Shuffled(examples.inputs, columns[name], o)) for o in orders]
        (auc, accuracy), deviations = np.mean(drops, 0), np.std(drops, 0, ddof=1)
        entries.append(
            Importance(
                column=name,
                auc_drop=number(auc),
                auc_drop_deviation=number(deviations[0]),
                accuracy_drop=number(accuracy),
                accuracy_drop_deviation=number(deviations[1]),
            )
        )
    # Accuracy hardly moves for a rare outcome, and the AUC speaks for one class of many.
    by_auc = len(spec.classes) == 2 and not np.isnan(whole[0])
    return sorted(entries, key=lambda one: -((one.auc_drop if by_auc else one.accuracy_drop) or 0))
