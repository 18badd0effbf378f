"""Each column's curve with its band. All of it follows from the weights and the opening sums."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from secure_dbfed.models.curves import BIAS, WEIGHT, contrast_of
from secure_dbfed.models.spec import ModelSpec, Weights
from secure_dbfed.stages.additive.geometry import Block
from secure_dbfed.stages.additive.prior import surprises
from secure_dbfed.stages.additive.steps import Steps

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(15)


@dataclass(frozen=True)
class FittedCurve:
    effects: np.ndarray  # at each point, in log-odds. The mean row has 0
    covariance: np.ndarray  # of their errors


def fitted_curves(
    spec: ModelSpec, weights: Weights, steps: Steps, design_effect: float, averaged: int
) -> tuple[float, list[FittedCurve]]:
    """The log-odds of a row without any effect, and each column's curve.

    The weights are the mean of `averaged` steps. Fewer than planned leave more of the noise.
    """
    noisier = steps.noise_of_mean(averaged)
    classes, blocks = len(spec.classes), steps.geometry.blocks
    contrast = contrast_of(classes, spec.positive)
    slots, bias = (contrast @ weights[name][:classes].astype(float) for name in (WEIGHT, BIAS))
    means = np.array([block.shares @ slots[block.curve.points] for block in blocks])
    effects = [slots[b.curve.points] - mean for b, mean in zip(blocks, means, strict=True)]
    baseline = float(bias + means.sum())
    against_rest = baseline - np.log(classes - 1)
    errors = _covariances(steps, spec.positive, against_rest, effects, design_effect, noisier)
    return baseline, [FittedCurve(*pair) for pair in zip(effects, errors, strict=True)]


def _covariances(
    steps: Steps,
    output: int,
    baseline: float,
    effects: list[np.ndarray],
    design_effect: float,
    noisier: float,
) -> Iterator[np.ndarray]:
    """A sandwich for each column: its sampling, the noise, and what shrinking may have cost it."""
    geometry = steps.geometry
    pairs = list(zip(geometry.blocks, effects, strict=True))
    along = np.array([(b.shares * own) @ b.basis @ b.trend for b, own in pairs])
    spreads = np.array([b.shares @ own**2 for b, own in pairs])
    between = steps.correlations - np.eye(len(pairs))
    whole = max(0, spreads.sum() + along @ between @ along)
    # What the other columns leave of each one's trend.
    apart = 1 / np.linalg.inv(steps.correlations).diagonal()
    ends = np.cumsum([len(block.variances) for block in geometry.blocks])
    for place, (block, own) in enumerate(pairs):
        directions = slice(ends[place] - len(block.variances), ends[place])
        others = max(0, whole - spreads[place] - 2 * along[place] * (between @ along)[place])
        chances = expit(baseline + own[:, None] + np.sqrt(others) * _NODES)
        weight = _weights(steps, block, directions, chances)
        variety = chances * (1 - chances) * _WEIGHTS / _WEIGHTS.sum()
        masses = [geometry.rows * block.shares * (variety * weight**n).sum(1) for n in (1, 2)]
        slope, sampling = (_information(block, mass, apart[place]) for mass in masses)
        # Log-odds are the difference of two outputs, of which each has its own noise.
        ridge, noise = steps.ridge[directions, output] / 2, steps.noise[directions, 0] / 2
        inverse = np.linalg.inv(slope + np.diag(ridge))
        found = np.linalg.lstsq(block.basis, own, rcond=1e-6)[0]
        shrinking = np.diag(ridge**2) + np.outer(ridge * found, ridge * found)
        middle = (
            design_effect * sampling + np.diag(noisier * noise * (2 - apart[place])) + shrinking
        )
        outer = block.basis @ inverse
        # The mean row, from which effects are measured, is known only from the noisy histogram.
        centre = 2 * (geometry.count_noise / geometry.rows) ** 2 * (own**2 @ (block.shares > 0))
        missed = _missed(block, masses[0], ridge)
        unforeseen = missed @ surprises(block.curve, block.shares) @ missed.T
        known = outer @ middle @ outer.T + unforeseen + centre + spreads[place] / geometry.rows
        # All of that trusts the rows at each point, of which the noise may have feigned a part.
        yield known * (1 + min(1, geometry.count_noise * len(own) / geometry.rows))


def _weights(steps: Steps, block: Block, directions: slice, chances: np.ndarray) -> np.ndarray:
    """[points, nodes]: the factor on a row's error in a step."""
    if not steps.is_bounded:
        return np.ones(chances.shape)
    stretch = steps.geometry.stretch
    squares = block.basis**2 @ stretch[directions] ** 2
    lengths = np.sqrt(steps.geometry.usual_length**2 - block.shares @ squares + squares)
    largest = 2**0.5 * np.maximum(chances, 1 - chances)
    return np.asarray(steps.task_weight * np.minimum(1, 1 / lengths)[:, None] / largest)


def _missed(block: Block, mass: np.ndarray, ridge: np.ndarray) -> np.ndarray:
    """From any true curve to what a fit leaves of it."""
    basis = block.basis - mass @ block.basis / max(mass.sum(), 1e-12)
    fit = block.basis @ np.linalg.solve((basis.T * mass) @ basis + np.diag(ridge), basis.T * mass)
    return np.asarray(np.eye(len(mass)) - block.shares - fit)


def _information(block: Block, mass: np.ndarray, apart: float) -> np.ndarray:
    """In the column's directions, once the intercept and the other columns have had their part."""
    basis = block.basis - mass @ block.basis / max(mass.sum(), 1e-12)
    found = (basis.T * mass) @ basis
    pull = found @ block.trend
    return np.asarray(found - (1 - apart) * np.outer(pull, pull) / (pull @ block.trend + 1e-12))
