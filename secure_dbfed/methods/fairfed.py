"""FairFed (Ezzeldin et al., 2023): clients whose gap is near the federation's weigh more.

Under DP every weight and every branch below comes from charged, noisy counts.
"""

from collections.abc import Sequence

import numpy as np

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.answers import Answer
from secure_dbfed.core.plan import SideRelease
from secure_dbfed.core.queries import Histogram, Train
from secure_dbfed.fairness.confusion import Margins
from secure_dbfed.federation.stage import Exchange, SiteView
from secure_dbfed.methods.method import Method

CONFUSION = "confusion-counts"
CELLS = "reweighing-counts"


class FairFed(Method):
    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        assert config.rounds is not None
        self.side_releases = (
            SideRelease(CONFUSION, count=config.rounds, share=0.1),
            *[SideRelease(CELLS, count=1, share=0.02)] * config.reweigh,
        )

    def exchanges(self, round_: int) -> Sequence[Exchange]:
        return (
            Exchange(CONFUSION, _count_confusion),
            Exchange("gap-distance", _send_distance),
            Exchange("client-weight", self._send_weight),
            *super().exchanges(round_),
        )

    def train(self, site: SiteView) -> Answer:
        sums, share, cell_weights = site.state.sums, site.share, None
        # A sum in which fewer clients have any weight would show those few clients' updates.
        if sums["weighted"][0] >= (self.config.fewest_sites or 1):
            share = float(site.memory["weight"][0] / sums["weight"][0])
        if self.config.reweigh:  # always with one index, so the ledger repeats its first answer
            cells = site.ask(Histogram(CELLS, ["group", "label"], index=0))
            cell_weights = reweighing(cells.values, np.sqrt(cells.variance or 0))
        return site.ask(Train(share=share, cell_weights=cell_weights))

    def _send_weight(self, site: SiteView) -> Payload:
        before = site.memory.get("weight", np.array([site.share]))
        mean = site.state.sums["gap-distance"] / site.state.sums["measured"].clip(1)
        excess = np.nan_to_num(site.memory["distance"] - mean)
        weight = site.memory["weight"] = np.maximum(0.0, before - self.config.fairfed_beta * excess)
        return {"weight": weight, "weighted": (weight > 0).astype(np.int64)}


def reweighing(counts: np.ndarray, deviation: float) -> np.ndarray:
    """P(group)·P(label) / P(group, label). A count within the noise cannot make a huge weight."""
    cells = np.maximum(counts, 0)
    expected = cells.sum(1, keepdims=True) * cells.sum(0) / max(cells.sum(), 1)
    return np.asarray(np.maximum(expected, deviation) / np.maximum(cells, max(deviation, 1)))


def gap_distance(own: np.ndarray, pooled: np.ndarray, deviation: float, positive: int) -> float:
    """How far a client's differences in true-positive rate are from the federation's.

    It is the mean over all pairs of groups, and over all classes if there are more than two.
    Without any pair to compare, it is the distance in accuracy. A client that shows no rows with
    a group has none, and keeps its weight.
    """
    classes = own.shape[-1]
    mine, everyone = Margins.of(own), Margins.of(pooled)
    if own.sum() <= 4 * deviation * np.sqrt(own.size):
        return np.nan
    excess = mine.true_positive_rates.clip(0, 1) - everyone.true_positive_rates.clip(0, 1)
    excess[mine.actual <= 2 * deviation * np.sqrt(classes)] = np.nan
    first, second = np.triu_indices(len(own), k=1)
    judged = [positive] if classes == 2 else slice(None)
    distances = np.abs(excess[first] - excess[second])[:, judged]
    if np.isfinite(distances).any():
        return float(np.nanmean(distances))
    accuracies = [np.clip(m.correct.sum() / max(m.rows.sum(), 1), 0, 1) for m in (mine, everyone)]
    return float(abs(accuracies[0] - accuracies[1]))


def _count_confusion(site: SiteView) -> Answer:
    answer = site.ask(Histogram(CONFUSION, ["group", "label", "prediction"]))
    site.memory.update(confusion=answer.values, deviation=np.sqrt([answer.variance or 0]))
    return answer


def _send_distance(site: SiteView) -> Payload:
    own, pooled = site.memory["confusion"], site.state.sums[CONFUSION]
    distance = gap_distance(own, pooled, site.memory["deviation"][0], site.state.spec.positive)
    site.memory["distance"] = kept = np.array([distance])
    return {"gap-distance": np.nan_to_num(kept), "measured": np.isfinite(kept).astype(np.int64)}
