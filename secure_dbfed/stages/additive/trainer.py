"""A site's gradient for an additive model, and the step that follows from all sites' total."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from secure_dbfed.clipping.dense import DenseClipper
from secure_dbfed.clipping.whitened import WhitenedClipper
from secure_dbfed.core.gradients import GradientSum, Loss
from secure_dbfed.data.examples import Examples
from secure_dbfed.models.curves import BIAS, WEIGHT
from secure_dbfed.models.objective import GROUP_LOSS_WEIGHT, Objective
from secure_dbfed.models.spec import ModelSpec, Weights
from secure_dbfed.stages.additive.constraints import made_monotone, on_grid
from secure_dbfed.stages.additive.steps import FINISHED, Steps, steps_of
from secure_dbfed.stages.network.trainer import Trainer


@dataclass(frozen=True)
class BoundedErrors(Objective):
    """Each row's error over the largest that any label could give it.

    Clipping the errors themselves would shorten only the surprising ones, and inflate every effect.
    """

    @property
    def has_known_gradients(self) -> bool:
        return True

    def gradients(self, logits: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        errors = super().gradients(logits, labels, groups)
        task, _ = self._own_logits(logits, groups.clamp(min=0), groups >= 0)
        errors[:, : self.classes] /= _largest_error(task)
        if self.group_outputs:
            self.group_logits(errors).div_(_largest_error(self.group_logits(logits)))
            errors /= math.hypot(1, GROUP_LOSS_WEIGHT)
        return errors


def _largest_error(logits: Tensor) -> Tensor:
    chances = logits.softmax(1)
    return (1 - 2 * chances.amin(1) + chances.square().sum(1)).sqrt()[:, None]


class AdditiveTrainer(Trainer):
    """It can train once it has been told what the opening sums showed."""

    _spec: ModelSpec
    _steps: dict[bool, Steps] | None = None  # by whether they are private

    def tell(self, spec: ModelSpec, sums: Weights) -> None:
        if self._steps:
            return
        is_bounded = isinstance(self.objective, BoundedErrors)
        steps = steps_of(spec, sums, self.schedule.rounds, is_bounded=is_bounded)
        # The audit repeats a private run without its noise.
        noiseless = replace(steps, step_noise=0.0)
        self._spec, self._steps = spec, {True: steps, False: noiseless}
        if isinstance(self.clipper, WhitenedClipper):
            self.clipper.whiten_by(steps.geometry.whitening)

    @property
    def steps(self) -> Steps:
        assert self._steps is not None
        return self._steps[self.clipper is not None]

    def step_together(
        self, descent: Weights, weights: Weights, moments: Weights, round_: int
    ) -> Weights:
        geometry, total = self.steps.geometry, _joined(descent) * self.steps.geometry.rows
        gradient = geometry.from_whitened(total) if self.clipper else geometry.basis.T @ total
        change = _parted(on_grid(self.steps.advance(gradient, moments, round_)))
        self._require_small(change.values(), round_)
        if round_ < self.schedule.rounds:
            return change
        last = self.finished({name: weights[name] + change[name] for name in weights}, moments)
        return {name: last[name] - weights[name] for name in weights}

    def finished(self, weights: Weights, moments: Weights) -> Weights:
        """The mean of the later steps' weights, which holds less noise than the last."""
        if FINISHED in moments:
            return weights
        change = _parted(on_grid(self.steps.to_mean(moments)))
        return made_monotone(self._spec, {n: weights[n] + change[n] for n in weights}, self.steps)

    def as_gradient(self, update: Weights) -> Weights:
        if not self.clipper:
            return update
        return _parted(self.steps.geometry.unwhitened(_joined(update)))

    def as_sent(self, gradient: Weights) -> Weights:
        assert self._steps is not None
        return _parted(self._steps[True].geometry.whitening @ _joined(gradient))

    def _plain_gradients(
        self, examples: Examples, row_loss: Loss, round_: int, site: int
    ) -> Iterator[Sequence[Tensor | None]]:
        """All rows make one step, so they are taken a part at a time."""
        engine, rows = DenseClipper(self.network), np.arange(len(examples))
        query = GradientSum(row_loss, engine, self._named, self._layout, self.micro_batch_size)
        total = query.of(replace(examples, people=None))(rows, math.inf)
        yield self._layout.parts(total / max(1, len(rows)))


def _joined(weights: Weights) -> np.ndarray:
    """[inputs and then the bias, outputs]"""
    return np.vstack([weights[WEIGHT].T, weights[BIAS]]).astype(float)


def _parted(joined: np.ndarray) -> Weights:
    joined = joined.astype(np.float32)
    return {WEIGHT: np.ascontiguousarray(joined[:-1].T), BIAS: joined[-1]}
