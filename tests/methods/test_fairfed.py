import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn

from secure_dbfed.methods.fairfed import gap_distance, reweighing
from tests.methods.reference import assert_close, central, federated, mixture, network, weights
from tests.samples import triple

# [group][true][predicted], with F = the true-positive rate of group 0 less that of group 1.
CONFUSIONS = np.array(
    [
        [[[10, 0], [1, 9]], [[10, 0], [7, 3]]],  # 40 rows, F = .9 - .3 = .6
        [[[5, 0], [4, 6]], [[5, 0], [5, 5]]],  # 30 rows, F = .6 - .5 = .1
        [[[10, 0], [5, 5]], [[10, 0], [0, 0]]],  # 30 rows, F undefined, accuracy 25/30
    ]
)
# Pooled: F = 20/30 - 8/20 = 4/15, and accuracy 78/100.
# Distances: |4/15 - .6| = 1/3, |4/15 - .1| = 1/6, |25/30 - .78| = 4/75. Their mean is 83/450.
DISTANCES = [1 / 3, 1 / 6, 4 / 75]


def sign_model():
    """Predicts class 1 where the first input is positive."""
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.tensor([[-1.0, 0.0], [1.0, 0.0]])
    return model


def rows_with(confusion):
    cells = np.argwhere(confusion).repeat(confusion[confusion > 0], axis=0)
    groups, labels, predicted = torch.from_numpy(cells).T
    return torch.stack([2.0 * predicted - 1, groups + 1.0], 1), labels, groups


def test_distances_worked_on_paper():
    found = [gap_distance(own, CONFUSIONS.sum(0), 0.0, 1) for own in CONFUSIONS]
    assert found == pytest.approx(DISTANCES)


@pytest.mark.parametrize(
    ("beta", "shares"),
    [
        (1, [113, 143, 194]),  # in 450ths: 180 - 67, 135 + 8, 135 + 59
        (3, [0, 159, 312]),  # 180 - 201 stops at zero, and the rest are scaled to sum to 1
    ],
)
def test_a_round_worked_on_paper(tmp_path, beta, shares):
    clients = list(map(rows_with, CONFUSIONS))
    settings = {"method": "fairfed", "fairfed_beta": beta, "reweigh": False}
    run = federated(tmp_path, clients, sign_model(), rounds=1, **settings)
    own = [central(sign_model(), rows, steps=1) for rows in clients]
    assert_close(weights(run), mixture(own, shares))


def test_client_weights_carry_over_from_round_to_round(tmp_path):
    # The steps are too small to change a prediction, so round 2 moves the weights as far again.
    clients, expected = list(map(rows_with, CONFUSIONS)), sign_model()
    for shares in ([113, 143, 194], [46, 151, 253]):
        mean = mixture([central(expected, rows, steps=1, lr=0.1) for rows in clients], shares)
        expected.weight.data = torch.tensor(mean["weight"]).float()
    settings = {"method": "fairfed", "fairfed_beta": 1, "reweigh": False, "lr": 0.1}
    run = federated(tmp_path, clients, sign_model(), rounds=2, **settings)
    assert_close(weights(run), weights(expected))


def test_the_distance_for_many_groups_is_the_mean_over_pairs():
    def with_recalls(*found):
        return np.array([[[10, 0], [10 - hits, hits]] for hits in found])

    # The client's recalls exceed the pool's by .3, 0 and -.1: the pairs differ by .3, .4 and .1.
    distance = gap_distance(with_recalls(8, 5, 4), with_recalls(5, 5, 5), 0.0, 1)
    assert distance == pytest.approx(0.8 / 3)


def test_the_distance_for_many_classes_is_the_mean_over_classes():
    everyone = np.array([10 * np.eye(3)] * 2)
    own = everyone.copy()
    own[0, 0] = [4, 6, 0]  # one class of three has a gap, of .6
    assert gap_distance(own, everyone, 0.0, 2) == pytest.approx(0.2)


def test_without_beta_and_reweighing_it_is_fedavg(tmp_path, device):
    clients = [triple(rows, seed=rows) for rows in (40, 70, 120)]
    settings = {"optimizer": "adam", "lr": 0.02, "batch_size": 16, "rounds": 3, "device": device}
    settings |= {"fairfed_beta": 0, "reweigh": False}
    ours, plain = (
        federated(tmp_path / method, clients, network(), method=method, **settings)
        for method in ("fairfed", "fedavg")
    )
    assert_close(weights(ours), weights(plain))


def test_reweighing_worked_on_paper_scales_each_rows_loss(tmp_path):
    # Groups of 20 and 10 rows; classes of 20 and 10 rows; cells of 10, 10, 10 and 0 rows.
    by_cell = torch.tensor([[20 * 20 / 30 / 10, 20 * 10 / 30 / 10], [10 * 20 / 30 / 10, 0]])

    def weighted(logits, labels, groups):
        losses = nn.functional.cross_entropy(logits, labels, reduction="none")
        return (losses * by_cell[groups, labels]).mean()

    rows = rows_with(CONFUSIONS[2])
    run = federated(tmp_path, [rows], sign_model(), method="fairfed", rounds=2)
    assert_close(weights(run), weights(central(sign_model(), rows, 2, weighted)))


@given(arrays(np.int64, (3, 4), elements=st.integers(1, 500)))
def test_reweighing_makes_group_and_label_independent(counts):
    independent = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    np.testing.assert_allclose(counts * reweighing(counts, 0.0), independent)
