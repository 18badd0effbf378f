"""What a report and effects.csv say of an additive model's curves."""

import numpy as np

from secure_dbfed.data.calendars import date_of
from secure_dbfed.data.schema import Column
from secure_dbfed.models.curves import BASELINE, Curve
from secure_dbfed.parts import OTHER, SMALLEST_SHOWN
from secure_dbfed.results.outcome import Outcome
from secure_dbfed.stages.additive.effects import FittedCurve, fitted_curves
from secure_dbfed.stages.additive.steps import averaged_steps
from secure_dbfed.stages.additive.trainer import AdditiveTrainer
from secure_dbfed.storage import to_csv, write_atomically
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.report import ColumnEffects, Effect, Effects, RunReport

MISSING = "(missing)"
_Z = 1.96
_CLEAR = 3.5  # deviations of noise, for a value to count as one that rows have


def effects_of(outcome: Outcome) -> Effects | None:
    trainer, state, schema = outcome.learner.trainer, outcome.state, outcome.dataset.schema
    if not (isinstance(trainer, AdditiveTrainer) and schema):
        return None
    trainer.tell(state.spec, state.sums)
    # Under DP the steps count people. Without it they count rows, which may repeat each other.
    repeats = 1.0 if outcome.ledgers else state.people.design_effect
    # An early stop keeps the weights of one step, and forfeited rounds are missing from the mean.
    best = outcome.trained.stopping and outcome.trained.stopping.best_round
    averaged = 1 if best and best < outcome.trained.rounds else averaged_steps(state.sums)
    baseline, fitted = fitted_curves(state.spec, state.weights, trainer.steps, repeats, averaged)
    geometry = trainer.steps.geometry
    least = max(SMALLEST_SHOWN * repeats, _CLEAR * geometry.count_noise) / geometry.rows
    columns = [
        _column(schema.column(curve.column), curve, own, least)
        for curve, own in zip(state.spec.curves, fitted, strict=True)
    ]
    for column, curve in zip(columns, state.spec.curves, strict=True):
        column.monotone = curve.monotone
    return Effects(baseline=round(baseline, 6), columns=columns)


def write_effects(folder: RunFolder, report: RunReport) -> None:
    if not (effects := report.effects):
        return
    lines = (
        [column.name, point.value, point.effect, point.low, point.high]
        for column in effects.columns
        for point in column.points
    )
    first = [BASELINE, "", effects.baseline, "", ""]
    header = ["column", "value", "effect", "low", "high"]
    write_atomically(folder.effects, to_csv(header, [first, *lines]))


def _column(column: Column, shape: Curve, curve: FittedCurve, least: float) -> ColumnEffects:
    shares = np.array(shape.shares)
    effects, variances = curve.effects, curve.covariance.diagonal()
    reach, usual = _Z * np.sqrt(variances.clip(0)), int(shares.argmax())
    values = [OTHER, *(column.categories or ())]
    names = [MISSING, *(_knots(column, len(effects) - 1) if column.is_quantity else values)]
    is_common = shares >= least
    if column.is_quantity:  # a curve is drawn between the rarest ends
        below, above = shares[1:].cumsum(), shares[:0:-1].cumsum()[::-1]
        is_common[1:] = np.minimum(below, above) >= max(least, 0.002)
    figures = np.stack([effects, effects - reach, effects + reach], 1).round(6).tolist()
    points = [
        Effect(value=name, effect=effect, low=low, high=high, is_common=common)
        for name, (effect, low, high), common in zip(names, figures, is_common, strict=True)
    ]
    if not column.is_quantity:
        apart = _Z * np.sqrt((variances + variances[usual] - 2 * curve.covariance[usual]).clip(0))
        ratios = np.exp((effects - effects[usual])[:, None] + apart[:, None] * [0, -1, 1])
        for point, (ratio, *ends) in zip(points, ratios.round(4).tolist(), strict=True):
            point.odds_ratio, point.odds_ratio_interval = ratio, ends
    return ColumnEffects(
        name=column.name,
        type=column.type,
        scale=column.scale,
        spread=round(_spread(shape, effects, shares, is_common), 4),
        reference=None if column.is_quantity else names[usual],
        points=points,
    )


def _spread(curve: Curve, effects: np.ndarray, shares: np.ndarray, is_common: np.ndarray) -> float:
    """The deviation of the effect over the rows, without those that noise feigns at far ends."""
    if curve.kind == "number" and is_common[1:].any():
        shares = shares * is_common / (shares @ is_common)
    variance = shares @ (effects - shares @ effects) ** 2
    if curve.kind == "number":
        # A row counts at the knots on both sides of it, which lie further out than it does.
        left, right = shares[1:-1], shares[2:]
        rows = (left + right) * (left * right > 0)
        between = shares[1:].sum() * rows @ np.diff(effects[1:]) ** 2 / 6 / max(rows.sum(), 1e-9)
        variance = max(variance - between, variance / 3)
    return float(np.sqrt(variance))


def _knots(column: Column, count: int) -> list[float] | list[str]:
    assert column.min is not None and column.max is not None
    unit, span = np.linspace(0, 1, count), column.max - column.min
    values = column.min + (
        np.expm1(unit * np.log1p(span)) if column.scale == "log" else unit * span
    )
    if column.type == "date":
        return [str(date_of(round(value))) for value in values]
    return [float(f"{value:.9g}") for value in values]
