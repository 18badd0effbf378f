"""One of a run's models, ready for new rows: the shared one, or a client's own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from secure_dbfed.data.examples import Inputs
from secure_dbfed.errors import InputError
from secure_dbfed.fairness.rules import Scores
from secure_dbfed.inference.new_rows import Reading, RowReader, Unlabelled
from secure_dbfed.models.curves import BASELINE, contrast_of
from secure_dbfed.models.inference import rows_at_once
from secure_dbfed.models.predictor import predictor_of
from secure_dbfed.models.spec import ModelSpec

if TYPE_CHECKING:
    from secure_dbfed.export.reasons import Reasons

_MOST_REASONS = 100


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

    def explainer(self, count: int) -> "Reasons":
        from secure_dbfed.export.reasons import Reasons  # slow to import

        if type(count) is not int or not 1 <= count <= _MOST_REASONS:
            raise InputError(f"Ask for 1 to {_MOST_REASONS} reasons, not {count!r}.")
        return Reasons(self.spec, self.network, count, " and ".join(self.reader.attributes()))

    def reasons(self, rows: Unlabelled, explainer: "Reasons") -> np.ndarray:
        """[records, reasons]: names of columns with the strongest first, and None beyond those."""
        known = rows.groups if self.spec.needs_groups else None
        places = _in_batches(explainer, rows.inputs, known)
        return rows.in_order(np.array([*explainer.names[:-1], None], object)[places], None)

    def effects(self, rows: Unlabelled) -> dict[str, np.ndarray]:
        from secure_dbfed.export.reasons import RowEffects

        spec, by_output = self.spec, RowEffects(self.spec, self.network)
        contrast = contrast_of(len(spec.classes), spec.positive, spec.group_outputs)
        found = _in_batches(by_output, rows.inputs) @ contrast
        each = {curve.column: own for curve, own in zip(spec.curves, found.T, strict=True)}
        return {BASELINE: np.full(len(found), by_output.baseline.numpy() @ contrast), **each}


def _in_batches(module: nn.Module, inputs: Inputs, known: np.ndarray | None = None) -> np.ndarray:
    found = []
    for batch in torch.arange(len(inputs)).split(rows_at_once(inputs)):
        groups = () if known is None else (torch.from_numpy(known)[batch],)
        found.append(module(inputs.take(batch), *groups).numpy())
    return np.concatenate(found)
