"""Membership in a batch: an attacker who has a row looks for its gradient in the update.

This asks far less than a reconstruction does, so it finds the signal that DP's noise leaves.
"""

from dataclasses import replace

import numpy as np
from scipy import stats

from secure_dbfed.attacks.membership import FALSE_POSITIVE_RATE
from secure_dbfed.attacks.replay import Replay
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import Evidence, pairing_test
from secure_dbfed.clipping.contract import named_trainable
from secure_dbfed.data.examples import Examples
from secure_dbfed.data.pooling import at_most

_MOST_TRIALS, _FEWEST_TRIALS = 128, 16
_MOST_VALUES = 2**27  # of the suspects' gradients, which are all held at once
_BATCHES_OF_A_BYSTANDER = 12


class KnownRowTrials:
    """Each trial's suspect is in its own batch, so the other trials' updates are its decoys."""

    def __init__(
        self, target: AuditedRun, replay: Replay, batch_size: int, generator: np.random.Generator
    ) -> None:
        self._target, self._size, self._generator = target, batch_size, generator
        network = replay.trainer.network
        self._names = list(named_trainable(network))
        values = sum(replay.start[name].size for name in self._names)
        trials = int(np.clip(_MOST_VALUES // values, _FEWEST_TRIALS, _MOST_TRIALS))
        self._batches = [at_most(batch_size, target.rows, generator) for _ in range(trials)]
        # Two copies have one row's gradient, and let BatchNorm run.
        suspect, offline = np.zeros(min(2, batch_size), np.int64), replay.undefended()
        self._gradients = np.empty((trials, values), np.float32)
        for trial, batch in enumerate(self._batches):
            self._gradients[trial] = self._flat(offline, target.client, batch.select(suspect))

    def run(self, replay: Replay, level: float) -> dict[bool, Evidence]:
        """By whether the update is seen within a sum."""
        target, generator = self._target, self._generator

        def likeness(client: int, batches: list[Examples]) -> np.ndarray:
            """[updates, suspects], weighted by rows. It adds up as the updates do."""
            return np.stack(
                [self._gradients @ (len(b) * self._flat(replay, client, b)) for b in batches]
            )

        table = likeness(target.client, self._batches)
        results = {False: self._score(table, level)}
        for client in target.bystanders:
            rows = target.sites[client]
            batches = [at_most(self._size, rows, generator) for _ in range(_BATCHES_OF_A_BYSTANDER)]
            table += likeness(client, batches)[generator.integers(len(batches), size=len(table))]
        if target.bystanders:
            results[True] = self._score(table, level)
        return results

    def _flat(self, replay: Replay, client: int, rows: Examples) -> np.ndarray:
        update = replay.update(client, rows)
        return np.concatenate([update[name].ravel() for name in self._names])

    def _score(self, table: np.ndarray, level: float) -> Evidence:
        beaten = (stats.rankdata(table, axis=0) - 1) / (len(table) - 1)  # its mean is the AUC
        evidence = pairing_test(beaten, level, self._generator)
        if len(table) < 1 / FALSE_POSITIVE_RATE:
            return evidence
        # Outscoring every decoy keeps the rate of false positives below 1 in the number of trials.
        details = {
            "true_positive_rate": float((beaten.diagonal() == 1).mean()),
            "false_positive_rate": FALSE_POSITIVE_RATE,
        }
        return replace(evidence, details=details)
