"""A sweep's runs on the validation rows, by which one is recommended."""

from typing import Any

import numpy as np
import torch

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Examples
from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.assessment import collapsed_to, number
from secure_dbfed.fairness.confusion import Margins
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.inference import outputs_of
from secure_dbfed.models.predictor import confusion_tables
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.stages.network.learner import learner_of
from secure_dbfed.store.arrays import read_arrays
from secure_dbfed.store.folder import RunFolder


class Validator:
    """Runs a trained network over the validation rows once, for all the rules that share it."""

    def __init__(
        self, trained: RunFolder, rows: Examples, device: str, model: CustomModel | None
    ) -> None:
        stored, spec = read_arrays(trained.model, ModelSpec)
        config = TrainConfig(**trained.read_manifest().settings | {"device": device})
        learner = learner_of(config, spec, model)  # it finds a frozen backbone's cached features
        network = learner.trainer.network
        network.load_state_dict({n: torch.from_numpy(stored[n]) for n in network.state_dict()})
        self._logits = outputs_of(network, learner.prepare(rows).inputs)
        self._labels, self._groups = rows.labels, rows.groups

    def assess(self, run: RunFolder) -> dict[str, Any]:
        spec = read_arrays(run.model, ModelSpec)[1]
        margins = Margins.of(confusion_tables(spec, self._logits, self._labels, self._groups)[0])
        gaps = metrics.fairness(margins, spec.positive)
        accuracy = float(metrics.accuracy(margins))
        majority = float(margins.actual.sum(0).max() / margins.rows.sum())
        return {
            "accuracy": accuracy,
            "majority_class_accuracy": majority,
            "fairness": {name: number(value) for name, value in gaps.items()},
            "trivial": accuracy <= majority or collapsed_to(margins) is not None,
            "groups_without_rows": [spec.groups[g] for g in np.flatnonzero(margins.rows == 0)],
        }
