"""FedProx and `pooled`, and the options of `Train` on which such methods are built."""

import copy

import pytest
import torch
from torch.nn import functional

import secure_dbfed
from secure_dbfed import InputError, Method, Train
from tests.methods.reference import (
    assert_close,
    central,
    federated,
    mixture,
    network,
    pooled,
    weights,
)
from tests.runs.small_runs import on_file, train_until
from tests.samples import triple

CLIENTS = [triple(40, seed=1), triple(80, seed=2)]
# So private a run is plain training, but for a little noise.
BARELY_PRIVATE = {"dp_epsilon": 100, "dp_clip_norm": 10}


def proximal(rows, mu, steps):
    model, (inputs, labels, _) = network(), rows
    start, stepper = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(steps):
        stepper.zero_grad()
        pairs = zip(model.parameters(), start.parameters(), strict=True)
        distance = sum((now - then.detach()).square().sum() for now, then in pairs)
        (functional.cross_entropy(model(inputs), labels) + mu / 2 * distance).backward()
        stepper.step()
    return model


@pytest.mark.parametrize("mu", [0, 0.8])
def test_fedprox_is_its_formula(tmp_path, mu, device):
    settings = {"method": "fedprox", "fedprox_mu": mu, "local_epochs": 4, "device": device}
    run = federated(tmp_path, CLIENTS, network(), rounds=1, **settings)
    assert_close(weights(run), mixture([proximal(rows, mu, 4) for rows in CLIENTS], [1, 2]))


def test_the_proximal_term_acts_under_privacy_too(tmp_path):
    rows, settings = triple(9000), {"method": "fedprox", "fedprox_mu": 1.5, "local_epochs": 4}
    run = federated(tmp_path, [rows], network(), rounds=1, **settings | BARELY_PRIVATE)
    assert_close(weights(run), weights(proximal(rows, 1.5, 4)), 2e-3)


@pytest.mark.parametrize("privacy", [{}, BARELY_PRIVATE], ids=["plain", "private"])
def test_a_methods_own_loss_is_what_is_trained(tmp_path, register, privacy):
    class Squared(Method):
        def train(self, site):
            return site.ask(Train(loss=lambda logits, label: (logits - label).square().mean()))

    def loss(logits, labels, groups):
        return functional.mse_loss(logits, functional.one_hot(labels).float())

    rows = triple(9000)
    run = federated(tmp_path, [rows], network(), rounds=2, **register(Squared) | privacy)
    assert_close(weights(run), weights(central(network(), rows, 2, loss)), 2e-3)


def test_pooled_is_central_training(tmp_path, device):
    settings = {"method": "pooled", "rounds": 2, "local_epochs": 3, "device": device}
    run = federated(tmp_path, CLIENTS, network(), **settings)
    assert_close(weights(run), weights(central(network(), pooled(CLIENTS), steps=6)))
    assert run.report["data"]["clients"] == [{"name": "pooled", "rows": 120}]
    assert any("sees every row" in warning for warning in run.report["warnings"])


def test_a_private_pooled_run_has_one_ledger_and_resumes(tmp_path):
    stopped = train_until(1, on_file(tmp_path, method="pooled", dp_epsilon=8), tmp_path / "run")
    report = secure_dbfed.resume(stopped).report
    assert [client["name"] for client in report["privacy"]["clients"]] == ["pooled"]
    assert report["training"]["forfeited_rounds"] == [2]


def test_pooled_has_nothing_to_encrypt():
    with pytest.raises(InputError, match="--method pooled sends nothing to encrypt"):
        secure_dbfed.TrainConfig(method="pooled", encrypt=True)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedprox", "pooled"])
def test_both_learn_adult_at_a_small_budget(tmp_path, method):
    run = secure_dbfed.train({"method": method, "dp_epsilon": 3}, out=tmp_path)
    assert run.report["accuracy"] >= 0.845
