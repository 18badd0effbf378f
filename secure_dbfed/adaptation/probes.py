"""What fresh learners make of the features. Each is fitted on training rows, and judged on
rows that neither it nor the networks have seen.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import pairwise_distances_argmin
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from secure_dbfed.adaptation.report.sections import (
    InputRecovery,
    Probe,
    Reconstruction,
)
from secure_dbfed.adaptation.scoring import proportion
from secure_dbfed.data.examples import Inputs
from secure_dbfed.fairness.assessment import number

MOST_ROWS = 2000  # of one side of one domain's split
_MOST_PROBE_ROWS = 4000
_MOST_INPUT_VALUES = 10_000_000
_LANDMARKS = 500


def domain_probe(training: Sequence[np.ndarray], held_out: Sequence[np.ndarray]) -> Probe:
    """How often the better of two classifiers tells a row's domain. Rows come in random order."""
    fitting, (rows, domains) = _balanced(training), _balanced(held_out)
    probes = {"linear": LogisticRegression(max_iter=1000), "kernel": SVC(C=10)}
    hits = {
        name: make_pipeline(StandardScaler(), probe).fit(*fitting).predict(rows) == domains
        for name, probe in probes.items()
    }
    accuracy, interval = proportion(max(hits.values(), key=np.mean))
    return Probe(
        accuracy=accuracy,
        interval=interval,
        chance=1 / len(held_out),
        rows=len(rows),
        by_probe={name: float(own.mean()) for name, own in hits.items()},
    )


def _balanced(by_domain: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    each = min(*map(len, by_domain), _MOST_PROBE_ROWS // len(by_domain))
    rows = np.concatenate([own[:each] for own in by_domain]).astype(np.float64)
    return rows, np.repeat(np.arange(len(by_domain)), each)


def reconstruction(extracted: Sequence[np.ndarray], left: Sequence[np.ndarray]) -> Reconstruction:
    """The variance is taken within each domain: a local network gets a domain's mean for free."""
    spread = np.concatenate([rows - rows.mean(0) for rows in extracted])
    error = np.concatenate(left)
    return Reconstruction(
        mean_squared_error=float(np.mean(error**2)),
        variance_explained=_explained(error, spread),
    )


def input_recovery(
    name: str,
    inputs: Inputs,
    training: tuple[np.ndarray, np.ndarray],
    held_out: tuple[np.ndarray, np.ndarray],
) -> InputRecovery:
    """Rebuild inputs from their features. Each side is (row numbers, features).

    The attacker has rows like the client's and the shared weights, and so can fit a decoder.
    A stronger one may do better.
    """
    most = max(20, _MOST_INPUT_VALUES // math.prod(inputs.shape))
    known, secret = (
        inputs.take(torch.from_numpy(rows[:most])).flatten(1).double().numpy()
        for rows, _ in (training, held_out)
    )
    seen, shown = (features[:most].astype(np.float64) for _, features in (training, held_out))
    scaler = StandardScaler().fit(seen)
    kernel = Nystroem(gamma=0.25 / seen.shape[1], n_components=min(_LANDMARKS, len(seen) - 1))
    kernel.set_params(random_state=0).fit(scaler.transform(seen))
    seen, shown = (kernel.transform(scaler.transform(rows)) for rows in (seen, shown))
    rebuilt = RidgeCV((1e-4, 1e-2, 0.3)).fit(seen, known).predict(shown).reshape(secret.shape)
    mean = known.mean(0)
    # Decoders shrink towards the mean, so a row is matched by its direction from there.
    nearest = pairwise_distances_argmin(rebuilt - mean, secret - mean, metric="cosine")
    return InputRecovery(
        name=name,
        rows=len(secret),
        variance_explained=_explained(secret - rebuilt, secret - mean),
        mean_squared_error=float(np.mean((secret - rebuilt) ** 2)),
        mean_row_squared_error=float(np.mean((secret - mean) ** 2)),
        identified=float((secret[nearest] == secret).all(1).mean()),
        identified_by_chance=_chance_of_a_match(secret),
    )


def _chance_of_a_match(rows: np.ndarray) -> float:
    """1 in the number of rows, or more where some are equal."""
    copies = np.unique([hash(row.tobytes()) for row in rows], return_counts=True)[1]
    return float((copies**2).sum() / len(rows) ** 2)


def _explained(error: np.ndarray, spread: np.ndarray) -> float | None:
    total = float(np.sum(spread**2))
    return number(1 - np.sum(error**2) / total) if total > 0 else None
