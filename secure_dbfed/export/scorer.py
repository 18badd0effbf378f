"""A predictor and its encoding in tensor operations alone, which the ONNX exporter can follow.

`data.encoding` and `models.predictor` are the reference, and tests hold these to them.
"""

import torch
from torch import Tensor, nn

from secure_dbfed.data.encoding import LARGEST_RAW, grids, width_of
from secure_dbfed.data.scalings import Scaling
from secure_dbfed.data.schema import Column
from secure_dbfed.fairness.calibration import LARGEST_LOG_ODDS, Calibration, Curve
from secure_dbfed.fairness.rules import OffsetRule, ThresholdRule
from secure_dbfed.models.objective import objective_of
from secure_dbfed.models.spec import ModelSpec


class Encoder(nn.Module):
    """From cells [rows, columns]: a number or NaN, or a category's slot."""

    def __init__(self, columns: list[Column], scaling: Scaling | None) -> None:
        super().__init__()
        self._columns, self._scaling = columns, scaling

    def forward(self, cells: Tensor) -> Tensor:
        """Each input looks up its own column, so the graph does not grow with their number."""
        columns, scaling = self._columns, self._scaling
        is_number = torch.tensor([column.is_quantity for column in columns])
        low, high = (_doubles([getattr(c, end) or 0 for c in columns]) for end in ("min", "max"))
        span, absent = torch.where(is_number, high - low, 1), cells.isnan()
        above = torch.minimum((cells.nan_to_num() - low).clamp(min=0), span)
        logarithmic = torch.tensor([column.scale == "log" for column in columns])
        unit = torch.where(logarithmic, (1 + above).log() / (1 + span).log(), above / span)
        places = [(i, *slot) for i, c in enumerate(columns) for slot in _slots(c, scaling)]
        owner, kind, place, steps = (torch.tensor(part) for part in zip(*places, strict=True))
        value = _scaled(cells, unit, is_number, scaling) if scaling else ~absent * (2 * unit - 1)
        bumps = (1 - (unit[:, owner] * steps - place).abs()).clamp(min=0) * ~absent[:, owner]
        inputs = (kind == _CATEGORY) * (cells[:, owner] == place).double()
        inputs = inputs + (kind == _MISSING) * absent[:, owner].double()
        return (inputs + (kind == _VALUE) * value[:, owner] + (kind == _BUMP) * bumps).float()


_CATEGORY, _MISSING, _VALUE, _BUMP = range(4)


def _slots(column: Column, scaling: Scaling | None) -> list[tuple[int, int, int]]:
    """For each of a column's inputs: its kind, its place, and the steps between its knots."""
    if not column.is_quantity:
        return [(_CATEGORY, slot, 0) for slot in range(width_of(column))]
    if scaling:
        return [(_VALUE, 0, 0)]
    bumps = [(_BUMP, place, knots - 1) for knots in grids(column) for place in range(knots)]
    return [(_MISSING, 0, 0), (_VALUE, 0, 0), *bumps]


def _scaled(cells: Tensor, unit: Tensor, is_number: Tensor, scaling: Scaling) -> Tensor:
    if scaling == "bounds":
        return torch.where(cells.isnan(), 0.5, unit)
    values = cells.nan_to_num() * is_number
    if scaling != "unit-length":
        values = values.sign() * (1 + values.abs()).log()
    values = values.clamp(-LARGEST_RAW, LARGEST_RAW)
    if scaling == "log":
        return values
    lengths = (values * values).sum(1, keepdim=True).sqrt()
    return values / torch.where(lengths > 0, lengths, 1)


class Scorer(nn.Module):
    """From rows, and their true groups if the rule reads them, to scores and class numbers."""

    def __init__(self, spec: ModelSpec, network: nn.Module) -> None:
        super().__init__()
        self._spec, self.network = spec, network

    def forward(self, rows: Tensor, known: Tensor | None = None) -> tuple[Tensor, Tensor]:
        spec, logits = self._spec, self.network(rows).double()
        own = objective_of(spec).scores(logits)
        scores = _calibrated(own, spec.calibration) if spec.calibration else own
        chosen = scores
        if isinstance(spec.rule, ThresholdRule):
            selected = _above_threshold(
                spec.rule, own, objective_of(spec).group_scores(logits), known
            )
            chosen = _with_decision(scores, spec.positive, selected)
        elif spec.rule:
            chosen = _moved(spec.rule, own, objective_of(spec).group_scores(logits), known)
        elif spec.cut_off:
            selected = _log_odds(own, spec.positive) >= _doubles(spec.cut_off.log_odds)
            chosen = _with_decision(scores, spec.positive, selected)
        return scores.float(), chosen.argmax(1)


def _doubles(values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _is(label: int, classes: int) -> Tensor:
    return torch.arange(classes) == label


def _log_odds(probabilities: Tensor, label: int) -> Tensor:
    others = (probabilities * ~_is(label, probabilities.shape[1])).sum(1)
    least = _doubles(1e-300)
    log_odds = (probabilities[:, label] + least).log() - (others + least).log()
    return log_odds.clamp(-LARGEST_LOG_ODDS, LARGEST_LOG_ODDS)


def _on_curve(probabilities: Tensor, curve: Curve) -> Tensor:
    knots, values = _doubles(curve.knots), _doubles(curve.values)
    widths, rises = knots[1:] - knots[:-1], values[1:] - values[:-1]
    passed = (_log_odds(probabilities, curve.label)[:, None] - knots[:-1]) / widths.clamp(min=1e-9)
    return 1 / (1 + (-values[0] - (passed.clamp(0, 1) * rises).sum(1, keepdim=True)).exp())


def _calibrated(probabilities: Tensor, calibration: Calibration) -> Tensor:
    each = torch.cat([_on_curve(probabilities, curve) for curve in calibration.curves], 1)
    if len(calibration.curves) > 1:
        return each / each.sum(1, keepdim=True)
    own = _is(calibration.curves[0].label, probabilities.shape[1])
    others = (probabilities + _doubles(1e-300)) * ~own
    return torch.where(own, each, others / others.sum(1, keepdim=True) * (1 - each))


def _with_decision(scores: Tensor, positive: int, selected: Tensor) -> Tensor:
    return torch.where(_is(positive, scores.shape[1]), 3 * selected.double()[:, None] - 1, scores)


def _above_threshold(
    rule: ThresholdRule, classes: Tensor, groups: Tensor, known: Tensor | None
) -> Tensor:
    count = groups.shape[1]
    levels, group = len(rule.thresholds) // count, groups.argmax(1) if known is None else known
    most_doubt = _doubles(1 - 1 / count if known is None else 1.0)
    doubt = (1 - groups.gather(1, group[:, None])[:, 0]).clamp(min=0) / most_doubt
    level = ((1 - doubt.sqrt()) * levels).long().clamp(0, levels - 1)
    roots, edge = classes.sqrt(), _doubles(1e-9)
    task = torch.maximum(torch.minimum(roots[:, rule.positive] / roots.sum(1), 1 - edge), edge)
    return task >= _doubles(rule.thresholds)[group * levels + level]


def _moved(rule: OffsetRule, classes: Tensor, groups: Tensor, known: Tensor | None) -> Tensor:
    if known is not None:
        groups = (known[:, None] == torch.arange(groups.shape[1])).double()
    stakes, moved = (1.0, classes, 1 - classes), classes
    for rate, offsets in zip(rule.target.rates, rule.offsets, strict=True):
        moved = moved + stakes[rate] * (groups @ _doubles(offsets))
    return moved
