import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from secure_dbfed.attacks.reconstruction.labels import labels_and_groups, likely_cells
from secure_dbfed.attacks.reconstruction.observation import read_evidence
from secure_dbfed.attacks.reconstruction.replica import Replica
from secure_dbfed.attacks.reconstruction.spaces import Vectors
from secure_dbfed.models.objective import Objective
from tests.attacks.observed import OBJECTIVE, network_for, observe

SPACE = Vectors((10,))
WIDE = Objective(classes=9, slices=4)
optimizers, decays = st.sampled_from(["adam", "sgd"]), st.sampled_from([0, 1e-4, 1e-2])


def infer_cells(seen, space):
    evidence = read_evidence(seen)
    cells = likely_cells(seen, evidence, Replica(seen, evidence), space, seen.rows)
    return labels_and_groups(seen.objective, cells)


def rows_of(count, seed):
    return torch.randn(count, 10, generator=torch.Generator().manual_seed(seed))


def true_gradient(inputs, labels, groups):
    network = network_for("mlp", SPACE.shape)
    loss = OBJECTIVE.losses(network(inputs), torch.tensor(labels), torch.tensor(groups)).mean()
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, network.parameters())])


@given(st.integers(0, 1000), decays, st.sampled_from([1e-4, 0.02]))
def test_one_adam_step_brackets_the_true_gradient(seed, decay, lr):
    batch = rows_of(3, seed), [0, 1, 1], [0, 0, 1]
    network = network_for("mlp", SPACE.shape)
    evidence = read_evidence(observe(network, *batch, optimizer="adam", lr=lr, weight_decay=decay))
    gradient, (lower, upper) = true_gradient(*batch), evidence.bounds
    assert (lower - 1e-7 <= gradient).all() and (gradient <= upper + 1e-7).all()
    assert (lower <= evidence.gradient).all() and (evidence.gradient <= upper).all()
    assert evidence.untouched[gradient == 0].all()
    # A full step in the direction of weight decay fits a zero gradient too. One against it cannot.
    pull = decay * evidence.weights
    against = (gradient * pull <= 0) & (gradient.abs() > pull.abs() + 1e-7)
    assert against.any() and not evidence.untouched[against].any()


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_the_replica_gives_the_gradient_that_sgd_sent(smoothing):
    batch = rows_of(2, 0), [2, 0], [0, 1]
    seen = observe(network_for("mlp", SPACE.shape), *batch, weight_decay=0.01)
    evidence, cells = read_evidence(seen), torch.eye(6)[[2, 3]]
    replayed = Replica(seen, evidence, smoothing).gradient(batch[0], cells)
    assert torch.allclose(replayed, true_gradient(*batch), atol=1e-6)
    assert torch.allclose(replayed, evidence.gradient.float(), atol=1e-5)


@given(st.integers(0, 8), st.integers(0, 3), optimizers, decays, st.sampled_from([1, 3]))
def test_one_rows_label_and_group_are_always_found(label, group, optimizer, decay, steps):
    network = network_for("mlp", SPACE.shape, WIDE)
    settings = {"objective": WIDE, "optimizer": optimizer, "weight_decay": decay, "steps": steps}
    found = infer_cells(observe(network, rows_of(1, label), [label], [group], **settings), SPACE)
    assert np.array(found).tolist() == [[label], [group]]


@given(st.lists(st.integers(0, 35), min_size=2, max_size=4, unique=True), optimizers, decays)
def test_a_small_batchs_distinct_cells_are_found(cells, optimizer, decay):
    groups, labels = np.divmod(cells, 9)
    network = network_for("mlp", SPACE.shape, WIDE)
    settings = {"objective": WIDE, "optimizer": optimizer, "weight_decay": decay}
    seen = observe(network, rows_of(len(cells), 0), labels, groups, **settings)
    found_labels, found_groups = infer_cells(seen, SPACE)
    assert sorted(found_labels + 9 * found_groups) == sorted(cells)


def test_repeated_cells_are_counted():
    network = network_for("mlp", SPACE.shape, WIDE)
    seen = observe(network, rows_of(6, 0), [4, 4, 4, 1, 7, 7], [2, 2, 2, 2, 0, 0], objective=WIDE)
    labels, groups = infer_cells(seen, SPACE)
    assert sorted(labels + 9 * groups) == [7, 7, 19, 22, 22, 22]
