"""What may be asked of a site's rows. Each query states how far one row can move its answer.

A query is a description. Functions in it are given weights, or are traced on a made-up row, so no
code of a method ever sees a real one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from secure_dbfed.core.units import rows_of_person
from secure_dbfed.data.examples import Examples, Inputs
from secure_dbfed.errors import InputError
from secure_dbfed.fairness.calibration import log_odds_of
from secure_dbfed.fairness.confusion import Axis, count_cells
from secure_dbfed.models.spec import Weights

if TYPE_CHECKING:
    from torch import Tensor

    from secure_dbfed.core.column_sums import CellCounts, CellMoments
    from secure_dbfed.core.outer_sums import OuterSum
    from secure_dbfed.core.rows import Rows
    from secure_dbfed.fairness.assessment import Vocabulary
    from secure_dbfed.models.predictor import Predictor

    Penalty = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], Tensor]


class Model(Protocol):
    """The shared model as it stands. ε relies on it to treat each row by itself."""

    @property
    def names(self) -> Vocabulary: ...

    @property
    def version(self) -> int:
        """It changes with the weights."""

    @property
    def sends_gradients(self) -> bool:
        """Whether an update is one step's gradient, with nothing done to it but scaling."""

    def outputs(self, inputs: Inputs) -> Any:
        """An array with a line for each row."""

    def predictor(self, *, with_rule: bool = True) -> Predictor:
        """Of those outputs."""

    def update(self, query: Train, rows: Rows, round_: int, site: int) -> Weights:
        """What one round of training on these rows changes."""


@dataclass(frozen=True)
class Sample:
    """The rows that go into one answer."""

    rows: Examples
    weights: np.ndarray | None  # unless each row counts in full
    outputs: Callable[[], Any]  # the model's; called only if needed


@dataclass(frozen=True, kw_only=True)
class Train:
    """One round of training. The answer is the change in the weights, times `share`.

    With one summed step a round, it is the negative gradient instead. The sites turn the total of
    those into a change in the weights before the method absorbs it.

    `start` defaults to the shared weights, and `share` to the site's share of all rows. The shares
    of a round must add up to 1. `loss(logits, label)` replaces one row's cross-entropy, and takes
    the label as a one-hot vector. `cell_weights[group, label]` scale each row's loss before it is
    clipped, and `cell_offsets[group, class]` are added to its logits. A row without a group gets
    neither. `penalty(weights, start)` is added to every step's loss, and costs no privacy. `terms`
    are for a network that outputs losses of its own after the logits: the first weighs a row's
    usual loss, and the others weigh those.
    """

    start: Weights | None = None
    share: float | None = None
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    cell_weights: np.ndarray | None = None
    cell_offsets: np.ndarray | None = None
    penalty: Penalty | None = None
    terms: np.ndarray | None = None


@dataclass(frozen=True)
class Histogram:
    """Counts of training rows, with one axis for each entry of `by`.

    The axes are "group", "label", "prediction" (the shared model's) and "correct". "group" leaves
    out the rows without one, and "group-or-none" has a last cell for them. `name` is one of the
    method's `side_releases`. `index` numbers its releases, by default with the round: under DP,
    asking again with the same name and index repeats the first answer at no cost.
    The rows of one person then weigh at most `rows_each` together, which multiplies the noise.
    """

    name: str
    by: Sequence[Axis]
    _: KW_ONLY
    index: int | None = None
    rows_each: int = 1

    @property
    def sensitivity(self) -> float:
        """A row falls in one cell at most, which depends on no other person's rows."""
        if type(self.rows_each) is not int or self.rows_each < 1:
            raise InputError(f"The rows_each of {self.name!r} must be a whole number from 1 up.")
        return float(self.rows_each)

    def total(self, sample: Sample, model: Model) -> np.ndarray:
        if isinstance(self.by, str) or not self.by:
            raise InputError("A histogram needs a list of axes, as in by=['group', 'label'].")
        labels, groups = sample.rows.labels, sample.rows.groups
        (group_count, classes), predictor = model.names.shape, model.predictor()
        scores = cache(lambda: predictor.scores(sample.outputs(), groups))

        def binned(values: np.ndarray, edges: np.ndarray) -> tuple[int, np.ndarray]:
            return len(edges) + 1, np.digitize(values, np.sort(np.array(edges, float)))

        def size_and_codes(axis: Axis) -> tuple[int, np.ndarray]:
            match axis:
                case "group":
                    return group_count, groups
                case "group-or-none":
                    return group_count + 1, groups % (group_count + 1)
                case "label":
                    return classes, labels
                case "prediction":
                    return classes, predictor.decide(scores())
                case "unruled":
                    return classes, model.predictor(with_rule=False).decide(scores())
                case "correct":
                    return 2, predictor.decide(scores()) == labels
                case "unruled-correct":
                    return 2, model.predictor(with_rule=False).decide(scores()) == labels
                case ("own-slice", priors):
                    own = predictor.own_scores(sample.outputs(), groups, priors)
                    return classes, predictor.decide(own)
                case ("label", int(label)):
                    return 2, labels == int(label)
                case ("log-odds", int(label), edges):
                    return binned(log_odds_of(scores().classes, int(label)), edges)
                case ("probability", int(label), edges):
                    return binned(predictor.probabilities(scores())[:, int(label)], edges)
                case ("rows-of-person", edges) if sample.rows.people is not None:
                    return binned(rows_of_person(sample.rows.people), np.asarray(edges))
            raise InputError(
                f"A histogram has no axis {axis!r}. Use 'group', 'label', 'prediction' or "
                "'correct'."
            )

        shape, codes = zip(*map(size_and_codes, self.by), strict=True)
        kept = groups >= 0 if "group" in self.by else slice(None)
        weights = None if sample.weights is None else sample.weights[kept]
        return count_cells(shape, *(one[kept] for one in codes), weights=weights)


