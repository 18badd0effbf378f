"""`--local-steps`: with 1, sites sum their gradients and all take the same step."""

import numpy as np
import pytest
import torch
from torch import nn

import secure_dbfed
from secure_dbfed import BudgetError, InputError, TrainConfig
from secure_dbfed.core import guard
from secure_dbfed.deploy.coordinator import SilenceError
from secure_dbfed.federation.messages import Turn
from tests.attacks.audited import small_run, target_of
from tests.deploy.parties import SITES, attempt, offer_in, simulated, write_sites
from tests.methods.reference import (
    assert_close,
    central,
    federated,
    mixture,
    network,
    pooled,
    weights,
)
from tests.privacy.kit import guard_of, ledgers_of
from tests.runs.small_runs import on_file, train_until
from tests.samples import triple

SUMMED = {"local_epochs": None, "local_steps": 1}
UNEQUAL = [triple(rows, seed=rows) for rows in (5, 40, 255)]


@pytest.mark.parametrize(("name", "kind"), [("adam", torch.optim.Adam), ("sgd", torch.optim.SGD)])
@pytest.mark.parametrize("encrypt", [False, True])
def test_a_summed_step_is_the_pooled_step(tmp_path, name, kind, encrypt, device):
    settings = {"method": "fedavg", "optimizer": name, "lr": 0.05, "weight_decay": 0.1}
    settings |= SUMMED | {"encrypt": encrypt, "device": device}
    run = federated(tmp_path, UNEQUAL, network(), rounds=6, **settings)

    def stepper(parameters, lr):
        return kind(parameters, lr, weight_decay=0.1)

    expected = central(network(), pooled(UNEQUAL), 6, optimizer=stepper, lr=0.05)
    assert_close(weights(run), weights(expected))
    assert run.report["training"]["schedule"] == "summed-step"


def test_several_local_steps_are_averaged_as_epochs_are(tmp_path):
    settings = SUMMED | {"method": "fedavg", "local_steps": 3}
    run = federated(tmp_path, UNEQUAL, network(), rounds=1, **settings)
    own = [central(network(), rows, steps=3) for rows in UNEQUAL]
    assert_close(weights(run), mixture(own, [5, 40, 255]))
    assert run.report["training"]["schedule"] == "local-training"


def test_running_statistics_are_averaged_and_take_no_step(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(6, momentum=1.0), nn.Linear(6, 2))
    run = federated(tmp_path, UNEQUAL, model, rounds=2, **SUMMED | {"optimizer": "adam"})
    mean = pooled(UNEQUAL)[0].mean(0)
    np.testing.assert_allclose(weights(run)["0.running_mean"], mean, atol=1e-6)


@pytest.mark.parametrize("encrypt", [False, True])
def test_the_sum_carries_every_sites_full_noise_at_one_rate(tmp_path, monkeypatch, encrypt):
    draws, sample = [], guard.poisson_sample
    monkeypatch.setattr(guard, "poisson_sample", lambda g, *a: draws.append(a) or sample(g, *a))
    # No row has a gradient in these weights, so they move by the noise alone.
    blank = [(torch.zeros(len(labels), 4000), labels, groups) for _, labels, groups in UNEQUAL]
    model = nn.Linear(4000, 2)
    settings = {"method": "fedavg", "batch_size": 25, "dp_epsilon": 2, "dp_clip_norm": 3}
    run = federated(tmp_path, blank, model, rounds=1, **SUMMED | settings | {"encrypt": encrypt})

    (step,) = {ledger.plan.release("dp-sgd") for ledger in ledgers_of(tmp_path)}
    assert draws == [(rows, step.sample_rate) for rows in (5, 40, 255)]
    assert step.sample_rate == pytest.approx(0.25, rel=0.2)
    moved = weights(run)["weight"] - weights(model)["weight"]
    expected = (
        0.5
        * step.noise_multiplier
        * 3
        * np.sqrt(3)
        / (step.sample_rate * run.report["data"]["training_rows"])
    )
    assert moved.std() == pytest.approx(expected, rel=0.04)


