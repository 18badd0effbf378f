"""What the privacy tests share: an exact accountant, hand-made plans, and a tiny private run."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from secure_dbfed.core.gradients import Loss
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.core.release import DP_SGD, Release
from secure_dbfed.core.rows import ExactRows, PrivateRows
from tests.folders import private
from tests.samples import triple

COUNTS = "counts"

# One setting for every run, so that its calibration is done once.
PLAIN = {"rounds": 3, "local_epochs": 1, "batch_size": 20, "lr": 0.02, "device": "cpu"}
PRIVATE = PLAIN | {"dp_epsilon": 2.0, "dp_delta": 1e-5, "dp_clip_norm": 1.0}
STEPS_PER_ROUND = 3


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def two_clients():
    return {"data": [triple(60, seed=1), triple(60, seed=2)], "test": triple(40, seed=3)}


def gaussian_epsilon(noise, count, delta):
    """The exact ε of `count` Gaussian releases without sampling (Balle and Wang, 2018)."""
    mu = math.sqrt(count) / noise

    def excess(epsilon):
        tail = math.exp(epsilon + norm.logcdf(-epsilon / mu - mu / 2))
        return norm.cdf(-epsilon / mu + mu / 2) - tail - delta

    return brentq(excess, 0, 1000)


def plan_of(rows=100, rate=0.1, noise=1.5, clip_norm=0.7, steps=4, rounds=2, histograms=2):
    return PrivacyPlan(
        epsilon=8,
        delta=1e-5,
        rows=rows,
        clip_norm=clip_norm,
        steps_per_round=steps,
        releases=(
            Release(what=DP_SGD, noise_multiplier=noise, sample_rate=rate, count=steps * rounds),
            Release(what=COUNTS, noise_multiplier=12, sample_rate=1, count=histograms),
        ),
    )


def guard_of(path, seed=0, **plan):
    ledger = Ledger.create(path, "clinic", plan_of(**plan))
    return PrivacyGuard(ledger, generator=None if seed is None else np.random.default_rng(seed))


def rows_of(examples, guard=None):
    """The rows behind this guard, or exact ones without one."""
    if not guard:
        return ExactRows(examples)
    rows = PrivateRows(examples, SimpleNamespace(plan=guard.plan))
    rows._guard = guard
    return rows


def clipped_by(trainer, examples, cell_weights=None):
    """From row numbers and a clip norm to the sum of those rows' clipped gradients."""
    return trainer.gradient_sum(Loss(trainer.objective, trainer.device, cell_weights)).of(examples)


def ledgers_of(run_path):
    return [Ledger(path) for path in sorted(private(run_path).glob("ledger/client-*.json"))]
