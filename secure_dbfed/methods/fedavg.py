"""FedAvg (McMahan et al., 2017): the model is the mean of the clients', weighted by rows."""

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.federation.site import Consensus, Exchange, Site
from secure_dbfed.methods.evaluation import EVALUATION
from secure_dbfed.methods.method import Method


def update_name(weight: str) -> str:
    return f"update/{weight}"


def row_share(site: Site) -> float:
    return len(site.examples) / int(site.consensus.sums["rows"][0])


def weighted_update(
    site: Site, round_: int, share: float, cell_weights: np.ndarray | None = None
) -> Payload:
    """The shares of a round add up to 1, so the sum of these is the mean change."""
    change = site.train(site.consensus.weights, round_, cell_weights)
    for values in change.values():
        values *= share
    return {update_name(name): values for name, values in change.items()}


def apply_update(consensus: Consensus, total: Payload) -> None:
    for name, values in consensus.weights.items():
        values += total[update_name(name)]


def _count_rows(site: Site, round_: int) -> Payload:
    return {"rows": np.array([len(site.examples)]), "clients": np.array([1])}


ROWS = Exchange("rows", _count_rows)
UPDATE = Exchange(
    "update", lambda site, r: weighted_update(site, r, row_share(site)), apply_update, row_share
)


def fedavg() -> Method:
    return Method(opening=(ROWS,), each_round=(UPDATE,), closing=(EVALUATION,))