@dataclass(frozen=True)
class ClippedSum:
    """The sum over training rows of `function(inputs, label, group, probabilities)`.

    The function gets one row, with its label and group as one-hot vectors and the shared model's
    class probabilities. A row without a group has zeros for it. Each row's result is cut to the
    length `norm`. `name` and `index` are as for a `Histogram`. With `reads_outputs`, the network's
    outputs replace the probabilities.
    """

    name: str
    function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    norm: float
    _: KW_ONLY
    index: int | None = None
    reads_outputs: bool = False

    @property
    def sensitivity(self) -> float:
        """A row's result depends on that row alone, and is cut to this length."""
        return positive_norm(self.name, self.norm)

    def total(self, sample: Sample, model: Model) -> np.ndarray:
        import torch  # a model that asks only for histograms runs without it
        from torch.nn.functional import one_hot

        from secure_dbfed.core.per_row import per_row
        from secure_dbfed.models.inference import rows_at_once

        norm, rows, (groups, classes) = self.sensitivity, sample.rows, model.names.shape
        last = sample.outputs()
        last = last if self.reads_outputs else model.predictor().predict_proba(last)
        columns = (
            one_hot(torch.from_numpy(rows.labels), classes).float(),
            (torch.from_numpy(rows.groups)[:, None] == torch.arange(groups)).float(),
            torch.as_tensor(last).float(),
        )
        shapes = rows.inputs.shape, (classes,), (groups,), last.shape[1:]
        function, sums = per_row(self.function, *map(torch.zeros, shapes)), []
        if not len(rows):  # a site may hold no row, and must answer like any other
            return np.zeros(function(*(torch.zeros(1, *one) for one in shapes)).shape[1:])
        weights = torch.from_numpy(np.ones(len(rows)) if sample.weights is None else sample.weights)
        for batch in torch.arange(len(rows)).split(rows_at_once(rows.inputs)):
            found = function(rows.inputs.take(batch).cpu(), *(one[batch] for one in columns))
            flat = found.detach().float().nan_to_num(0, 0, 0).double().reshape(len(batch), -1)
            factors = weights[batch] * norm / flat.norm(dim=1).clamp(min=norm)
            sums.append((factors @ flat).reshape(found.shape[1:]))
        return np.asarray(torch.stack(sums).sum(0).numpy())


def for_each_cell(name: str, values: np.ndarray, cells: tuple[int, ...]) -> np.ndarray:
    """A plain copy, since indexing an object of the caller's would show it the rows.

    Too small a table would fail only at a site with a row beyond it, and so reveal that row.
    """
    if (table := np.array(values, float)).shape != cells:
        raise InputError(f"The {name} need the shape {cells}, not {table.shape}.")
    return table


def positive_norm(name: str, norm: float) -> float:
    if not 0 < (norm := float(norm)) < math.inf:
        raise InputError(f"The norm of {name!r} must be positive, not {norm}.")
    return norm


Sum: TypeAlias = "Histogram | ClippedSum | OuterSum | CellCounts | CellMoments"
Query: TypeAlias = "Train | Sum"
