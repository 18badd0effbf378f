"""Validation rows: taken from each client's training rows, and used only to choose a run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Dataset, Examples, Notices
from secure_dbfed.errors import InputError
from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.assessment import collapsed_to, number
from secure_dbfed.fairness.confusion import Margins
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.models.inference import outputs_of
from secure_dbfed.models.predictor import confusion_tables
from secure_dbfed.store.arrays import read_arrays
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.workflows.learner import learner_of

NOT_COVERED = "validation rows: nothing is trained on them, but their metrics are exact"


def set_aside(dataset: Dataset, share: float, seed: int) -> tuple[Dataset, list[Examples]]:
    """What is left to train on, and each client's validation rows."""
    if not share:
        return dataset, []
    generator = np.random.default_rng([seed, 1])  # another stream than the split's
    clients, held = {}, []
    for name, rows in dataset.clients.items():
        units = np.arange(len(rows)) if rows.people is None else rows.people
        everyone = np.unique(units)
        chosen = generator.permutation(len(everyone))[: int(share * len(everyone))]
        aside = np.isin(units, everyone[chosen])
        clients[name] = rows.select(np.flatnonzero(~aside))
        if aside.any():
            held.append(rows.select(np.flatnonzero(aside)))
    if not held:
        raise InputError("There are too few rows to set any aside. Use --validation 0.")
    old = dataset.notices
    notices = Notices(list(old.warnings), list(old.private), [*old.not_covered, NOT_COVERED])
    return replace(dataset, clients=clients, notices=notices), held


class Validator:
    """Runs a trained network over the validation rows once, for all the rules that share it."""

    def __init__(
        self, trained: RunFolder, rows: Sequence[Examples], device: str, model: CustomModel | None
    ) -> None:
        stored, spec = read_arrays(trained.model, ModelSpec)
        config = TrainConfig(**trained.read_manifest().settings | {"device": device})
        learner = learner_of(config, spec, model)  # it finds a frozen backbone's cached features
        network = learner.trainer.network
        network.load_state_dict({n: torch.from_numpy(stored[n]) for n in network.state_dict()})
        self._logits = torch.cat([outputs_of(network, learner.prepare(r).inputs) for r in rows])
        self._labels = np.concatenate([own.labels for own in rows])
        self._groups = np.concatenate([own.groups for own in rows])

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