def test_a_resumed_run_keeps_adams_moments(tmp_path):
    settings = on_file(tmp_path, rounds=70, **SUMMED)
    resumed = secure_dbfed.resume(train_until(2 * 40 + 1, settings, tmp_path / "stopped"))
    assert_close(weights(resumed), weights(secure_dbfed.train(settings, out=tmp_path / "whole")), 0)


def test_rounds_are_paid_in_blocks_and_a_broken_block_is_forfeited(tmp_path):
    settings = on_file(tmp_path, rounds=70, dp_epsilon=8, **SUMMED)
    stopped = train_until(2 * 4, settings, tmp_path / "run")  # in round 5
    assert [ledger.trained_rounds() for ledger in ledgers_of(stopped)] == [[1, 2, 3, 4, 5, 6]] * 2
    report = secure_dbfed.resume(stopped).report
    assert report["training"]["forfeited_rounds"] == [4, 5, 6]
    assert all(ledger.trained_rounds() == [*range(1, 71)] for ledger in ledgers_of(stopped))
    assert 0.95 * 8 <= report["privacy"]["epsilon"] <= 8


def test_a_prepaid_round_is_trained_once_and_only_by_the_guard_that_paid(tmp_path):
    def train(own, round_):
        return list(own.gradients(round_, 100, lambda sample, norm: torch.zeros(3)))

    paying = guard_of(tmp_path / "ledger.json", rounds=3)
    with pytest.raises(BudgetError, match="used up"):
        paying.prepay_all([paying], [1, 2, 3, 4])
    paying.prepay_all([paying], [1, 2])
    assert len(train(paying, 1)) == 4
    for own, round_ in (paying, 1), (guard.PrivacyGuard(paying.ledger), 2):
        with pytest.raises(BudgetError, match="never repeated"):
            train(own, round_)


def test_unequal_sites_on_their_own_machines_train_the_simulations_model(tmp_path):
    sites, settings = write_sites(tmp_path, (60, 300, 900)), {"local_steps": 1, "rounds": 40}
    attempt(sites).run(offer_in(sites, settings | {"encrypt": True}))
    whole = secure_dbfed.train(simulated(sites, settings), out=sites / "whole")
    assert_close(weights(secure_dbfed.load(sites / "run-north")), weights(whole), 1e-3)


def test_private_sites_forfeit_a_block_together_and_end_with_one_model(tmp_path):
    sites = write_sites(tmp_path, (60, 300, 900))
    offer = offer_in(sites, {"local_steps": 1, "rounds": 40, "dp_epsilon": 8})
    turn = Turn(exchange="update", round=4, phase="receive")
    with pytest.raises(SilenceError):
        attempt(sites, cut=lambda site, request: (site, request) == ("south", turn)).run(offer)
    result = attempt(sites).run(offer)
    assert result["forfeited_rounds"] == [3, 4]
    assert len({str(site["releases"]) for site in result["sites"]}) == 1
    assert len({(sites / f"run-{site}/model.safetensors").read_bytes() for site in SITES}) == 1


def test_the_audit_replays_the_gradient_that_was_sent(tmp_path):
    settings = SUMMED | {"rounds": 1, "optimizer": "sgd", "weight_decay": 0.0, "lr": 0.5}
    target = target_of(small_run(tmp_path, **settings))
    replay = target.replay(1)
    sent = [replay.update(client, rows) for client, rows in enumerate(target.sites)]
    assert replay.rates(len(target.rows)) == (1.0,)
    for name, final in target.final.items():
        mean = np.average([update[name] for update in sent], 0, list(map(len, target.sites)))
        np.testing.assert_allclose(replay.start[name] + 0.5 * mean, final, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"local_epochs": 1}, "Give only one"), ({"method": "local"}, "sends nothing")],
)
def test_what_has_no_meaning_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        TrainConfig(local_steps=1, **settings)
