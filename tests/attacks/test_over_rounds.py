from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import secure_dbfed
from secure_dbfed.attacks import over_rounds
from secure_dbfed.attacks.whitening import DenseLayers
from secure_dbfed.attacks.whole_run import RunAudit
from secure_dbfed.core.guard import PrivacyGuard
from secure_dbfed.models.objective import objective_of
from secure_dbfed.models.weights import get_weights
from secure_dbfed.stages.network.trainer import Trainer
from tests.attacks.audited import target_of

SETTINGS = {"clients": 3, "local_steps": 1, "rounds": 12, "model": "mlp", "device": "cpu"}


def rows(count=1800):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(count, 30, generator=generator)
    labels = (inputs[:, 0] + torch.randn(count, generator=generator) > 0).long()
    return inputs, labels, (torch.arange(count) % 4 == 0).long()


def trained(folder, **settings):
    run = secure_dbfed.train(SETTINGS | settings, data=rows(), out=folder)
    return target_of(run, data=rows())


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("plain"), batch_size=200)


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("private"), dp_epsilon=0.5, batch_size=200)


def attacked(target):
    audit = RunAudit(target, 1e-4, np.random.default_rng(0))
    return ([site[0] for site in each] for each in (audit.over_rounds(), audit.counts()))


def test_without_dp_every_site_gives_away_its_members_and_its_mix(plain):
    members, counts = attacked(plain)
    assert [finding["client"] for finding in members] == ["client-0", "client-1", "client-2"]
    assert all(f["verdict"] == "leak" and f["true_positive_rate"] > 0.05 for f in members)
    assert all(f["verdict"] == "leak" and f["score"] == pytest.approx(1) for f in counts)


def test_dp_holds_the_attack_near_chance_and_a_step_without_noise_does_not(private, monkeypatch):
    members, counts = attacked(private)
    assert all(f["score"] < 0.58 < f["control_score"] for f in members)
    assert all(f["true_positive_bound"] == pytest.approx(0.0165, abs=2e-4) for f in members)
    assert all(f["score_bound"] == pytest.approx(0.622, abs=0.003) for f in members)
    assert all(finding["score"] < 0.98 < finding["control_score"] for finding in counts)
    monkeypatch.setattr(PrivacyGuard, "_add_noise", lambda *_: None)
    members, _ = attacked(private)
    assert all(f["true_positive_rate"] > 2 * f["true_positive_bound"] for f in members)


def test_updates_that_ignore_the_lottery_are_no_leak(plain, monkeypatch):
    draw = over_rounds._Lottery.drawn

    def rigged(rows, most, generator):
        return replace(draw(rows, most, generator), trained=draw(rows, most, generator).trained)

    monkeypatch.setattr(over_rounds._Lottery, "drawn", rigged)
    members, _ = attacked(plain)
    assert all(f["verdict"] == "inconclusive" and abs(f["score"] - 0.5) < 0.06 for f in members)


def test_a_lottery_keeps_each_persons_rows_together(plain):
    people = np.arange(len(plain.rows)) // 4
    lottery = over_rounds._Lottery.drawn(
        replace(plain.rows, people=people), 200, np.random.default_rng(0)
    )
    assert set(np.bincount(lottery.suspect_of_row)) == {4} and len(lottery.members) == 50
    is_trained = np.isin(lottery.listed.people, lottery.trained.people)
    assert is_trained.tolist() == lottery.members[lottery.suspect_of_row].tolist()


def test_a_run_that_sends_no_counts_by_group_has_none_to_attack(tmp_path):
    _, counts = attacked(trained(tmp_path, method="fedavg", rounds=2))
    assert {finding["verdict"] for finding in counts} == {"not-applicable"}


def test_a_layer_that_takes_several_vectors_a_row_is_left_out(plain):
    class Pairs(nn.Module):
        def __init__(self):
            super().__init__()
            self.pairs, self.head = nn.Linear(2, 8), nn.Linear(8, objective_of(plain.spec).outputs)

        def forward(self, rows):
            return self.head(self.pairs(rows.reshape(-1, 2)).view(len(rows), -1, 8).mean(1))

    trainer = Trainer(Pairs(), objective_of(plain.spec), plain.simulation.learner.trainer.schedule)
    weights = get_weights(trainer.network)
    (head,) = DenseLayers(trainer, weights, plain.rows).factors(weights, plain.rows, None)
    assert head.inputs.shape == (len(plain.rows), 9)
