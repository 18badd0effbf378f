import pytest
import torch

from tests.methods.reference import (
    assert_close,
    central,
    federated,
    mixture,
    network,
    pooled,
    weights,
)
from tests.samples import triple

UNEVEN = [triple(30, seed=1), triple(70, seed=2), triple(200, seed=3)]


def test_one_client_with_a_full_batch_is_central_training(tmp_path, device):
    run = federated(
        tmp_path, [triple()], network(), method="fedavg", rounds=3, local_epochs=2, device=device
    )
    assert_close(weights(run), weights(central(network(), triple(), steps=6)))
    assert run.report["training"]["device"] == device


def test_one_round_of_adam_is_central_adam(tmp_path):
    settings = {"method": "fedavg", "optimizer": "adam", "lr": 0.01, "local_epochs": 5}
    run = federated(tmp_path, [triple()], network(), rounds=1, **settings)
    expected = central(network(), triple(), 5, optimizer=torch.optim.Adam, lr=0.01)
    assert_close(weights(run), weights(expected))


def test_the_linear_schedule_falls_over_the_whole_run(tmp_path):
    settings = {"method": "fedavg", "lr_schedule": "linear", "rounds": 2, "local_epochs": 2}
    expected = network()
    for rate in (0.5, 0.375, 0.25, 0.125):
        expected = central(expected, triple(), 1, lr=rate)
    assert_close(weights(federated(tmp_path, [triple()], network(), **settings)), weights(expected))


def test_uneven_clients_that_take_one_step_a_round_equal_training_on_the_pool(tmp_path):
    run = federated(tmp_path, UNEVEN, network(), method="fedavg", rounds=4)
    assert_close(weights(run), weights(central(network(), pooled(UNEVEN), steps=4)))


def test_a_round_is_the_mean_of_the_clients_models_by_rows(tmp_path):
    run = federated(tmp_path, UNEVEN, network(), method="fedavg", rounds=1, local_epochs=5)
    own = [central(network(), rows, steps=5) for rows in UNEVEN]
    assert_close(weights(run), mixture(own, [30, 70, 200]))


@pytest.mark.parametrize("method", ["dbfed", "fedavg", "fairfed", "local"])
def test_every_method_learns_many_classes_and_groups(tmp_path, method, device):
    clients = [triple(300, classes=4, groups=3, seed=seed) for seed in range(3)]
    settings = {"optimizer": "adam", "lr": 0.03, "batch_size": 32, "rounds": 3, "model": "mlp"}
    test = triple(600, classes=4, groups=3, seed=9)
    report = federated(
        tmp_path, clients, None, test, method=method, device=device, **settings
    ).report
    assert report["accuracy"] > 0.75 > 0.35 > report["majority_class_accuracy"]
    assert [len(group["by_class"]) for group in report["groups"]] == [4, 4, 4]
    assert None not in report["fairness"].values()
