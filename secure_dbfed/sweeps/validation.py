"""A sweep's runs on the validation rows, by which one is recommended."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.queries import Histogram
from secure_dbfed.core.rows import ExactRows, Occasion, PrivateRows, Rows
from secure_dbfed.data.examples import Dataset
from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.assessment import Vocabulary, collapsed_to, number
from secure_dbfed.fairness.confusion import Margins
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.fairness.measurable import Measurable
from secure_dbfed.fairness.withholding import assess_noised
from secure_dbfed.federation.stage import State
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.models.weights import get_weights
from secure_dbfed.parts import shown
from secure_dbfed.results.findings import CountedRows
from secure_dbfed.runs.plans import held_out_releases
from secure_dbfed.stages.evaluation import Evaluated
from secure_dbfed.stages.network.learner import learner_of
from secure_dbfed.stages.network.model import NetworkModel
from secure_dbfed.stages.network.validation import ASSESSMENT
from secure_dbfed.store.arrays import read_arrays
from secure_dbfed.store.folder import RunFolder


class Validator:
    """Runs a trained network over the validation rows once, for all the rules that share it."""

    def __init__(
        self, trained: RunFolder, dataset: Dataset, device: str, model: CustomModel | None
    ) -> None:
        assert dataset.validation is not None
        stored, spec = read_arrays(trained.model, ModelSpec)
        config = TrainConfig(**trained.read_manifest().settings | {"device": device})
        learner = learner_of(config, spec, model)  # it finds a frozen backbone's cached features
        network, rows = learner.trainer.network, learner.prepare(dataset.validation)
        network.load_state_dict({n: torch.from_numpy(stored[n]) for n in network.state_dict()})
        self._model = NetworkModel(learner.trainer, State(spec, get_weights(network), {}))
        self._goal = next(iter(config.targets), Target("demographic-parity"))
        self._rows: Rows = ExactRows(rows)
        if "validation" in held_out_releases(config, dataset):
            self._rows = PrivateRows(rows, Ledger(trained.ledger(0, "validation")))

    def assess(self, run: RunFolder, index: int) -> dict[str, Any]:
        """Under DP, the ledger repeats its answer for the same `index`."""
        self._model.state.spec = read_arrays(run.model, ModelSpec)[1]
        query = Histogram(ASSESSMENT, ["group-or-none", "label", "prediction"], index=index)
        answer, names = self._rows.answer(query, Occasion(self._model, 1)), self._model.names
        noise = math.sqrt(answer.variance or 0)
        counted = CountedRows.of(names, Evaluated(answer.values[None], noise, None))
        if not noise:
            return _exact(answer.values, names, self._goal)
        table = replace(counted.noised(), totals=(counted.whole or counted).noised().totals)
        found = assess_noised(table)
        accuracy, majority = shown(found.accuracy), shown(found.majority_class_accuracy)
        return {
            "accuracy": accuracy,
            "majority_class_accuracy": majority,
            "fairness": found.fairness,
            "trivial": found.one_class is not None or (accuracy or 1) <= (majority or 0),
            "groups_without_rows": table.expected(table.unmeasured(self._goal)),
        }


def _exact(counts: np.ndarray, names: Vocabulary, goal: Target) -> dict[str, Any]:
    """The last of `counts` is of the rows without a group."""
    margins, measurable = Margins.of(counts), Measurable.of(Margins.of(counts[:-1]), names.positive)
    gaps, accuracy = measurable.fairness(), float(metrics.accuracy(margins))
    majority = float(margins.actual.sum(0).max() / margins.rows.sum())
    return {
        "accuracy": accuracy,
        "majority_class_accuracy": majority,
        "fairness": {name: number(value) for name, value in gaps.items()},
        "trivial": accuracy <= majority or collapsed_to(margins) is not None,
        "groups_without_rows": measurable.unmeasured(goal, names.groups),
    }
