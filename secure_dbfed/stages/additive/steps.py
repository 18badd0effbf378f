"""The step that all sites take together: Newton's, with a curvature known from the opening sums."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from secure_dbfed.models.objective import GROUP_LOSS_WEIGHT
from secure_dbfed.models.spec import ModelSpec, Weights
from secure_dbfed.stages.additive.geometry import Geometry

# What the opening sums leave in the state.
HISTOGRAM, CORRELATIONS = "column-histogram", "column-correlations"
MIX = "output-shares"  # of the classes, and then of the groups if there is a group head
KNOWN = "group-known"  # the share of the rows that train a group head
NOISE = "column-noise"  # the rows, and the deviations in a count and in one step
FINISHED = "steps-finished"

_RATE, _MOMENTUM = 0.85, 0.5
_LEAST_RATE = 0.15  # which still arrives within the first quarter of the steps
_WANDER = 0.2  # the variance that noise may give a usual row's logit from step to step
_PRIOR = 0.5  # the variance of one output, since log-odds are the difference of two
_HOLD = 0.4  # noise alone then moves a direction by at most 2.5 deviations of its prior
_UNEXPLAINED = 0.75  # of a label's variance, as a first guess
_OF_BOUNDED = 0.65  # a bounded and shortened error, over the plain one


@dataclass(frozen=True)
class Steps:
    """Arrays are [directions, outputs], and gradients are sums over all rows."""

    geometry: Geometry
    correlations: np.ndarray  # of the columns' trends
    variety: np.ndarray  # by output: the variance of a row's error
    slopes: np.ndarray  # by output: how fast a row's error follows its logit
    free: np.ndarray  # [columns, outputs]: whether the column may move the output
    rounds: int
    step_noise: float  # if all the steps were one
    is_bounded: bool  # the errors are those of a private run
    task_weight: float  # the factor on them, where a group head shares the clip norm

    @cached_property
    def curvature(self) -> np.ndarray:
        return np.outer(self.geometry.rows * self.geometry.variances, self.slopes)

    @cached_property
    def noise(self) -> np.ndarray:
        """The variance in the mean of all steps' gradients."""
        return np.asarray((self.step_noise / self.geometry.stretch[:, None]) ** 2)

    @cached_property
    def ridge(self) -> np.ndarray:
        """It shrinks a direction as far as sampling and noise drown it."""
        ridge = (self.variety / self.slopes + 1.2 * self.noise / self.curvature) / _PRIOR
        # The histogram's noise feigns rows. Where there are none, this alone holds the noise down.
        ridge = np.maximum(ridge, _HOLD * np.sqrt(self.noise / _PRIOR))
        ridge[-1] = 0
        return np.asarray(ridge)

    @cached_property
    def calm_rates(self) -> np.ndarray:
        """By output: the highest rate at which noise keeps the steps near their mean.

        Steps that wander fit a rare outcome's rate only on average. The mean of their weights,
        which lacks the high risks that some of them gave, would then understate every risk.
        """
        each = self.rounds * self.noise / (self.curvature + self.ridge) ** 2
        at_full_rate = self.geometry.variances @ each / (2 * (1 - _MOMENTUM))
        return np.asarray((_WANDER / at_full_rate.clip(1e-9)).clip(_LEAST_RATE, _RATE).round(3))

    def advance(self, gradient: np.ndarray, kept: dict[str, np.ndarray], round_: int) -> np.ndarray:
        """The change in the weights, as [inputs, outputs]. `kept` lasts from round to round."""
        rotation = self.geometry.rotation
        place, move, mean = (
            rotation.T @ kept[name] if name in kept else np.zeros_like(gradient)
            for name in ("place", "move", "mean")
        )
        rate, averaged = kept.get("progress", (_RATE / 2, 0))
        pull = gradient - self.ridge * place
        if (safe := self._safe_rate(pull, move)) < rate:
            rate, move = safe, 0 * move
        move = _MOMENTUM * move + np.minimum(rate, self.calm_rates) * self._solved(pull)
        place += move
        if round_ > self._unaveraged:
            averaged += 1
            mean += (place - mean) / averaged
        kept |= {"place": rotation @ place, "move": rotation @ move, "mean": rotation @ mean}
        kept["progress"] = np.array([min(_RATE, safe, 1.3 * rate), averaged])
        return np.asarray(self.geometry.basis @ move)

    def to_mean(self, kept: dict[str, np.ndarray]) -> np.ndarray:
        """The change from the last step's weights to the mean of the later steps'."""
        geometry, kept[FINISHED] = self.geometry, np.ones(1)
        if not averaged_steps(kept):
            return np.zeros((geometry.basis.shape[0], len(self.slopes)))
        return np.asarray(geometry.basis @ (geometry.rotation.T @ (kept["mean"] - kept["place"])))

    def noise_of_mean(self, averaged: int) -> float:
        """Its variance in the mean of so many steps, over that in the mean that was planned."""
        return (self.rounds - self._unaveraged) / max(averaged, 1)

    @property
    def _unaveraged(self) -> int:
        return int((0.2 if self.step_noise else 0.75) * self.rounds)

    def _safe_rate(self, pull: np.ndarray, move: np.ndarray) -> float:
        """Columns can go together in ways that no trend shows. A step then overshoots."""
        along, between = self._links.T @ move, self._between
        foreseen = ((self.curvature + self.ridge) * move**2).sum()
        foreseen += (along * (between @ along)).sum(0) @ self.slopes * self.geometry.rows
        back = -(pull * move).sum() - 2 * np.sqrt(self.rounds * (self.noise * move**2).sum())
        return float(foreseen / (2 * back)) if back > 0 else np.inf

    @cached_property
    def _between(self) -> np.ndarray:
        return np.asarray(self.correlations - np.eye(len(self.correlations)))

    @cached_property
    def _links(self) -> sparse.csr_array:
        return self.geometry.trends.multiply(self.geometry.variances[:, None]).tocsr()

    def _solved(self, pull: np.ndarray) -> np.ndarray:
        """Divided by the curvature, in which columns meet only through their trends (Woodbury)."""
        links, sizes = self._links, [len(block.variances) for block in self.geometry.blocks]
        free = np.vstack([self.free.repeat(sizes, 0), np.ones(pull.shape[1])])
        inverse = free / (self.curvature + self.ridge)
        between = self._between
        own, along = links.multiply(links).T @ inverse, links.T @ (inverse * pull)
        if not between.any():
            return np.asarray(inverse * pull)
        for output, slope in enumerate(self.geometry.rows * self.slopes):
            system = np.eye(len(sizes)) + slope * between * own[:, output]
            along[:, output] = np.linalg.solve(system, slope * between @ along[:, output])
        return np.asarray(inverse * (pull - links @ along))


