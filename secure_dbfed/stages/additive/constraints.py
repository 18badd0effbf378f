"""What an additive model's weights are held to."""

import numpy as np

from secure_dbfed.models.curves import GRID, WEIGHT
from secure_dbfed.models.spec import ModelSpec, Weights
from secure_dbfed.stages.additive.steps import Steps

_LEAST_RISE = 2.0**-7  # over a whole curve. On a level stretch, rounding would go either way


def on_grid(values: np.ndarray) -> np.ndarray:
    """Processors multiply matrices differently in the last bits, and sites need the same model."""
    return np.asarray(np.rint(values / GRID) * GRID)


def made_monotone(spec: ModelSpec, weights: Weights, steps: Steps) -> Weights:
    """The nearest curves that go one way. Such a column moves the positive label's logit alone."""
    matrix = weights[WEIGHT].copy()
    others = [label for label in range(len(spec.classes)) if label != spec.positive]
    for curve, shares in zip(spec.curves, steps.geometry.shares, strict=True):
        if curve.monotone:
            from scipy.optimize import isotonic_regression  # slow to import

            at, sign = curve.points, 1 if curve.monotone == "up" else -1
            effects = matrix[spec.positive, at] - matrix[others][:, at].astype(float).mean(0)
            rising = isotonic_regression(sign * effects[1:], weights=shares[1:] + 1e-6).x
            least = np.linspace(-0.5, 0.5, curve.knots) * _LEAST_RISE
            matrix[:, at] = 0
            matrix[spec.positive, at] = [effects[0], *(sign * (on_grid(rising) + least))]
    return weights | {WEIGHT: matrix}
