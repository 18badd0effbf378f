"""Membership in one batch, and how well any attack's scores tell members from non-members."""

from dataclasses import replace
from itertools import islice

import numpy as np
from scipy import stats

from secure_dbfed.attacks.replay import Replay
from secure_dbfed.attacks.target import AuditedRun
from secure_dbfed.attacks.verdicts import Evidence, pairing_test
from secure_dbfed.clipping.contract import named_trainable
from secure_dbfed.core.units import People
from secure_dbfed.data.examples import Examples
from secure_dbfed.data.pooling import at_most

MEASURE = "AUC"
FALSE_POSITIVE_RATE = 0.01
_SHUFFLES, _MANY = 20, 300
_MOST_TRIALS, _FEWEST_TRIALS = 128, 16
_MOST_VALUES = 2**27  # of the suspects' gradients, which are all held at once
_BATCHES_OF_A_BYSTANDER, _UPDATES_AT_ONCE = 12, 16
_DAMPING = 0.01


def one_row_each(rows: Examples, generator: np.random.Generator) -> Examples:
    """A test would take a person's rows for separate evidence, so each person keeps one."""
    if rows.people is None:
        return rows
    return replace(rows.select(People(rows.people).one_row_each(generator)), people=None)


def score_membership(
    scores: np.ndarray, members: np.ndarray, generator: np.random.Generator
) -> Evidence:
    """The p-value covers the whole ranking and its top, where a few rows may stand out alone."""
    ranks, inside, outside = stats.rankdata(scores), int(members.sum()), int((~members).sum())

    def auc(chosen: np.ndarray) -> float:
        return float((ranks[chosen].mean() - (inside + 1) / 2) / outside)

    whole = _rank_test(ranks, members)
    top = scores > np.quantile(scores, 1 - FALSE_POSITIVE_RATE)
    tail = stats.hypergeom.sf((top & members).sum() - 1, len(scores), inside, top.sum())
    # A new non-member passes the k-th highest of n others with a chance of k / (n + 1).
    threshold = np.sort(scores[~members])[-max(1, int(FALSE_POSITIVE_RATE * (outside + 1)))]
    return Evidence(
        auc(members),
        float(np.mean([auc(generator.permutation(members)) for _ in range(_SHUFFLES)])),
        min(1.0, 2 * float(np.nanmin([whole, tail]))),
        {
            "true_positive_rate": float((scores[members] > threshold).mean()),
            "false_positive_rate": max(FALSE_POSITIVE_RATE, 1 / (outside + 1)),
            "members": inside,
            "non_members": outside,
        },
    )


def _rank_test(ranks: np.ndarray, members: np.ndarray) -> float:
    """Most rows are fitted well in any case, and their scores are noise in the middle of the
    ranking. So with enough rows for the normal approximation, its ends count most.
    """
    fewest = int(min(members.sum(), (~members).sum()))
    if fewest < _MANY:
        return float(
            stats.mannwhitneyu(ranks[members], ranks[~members], alternative="greater").pvalue
        )
    weights = (2 * (ranks - 0.5) / len(ranks) - 1) ** 5
    variance = weights.var(ddof=1) * (1 / fewest + 1 / (len(ranks) - fewest))
    difference = weights[members].mean() - weights[~members].mean()
    return float(stats.norm.sf(difference / np.sqrt(variance))) if variance else 1.0


class KnownRowTrials:
    """An attacker who has a row looks for its gradient in the update of one batch.

    This asks far less than a reconstruction does, so it finds the signal that DP's noise leaves.
    Each trial's suspect is in its own batch, so the other trials' updates are its decoys.
    """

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

        # Without noise, a weight that few rows move says the most. Noise would drown just those.
        squares = np.einsum("ij,ij->j", self._gradients, self._gradients)
        weights = 1 if replay.plans else 1 / (_DAMPING + squares / (squares.mean() + 1e-30))

        def likeness(client: int, batches: list[Examples]) -> np.ndarray:
            """[updates, suspects], weighted by rows. It adds up as the updates do."""
            updates = (len(b) * weights * self._flat(replay, client, b) for b in batches)
            parts = iter(lambda: list(islice(updates, _UPDATES_AT_ONCE)), [])
            return np.concatenate([np.stack(part) @ self._gradients.T for part in parts])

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
        update = replay.trainer.as_sent(replay.update(client, rows))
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