def averaged_steps(kept: Weights) -> int:
    return int(kept.get("progress", (0, 0))[1])


def geometry_of(spec: ModelSpec, sums: Weights, rounds: int = 1) -> Geometry:
    rows, count_noise, step_noise = sums[NOISE]
    return Geometry(spec.curves, sums[HISTOGRAM], count_noise, rows, step_noise / rounds**0.5)


def steps_of(spec: ModelSpec, sums: Weights, rounds: int, *, is_bounded: bool) -> Steps:
    geometry, classes, groups = (
        geometry_of(spec, sums, rounds),
        len(spec.classes),
        spec.group_outputs,
    )
    is_task = np.arange(classes + groups) < classes
    task_weight = 1 / math.hypot(1, GROUP_LOSS_WEIGHT) if is_bounded and groups else 1.0
    gains = np.where(is_task, 1, GROUP_LOSS_WEIGHT) * task_weight * _OF_BOUNDED**is_bounded
    # The outputs of a softmax move against each other, which makes each one steeper.
    kinds = np.where(is_task, classes, groups)
    variety = _UNEXPLAINED * sums[MIX] * (1 - sums[MIX]) * kinds / (kinds - 1)
    variety[classes:] *= sums.get(KNOWN, 1)
    # A rule reads the group head, so a monotone column must not move it, nor any third class.
    may_move = is_task & ((np.arange(len(is_task)) == spec.positive) | (classes == 2))
    return Steps(
        geometry,
        sums.get(CORRELATIONS, np.eye(len(spec.curves))),
        variety=variety * gains**2,
        slopes=variety * gains,
        free=np.array([may_move | (curve.monotone is None) for curve in spec.curves]),
        rounds=rounds,
        step_noise=geometry.step_noise,
        is_bounded=is_bounded,
        task_weight=task_weight,
    )


def correlations_of(products: np.ndarray, noise: float) -> np.ndarray:
    """From the mean products of the columns' trends, shrunk as far as noise could explain them."""
    count, spread = len(products), np.sqrt(products.diagonal().clip(1))
    between = (products + products.T) / 2 / np.outer(spread, spread) * (1 - np.eye(count))
    values, vectors = np.linalg.eigh(between)
    # Noise alone spreads the eigenvalues about this far.
    chance = 1.2 * noise * np.sqrt(2 * count)
    kept = np.sign(values) * np.sqrt((values**2 - chance**2).clip(0)) / (1 + chance**2)
    # A trend that others explain wholly would have no curvature, and take an endless step.
    found = (vectors * (1 + kept).clip(min(1, 0.05 + chance))) @ vectors.T
    return np.asarray(found / np.sqrt(np.outer(found.diagonal(), found.diagonal())))
