"""From rows to probabilities and classes. Calibration, cut-offs and rules wrap a predictor."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secure_dbfed.data.examples import Inputs
from secure_dbfed.errors import InputError, listing
from secure_dbfed.fairness.calibration import Calibration, CutOff, log_odds_of
from secure_dbfed.fairness.confusion import count_confusion
from secure_dbfed.fairness.rules import Rule, Scores
from secure_dbfed.models.inference import outputs_of
from secure_dbfed.models.objective import objective_of
from secure_dbfed.models.spec import ModelSpec


class Predictor(ABC):
    """`scores` are the network's own. Probabilities and decisions both follow from them."""

    @abstractmethod
    def scores(self, inputs: Any, groups: np.ndarray | None = None) -> Scores:
        """`groups` are the true ones. Only a rule fitted with --known-group reads them."""

    def own_scores(self, inputs: Any, groups: np.ndarray, priors: np.ndarray | None) -> Scores:
        """As DBFed trained them, from each row's own slice and its group's prior."""
        return self.scores(inputs, groups)

    @abstractmethod
    def probabilities(self, scores: Scores) -> np.ndarray: ...

    def decide(self, scores: Scores) -> np.ndarray:
        return np.asarray(self.probabilities(scores).argmax(1))

    def predict_proba(self, inputs: Any) -> np.ndarray:
        return self.probabilities(self.scores(inputs))

    def predict(self, inputs: Any, groups: np.ndarray | None = None) -> np.ndarray:
        return self.decide(self.scores(inputs, groups))


@dataclass(frozen=True)
class NetworkPredictor(Predictor):
    spec: ModelSpec
    logits: Callable[[Any], Tensor]

    def scores(self, inputs: Any, groups: np.ndarray | None = None) -> Scores:
        objective, logits = objective_of(self.spec), self._finite_logits(inputs)
        return Scores(
            objective.scores(logits).numpy(),
            objective.group_scores(logits).numpy(),
            groups if self.spec.known_group else None,
        )

    def own_scores(self, inputs: Any, groups: np.ndarray, priors: np.ndarray | None) -> Scores:
        offsets = None if priors is None else torch.tensor(priors)
        objective, logits = objective_of(self.spec), self._finite_logits(inputs)
        own = replace(objective, offsets=offsets).own_scores(logits, torch.tensor(groups))
        return Scores(own.numpy(), objective.group_scores(logits).numpy())

    def probabilities(self, scores: Scores) -> np.ndarray:
        return scores.classes

    def _finite_logits(self, inputs: Any) -> Tensor:
        """A row whose outputs overflow must still fall in exactly one cell of a histogram."""
        return self.logits(inputs).float().nan_to_num().double()


@dataclass(frozen=True)
class _Wrapper(Predictor):
    base: Predictor

    def scores(self, inputs: Any, groups: np.ndarray | None = None) -> Scores:
        return self.base.scores(inputs, groups)

    def own_scores(self, inputs: Any, groups: np.ndarray, priors: np.ndarray | None) -> Scores:
        return self.base.own_scores(inputs, groups, priors)

    def probabilities(self, scores: Scores) -> np.ndarray:
        return self.base.probabilities(scores)


@dataclass(frozen=True)
class CalibratedPredictor(_Wrapper):
    calibration: Calibration

    def probabilities(self, scores: Scores) -> np.ndarray:
        return self.calibration.apply(self.base.probabilities(scores))


@dataclass(frozen=True)
class CutOffPredictor(_Wrapper):
    """A row below the cut-off gets the likeliest of the other classes."""

    cut_off: CutOff
    positive: int

    def decide(self, scores: Scores) -> np.ndarray:
        probabilities = self.probabilities(scores).copy()
        selected = log_odds_of(scores.classes, self.positive) >= self.cut_off.log_odds
        probabilities[:, self.positive] = np.where(selected, np.inf, -np.inf)
        return np.asarray(probabilities.argmax(1))


@dataclass(frozen=True)
class RulePredictor(_Wrapper):
    """A rule moves decisions, and leaves the probabilities as they are."""

    rule: Rule
    known_groups: tuple[str, ...] | None  # if it reads the true group

    def decide(self, scores: Scores) -> np.ndarray:
        known, names = scores.known, self.known_groups
        if names and (known is None or known.max(initial=0) >= len(names)):
            raise InputError(
                "This run's rule reads the true group (--known-group), so every row needs one of "
                f"{listing(names)}. With tensors, pass (inputs, groups)."
            )
        return self.rule.decide(scores)


def predictor_of(spec: ModelSpec, network: nn.Module | None = None) -> Predictor:
    """Without a `network`, it takes that network's logits in place of rows."""
    logits = (lambda given: given) if network is None else partial(logits_of, spec, network)
    predictor: Predictor = NetworkPredictor(spec, logits)
    if spec.calibration:
        predictor = CalibratedPredictor(predictor, spec.calibration)
    if rule := spec.applied_rule:
        return RulePredictor(predictor, rule, spec.groups if spec.known_group else None)
    return CutOffPredictor(predictor, spec.cut_off, spec.positive) if spec.cut_off else predictor


def confusion_tables(
    spec: ModelSpec,
    logits: Tensor,
    labels: np.ndarray,
    groups: np.ndarray,
    group_count: int = 0,
    rule_groups: np.ndarray | None = None,
) -> np.ndarray:
    """counts[group, true, predicted] with the model's rule, and then without it if it has one.

    New rows may have other groups than the model knows. Its rule then reads `rule_groups`.
    """
    shape = group_count or len(spec.groups), len(spec.classes)
    models = [spec, spec.model_copy(update={"rule": None})] if spec.rule else [spec]
    read = groups if rule_groups is None else rule_groups
    predicted = (predictor_of(model).predict(logits, read) for model in models)
    return np.stack([count_confusion(groups, labels, one, shape) for one in predicted])


def logits_of(spec: ModelSpec, network: nn.Module, inputs: Inputs) -> Tensor:
    if inputs.shape != spec.input_shape:
        raise InputError(f"The model takes rows of shape {spec.input_shape}, not {inputs.shape}.")
    return outputs_of(network, inputs, "Predicting" if spec.images else None)
