"""From rows to probabilities and classes. A fairness rule wraps the predictor that it corrects."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from secure_dbfed.data.examples import Inputs
from secure_dbfed.errors import InputError, listing
from secure_dbfed.fairness.confusion import count_confusion
from secure_dbfed.fairness.rules import Rule, Scores
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.models.inference import outputs_of


class Predictor(ABC):
    """`groups` are the rows' true groups. Only a rule fitted with --known-group reads them."""

    spec: ModelSpec

    @abstractmethod
    def scores(self, inputs: Any, groups: np.ndarray | None = None) -> Scores: ...

    @abstractmethod
    def decide(self, scores: Scores) -> np.ndarray: ...

    def predict_proba(self, inputs: Any) -> np.ndarray:
        """[rows, classes]. A rule moves decisions, and leaves these as they are."""
        return self.scores(inputs).classes

    def predict(self, inputs: Any, groups: np.ndarray | None = None) -> np.ndarray:
        return self.decide(self.scores(inputs, groups))


@dataclass(frozen=True)
class NetworkPredictor(Predictor):
    """It predicts the likeliest class."""

    spec: ModelSpec
    logits: Callable[[Any], Tensor]

    def scores(self, inputs: Any, groups: np.ndarray | None = None) -> Scores:
        # A row whose outputs overflow must still fall in exactly one cell of a histogram.
        objective, logits = self.spec.objective, self.logits(inputs).float().nan_to_num().double()
        return Scores(
            objective.scores(logits).numpy(),
            objective.group_scores(logits).numpy(),
            groups if self.spec.known_group else None,
        )

    def decide(self, scores: Scores) -> np.ndarray:
        return np.asarray(scores.classes.argmax(1))


@dataclass(frozen=True)
class RulePredictor(Predictor):
    spec: ModelSpec
    base: Predictor
    rule: Rule

    def scores(self, inputs: Any, groups: np.ndarray | None = None) -> Scores:
        return self.base.scores(inputs, groups)

    def decide(self, scores: Scores) -> np.ndarray:
        known, names = scores.known, self.spec.groups
        if self.spec.known_group and (known is None or known.max(initial=0) >= len(names)):
            raise InputError(
                "This run's rule reads the true group (--known-group), so every row needs one of "
                f"{listing(names)}. With tensors, pass (inputs, groups)."
            )
        return self.rule.decide(scores)


def predictor_of(spec: ModelSpec, network: nn.Module | None = None) -> Predictor:
    """Without a `network`, it takes that network's logits in place of rows."""
    logits = (lambda given: given) if network is None else partial(logits_of, spec, network)
    predictor = NetworkPredictor(spec, logits)
    return RulePredictor(spec, predictor, spec.rule) if spec.rule else predictor


def confusion_tables(
    spec: ModelSpec, logits: Tensor, labels: np.ndarray, groups: np.ndarray, group_count: int = 0
) -> np.ndarray:
    """counts[group, true, predicted] with the model's rule, and then without it if it has one.

    New rows may have more groups than the model knows.
    """
    shape = group_count or len(spec.groups), len(spec.classes)
    models = [spec, spec.model_copy(update={"rule": None})] if spec.rule else [spec]
    predicted = (predictor_of(model).predict(logits, groups) for model in models)
    return np.stack([count_confusion(groups, labels, one, shape) for one in predicted])


def logits_of(spec: ModelSpec, network: nn.Module, inputs: Inputs) -> Tensor:
    if inputs.shape != spec.input_shape:
        raise InputError(f"The model takes rows of shape {spec.input_shape}, not {inputs.shape}.")
    return outputs_of(network, inputs, "Predicting" if spec.images else None)
