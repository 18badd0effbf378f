"""One of a run's models, ready for new rows: the shared one, or a client's own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from secure_dbfed.fairness.rules import Scores
from secure_dbfed.inference.new_rows import Reading, RowReader, Unlabelled
from secure_dbfed.models.predictor import predictor_of
from secure_dbfed.models.spec import ModelSpec


@dataclass(frozen=True)
class Predictions:
    """Each of its arrays has one entry for every record of the input."""

    spec: ModelSpec
    rows: Unlabelled
    scores: Scores

    def labels(self) -> np.ndarray:
        decided = predictor_of(self.spec).decide(self.scores)
        return self.rows.in_order(self.spec.labels.take(decided), None)

    def probabilities(self) -> np.ndarray:
        return self.rows.in_order(predictor_of(self.spec).probabilities(self.scores), np.nan)


@dataclass(frozen=True, eq=False)
class ModelInUse:
    spec: ModelSpec = field(repr=False)
    network: nn.Sequential = field(repr=False)
    reader: RowReader = field(repr=False)
    client: str | None = None

    @property
    def is_personalized(self) -> bool:
        return self.client is not None and not self.spec.clients

    def apply(
        self, data: Any, reading: Reading, *, decide: bool = True, keep: Sequence[str] = ()
    ) -> Predictions:
        """Only to `decide` may a rule need each row's group."""
        with_groups = decide and self.spec.needs_groups
        rows = self.reader.unlabelled(data, reading, with_groups=with_groups, keep=keep)
        scores = predictor_of(self.spec, self.network).scores(rows.inputs, rows.groups)
        return Predictions(self.spec, rows, scores)
