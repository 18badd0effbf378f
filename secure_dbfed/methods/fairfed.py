"""FairFed (Ezzeldin et al., 2023): clients whose gap is near the federation's weigh more.

Under DP every weight and every branch below comes from charged, noisy counts.
"""

from functools import partial

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.fairness.confusion import Margins, count_cells, count_confusion
from secure_dbfed.federation.site import Exchange, Site
from secure_dbfed.methods.evaluation import EVALUATION
from secure_dbfed.methods.fedavg import ROWS, apply_update, row_share, weighted_update
from secure_dbfed.methods.method import Method
from secure_dbfed.privacy.plan import SideRelease

CONFUSION = "confusion-counts"
CELLS = "reweighing-counts"


def fairfed(*, rounds: int, beta: float = 1.0, reweigh: bool = True, fewest: int = 1) -> Method:
    """`fewest` is how many clients must have some weight in a round."""
    releases = [SideRelease(CONFUSION, count=rounds, share=0.1)]
    if reweigh:
        releases.append(SideRelease(CELLS, count=1, share=0.02))
    return Method(
        opening=(ROWS,),
        each_round=(
            Exchange(CONFUSION, _count_confusion),
            Exchange("gap-distance", _send_distance),
            Exchange("client-weight", partial(_send_weight, beta=beta)),
            Exchange(
                "update",
                partial(_send_update, reweigh=reweigh, fewest=fewest),
                apply_update,
                partial(_share, fewest=fewest),
            ),
        ),
        closing=(EVALUATION,),
        side_releases=tuple(releases),
    )


def reweighing(counts: np.ndarray, deviation: float) -> np.ndarray:
    """P(group)·P(label) / P(group, label). A count within the noise cannot make a huge weight."""
    cells = np.maximum(counts, 0)
    expected = cells.sum(1, keepdims=True) * cells.sum(0) / max(cells.sum(), 1)
    return np.asarray(np.maximum(expected, deviation) / np.maximum(cells, max(deviation, 1)))


def gap_distance(own: np.ndarray, pooled: np.ndarray, deviation: float, positive: int) -> float:
    """How far a client's differences in true-positive rate are from the federation's.

    It is the mean over all pairs of groups, and over all classes if there are more than two.
    Without any pair to compare, it is the distance in accuracy.
    """
    classes = own.shape[-1]
    mine, everyone = Margins.of(own), Margins.of(pooled)
    excess = mine.true_positive_rates.clip(0, 1) - everyone.true_positive_rates.clip(0, 1)
    excess[mine.actual <= 2 * deviation * np.sqrt(classes)] = np.nan
    first, second = np.triu_indices(len(own), k=1)
    judged = [positive] if classes == 2 else slice(None)
    distances = np.abs(excess[first] - excess[second])[:, judged]
    if np.isfinite(distances).any():
        return float(np.nanmean(distances))
    accuracies = [np.clip(m.correct.sum() / max(m.rows.sum(), 1), 0, 1) for m in (mine, everyone)]
    return float(abs(accuracies[0] - accuracies[1]))


def _count_confusion(site: Site, round_: int) -> Payload:
    rows, shape = site.examples, site.consensus.spec.vocabulary.shape
    exact = count_confusion(rows.groups, rows.labels, site.predict(rows), shape)
    counts, variance = site.release(CONFUSION, round_, exact)
    site.memory.update(confusion=counts, deviation=np.sqrt([variance]))
    return {"confusion": counts}


def _send_distance(site: Site, round_: int) -> Payload:
    own, pooled = site.memory["confusion"], site.consensus.sums["confusion"]
    distance = gap_distance(own, pooled, site.memory["deviation"][0], site.consensus.spec.positive)
    site.memory["distance"] = np.array([distance])
    return {"distance": site.memory["distance"]}


def _send_weight(site: Site, round_: int, *, beta: float) -> Payload:
    sums = site.consensus.sums
    before = site.memory.get("weight", np.array([row_share(site)]))
    excess = site.memory["distance"] - sums["distance"] / sums["clients"]
    site.memory["weight"] = np.maximum(0.0, before - beta * excess)
    return {
        "weight": site.memory["weight"],
        "weighted": (site.memory["weight"] > 0).astype(np.int64),
    }


def _share(site: Site, *, fewest: int) -> float:
    sums = site.consensus.sums
    if sums["weighted"][0] < fewest:  # such a sum would show those few clients' updates
        return row_share(site)
    return float(site.memory["weight"][0] / sums["weight"][0])


def _send_update(site: Site, round_: int, *, reweigh: bool, fewest: int) -> Payload:
    cell_weights = None
    if reweigh:  # always as round 0, so the ledger repeats its first answer
        shape = site.consensus.spec.vocabulary.shape
        exact = count_cells(shape, site.examples.groups, site.examples.labels)
        counts, variance = site.release(CELLS, 0, exact)
        cell_weights = reweighing(counts, np.sqrt(variance))
    return weighted_update(site, round_, _share(site, fewest=fewest), cell_weights)
