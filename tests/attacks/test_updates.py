import numpy as np
import pytest

import secure_dbfed
from secure_dbfed.attacks.group_trials import GroupTrials
from secure_dbfed.attacks.reconstruction.attack import DEFAULT_ITERATIONS, Rows
from secure_dbfed.attacks.replay import Replay
from secure_dbfed.attacks.updates import UpdateAudit
from secure_dbfed.core.guard import PrivacyGuard
from tests.attacks.audited import small_run, target_of
from tests.runs.small_runs import QUICK
from tests.samples import triple


def test_a_summed_step_is_attacked_as_the_small_batch_that_it_is(tmp_path, monkeypatch):
    monkeypatch.setitem(DEFAULT_ITERATIONS, Rows, 100)
    run = small_run(tmp_path, local_epochs=None, local_steps=1, batch_size=2, model="mlp")
    audit = UpdateAudit(target_of(run), 8, 0.001, np.random.default_rng(0), {})
    coordinator, *_ = audit.findings("reconstruction", "as-trained", 1)
    assert coordinator["verdict"] == "leak" and coordinator["score"] > 0.8
    assert "informed" not in coordinator


@pytest.fixture(scope="module")
def additive(tmp_path_factory):
    settings = {"model": "additive", "dp_epsilon": 1, "clients": 3, "rounds": 2}
    settings |= dict.fromkeys(["local_epochs", "batch_size", "lr"])
    return target_of(small_run(tmp_path_factory.mktemp("additive"), **settings))


def attacked(target, attack, scenario="as-trained"):
    audit = UpdateAudit(target, 8, 0.001, np.random.default_rng(0), {})
    return audit.findings(attack, scenario, 2)[:2]


def test_an_informed_attacker_is_stopped_by_the_noise_and_by_nothing_else(additive, monkeypatch):
    monkeypatch.setattr("secure_dbfed.attacks.reconstruction_trials._QUICK_TRIALS", 8)
    for finding in attacked(additive, "reconstruction"):
        assert finding["informed"] and finding["control_score"] > 0.9 > 0.6 > finding["score"]
    monkeypatch.setattr(PrivacyGuard, "_add_noise", lambda *_: None)
    for finding in attacked(additive, "reconstruction"):
        assert finding["verdict"] == "leak" and finding["score"] > 0.8


def test_an_additive_models_histogram_gives_a_batch_away_without_dp(additive):
    alone, _ = attacked(additive, "reconstruction", "single-batch")
    assert alone["control_p_value"] <= alone["level"]


def test_groups_that_no_column_tells_are_found_by_one_who_holds_the_rest(tmp_path):
    inputs, labels, groups = triple(600, classes=2, groups=2)
    settings = QUICK | {"local_epochs": None, "local_steps": 1, "rounds": 2, "device": "cpu"}
    run = secure_dbfed.train(settings, data=(inputs, labels, groups), out=tmp_path)
    target = target_of(run, data=(inputs, labels, groups))
    trials = GroupTrials(target, 8, np.random.default_rng(0), informed=True)
    replay = target.replay(1).single_batch(8)
    assert trials.run(replay, 0.001)[False].p_value <= 0.001
    assert trials.run(replay, 0.001, plain=True)[False].p_value > 0.001


@pytest.mark.parametrize("attack", ["reconstruction", "group-inference"])
def test_updates_that_show_nothing_are_neither_a_leak_nor_safe(additive, monkeypatch, attack):
    noise = np.random.default_rng(0)

    def uninformative(replay, *_):
        return {n: noise.normal(size=w.shape).astype(np.float32) for n, w in replay.start.items()}

    monkeypatch.setattr(Replay, "update", uninformative)
    assert {finding["verdict"] for finding in attacked(additive, attack)} == {"inconclusive"}
