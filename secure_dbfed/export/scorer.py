"""A predictor and its encoding in tensor operations alone, which the ONNX exporter can follow.

`data.encoding` and `models.predictor` are the reference, and tests hold these to them.
"""

import math

import torch
from torch import Tensor, nn

from secure_dbfed.data.encoding import LARGEST_RAW, grids, width_of
from secure_dbfed.data.scalings import Scaling
from secure_dbfed.data.schema import Column
from secure_dbfed.fairness.calibration import LARGEST_LOG_ODDS, Calibration, Curve, even_odds
from secure_dbfed.fairness.rules import ROOT_SCALE, OffsetRule, ShiftRule, ThresholdRule, doubt_of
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
        low, high = (doubles([getattr(c, end) or 0 for c in columns]) for end in ("min", "max"))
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
        groups = objective_of(spec).group_scores(logits) if spec.applied_rule else None
        return scores.float(), decision_values(spec, own, groups, known).argmax(1)


def positive_threshold(
    spec: ModelSpec, groups: Tensor | None, known: Tensor | None = None
) -> Tensor | None:
    """The network's own log-odds from which a row gets the positive label.

    It is one number, or with a rule one for each row, which follows from the row's probabilities
    of the `groups` or from its `known` group alone. None where classes compete, as more than two
    do without a cut-off.
    """
    rule = spec.applied_rule
    if rule is None:
        if spec.cut_off:
            return doubles(spec.cut_off.log_odds)
        if len(spec.classes) != 2:
            return None
        return doubles(even_odds(spec.calibration, spec.positive, 2))
    assert groups is not None
    if isinstance(rule, ThresholdRule):
        return _band_threshold(rule, groups, known)
    if isinstance(rule, OffsetRule) or rule.cut_off is None:
        return None
    return doubles(rule.cut_off) - _shifts(rule, groups, known)[:, rule.positive]


def decision_values(
    spec: ModelSpec, own: Tensor, groups: Tensor | None, known: Tensor | None = None
) -> Tensor:
    """[rows, classes], from the network's `own` probabilities. A row gets the class of the highest.

    Without a rule they are logarithms. Where there is a threshold, the positive
    label leads the best other class by as much as its log-odds exceed that.
    """
    rule = spec.applied_rule
    if isinstance(rule, OffsetRule):
        assert groups is not None
        return _moved(rule, own, _membership(groups, known))
    if isinstance(rule, ShiftRule):
        assert groups is not None
        each = _calibrated(own, rule.calibration, scaled=False) if rule.calibration else own
        values = ROOT_SCALE * each.sqrt() + _shifts(rule, groups, known)
    else:
        each = _calibrated(own, spec.calibration) if spec.calibration else own
        values = (each + doubles(1e-300)).log()
    if not (rule or spec.cut_off) or (threshold := positive_threshold(spec, groups, known)) is None:
        return values
    is_positive, lead = _is(spec.positive, own.shape[1]), _log_odds(own, spec.positive) - threshold
    others = torch.where(is_positive, doubles(-1e300), values)
    # A row at the threshold is selected, which a tie between two values would leave to chance.
    lead = torch.where(lead >= 0, torch.maximum(lead, doubles(1e-9)), lead)
    return torch.where(is_positive, lead[:, None], values - others.amax(1, keepdim=True))


def doubles(values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _is(label: int, classes: int) -> Tensor:
    return torch.arange(classes) == label


def _log_odds(probabilities: Tensor, label: int) -> Tensor:
    others = (probabilities * ~_is(label, probabilities.shape[1])).sum(1)
    least = doubles(1e-300)
    log_odds = (probabilities[:, label] + least).log() - (others + least).log()
    return log_odds.clamp(-LARGEST_LOG_ODDS, LARGEST_LOG_ODDS)


def _on_curve(probabilities: Tensor, curve: Curve) -> Tensor:
    knots, values = doubles(curve.knots), doubles(curve.values)
    widths, rises = knots[1:] - knots[:-1], values[1:] - values[:-1]
    passed = (_log_odds(probabilities, curve.label)[:, None] - knots[:-1]) / widths.clamp(min=1e-9)
    return 1 / (1 + (-values[0] - (passed.clamp(0, 1) * rises).sum(1, keepdim=True)).exp())


def _calibrated(probabilities: Tensor, calibration: Calibration, *, scaled: bool = True) -> Tensor:
    each = torch.cat([_on_curve(probabilities, curve) for curve in calibration.curves], 1)
    if len(calibration.curves) > 1:
        return each / each.sum(1, keepdim=True) if scaled else each
    own = _is(calibration.curves[0].label, probabilities.shape[1])
    others = (probabilities + doubles(1e-300)) * ~own
    return torch.where(own, each, others / others.sum(1, keepdim=True) * (1 - each))


def _membership(groups: Tensor, known: Tensor | None) -> Tensor:
    if known is None:
        return groups
    true = (known[:, None] == torch.arange(groups.shape[1])).double()
    return torch.where(known[:, None] < 0, groups, true)


def _shifts(rule: ShiftRule, groups: Tensor, known: Tensor | None) -> Tensor:
    membership = _membership(groups, known)
    shifts = membership @ doubles(rule.shifts)
    return shifts + (membership * doubt_of(groups)) @ doubles(rule.bends) if rule.bends else shifts


def _band_threshold(rule: ThresholdRule, groups: Tensor, known: Tensor | None) -> Tensor:
    count = groups.shape[1]
    levels, group = len(rule.thresholds) // count, groups.argmax(1) if known is None else known
    most_doubt = doubles(1 - 1 / count if known is None else 1.0)
    doubt = (1 - groups.gather(1, group[:, None])[:, 0]).clamp(min=0) / most_doubt
    level = ((1 - doubt.sqrt()) * levels).long().clamp(0, levels - 1)
    beyond = LARGEST_LOG_ODDS + 1  # the task score is at half the log-odds, and never 0 or 1
    log_odds = [
        2 * math.log(t / (1 - t)) if 0 < t < 1 else (2 * t - 1) * beyond for t in rule.thresholds
    ]
    return doubles(log_odds)[group * levels + level]


def _moved(rule: OffsetRule, classes: Tensor, membership: Tensor) -> Tensor:
    stakes, moved = (1.0, classes, 1 - classes), classes
    for rate, offsets in zip(rule.target.rates, rule.offsets, strict=True):
        moved = moved + stakes[rate] * (membership @ doubles(offsets))
    return moved
