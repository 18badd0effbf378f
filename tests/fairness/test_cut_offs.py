"""The search for a cut-off, on made-up scores whose true shares are known."""

import numpy as np
import pytest

from secure_dbfed.fairness import calibration
from secure_dbfed.fairness.criteria import Aim
from secure_dbfed.fairness.cut_offs import LOOKS, Search, aim_notices, selection_of
from secure_dbfed.notices import Code

SHAPES = {
    "smooth": lambda scores: scores,
    "crowded": lambda scores: scores / 300 + 1,
    "ten-values": lambda scores: scores.round().clip(-6, 3),
}


def placed(aim, deviation, seed, shape="smooth", rows=20_000, shift=-2.0):
    """What the cut-off really does to the rows, and what was counted of that."""
    generator = np.random.default_rng(seed)
    risk = generator.normal(shift, 1.8, rows)
    positive, scores = generator.logistic(size=rows) < risk, SHAPES[shape](risk)

    def counts(edges):
        cells = 2 * np.digitize(scores, edges) + positive
        exact = np.bincount(cells, minlength=2 * len(edges) + 2).reshape(-1, 2)
        return exact + generator.normal(0, deviation, exact.shape).round()

    typical = calibration.typical_scores(
        counts(calibration.first_edges(rows, deviation)).sum(1), deviation
    )
    edges = calibration.second_edges(typical, rows, deviation)
    foreseen = calibration.fit_curve(1, typical, edges, counts(edges), deviation**2)
    is_share = aim.figure == "share"
    search = Search(aim, foreseen, deviation * (2**0.5 if is_share else 1), 1.0)
    for _ in range(LOOKS):
        counted = counts(search.edges())
        search.learn(counted.sum(1) if is_share else counted)
    selected = scores >= search.found()
    found = selection_of(counts([search.found()]), deviation, 1.0)
    return selected.mean(), selected[positive].mean(), found, scores


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("aim", [0.002, 0.1, 0.5, 0.97])
def test_exact_counts_give_the_nearest_share_that_can_be_reached(shape, aim):
    share, _, found, scores = placed(Aim("share", aim), 0, 0, shape)
    reachable = np.append(np.unique(-scores, return_counts=True)[1].cumsum() / len(scores), 0)
    assert abs(share - aim) <= np.abs(reachable - aim).min() + 0.0005
    assert found.share == pytest.approx(share, abs=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("aim", [0.3, 0.8, 1.0])
def test_exact_counts_reach_the_recall(shape, aim):
    share, recall, _, _ = placed(Aim("recall", aim), 0, 0, shape)
    assert aim <= recall <= aim + (0.3 if shape == "ten-values" else 0.02)
    assert share < 0.9 or aim == 1


def test_a_recall_that_the_test_rows_surely_miss_is_told():
    def codes(found, missed):
        tested = selection_of(np.array([[5000, missed], [500, found]]), 0, 1)
        return [notice.code for notice in aim_notices(Aim("recall", 0.8), None, tested)]

    assert (codes(770, 230), codes(79, 21)) == ([Code.AIM_MISSED], [])


def test_noisy_counts_come_near_the_share():
    shares = [placed(Aim("share", 0.1), 100, seed)[0] for seed in range(12)]
    assert shares == pytest.approx([0.1] * 12, abs=0.01)


@pytest.mark.parametrize("deviation", [10, 300])
def test_with_a_rare_outcome_noise_errs_towards_more_recall(deviation):
    aim = Aim("recall", 0.8)
    runs = [placed(aim, deviation, seed, shift=-7.6) for seed in range(20)]
    assert sum(recall >= 0.78 for _, recall, _, _ in runs) >= 16
    inside = [
        found.recall_interval[0] <= recall <= found.recall_interval[1]
        for _, recall, found, _ in runs
    ]
    assert sum(inside) >= 18
    if deviation > 100:
        found = runs[0][2]
        assert [one.code for one in aim_notices(aim, found, found)] == [Code.AIM_UNCERTAIN]
