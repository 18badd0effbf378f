import numpy as np
import pytest

import secure_dbfed
from secure_dbfed.attacks.tampering import is_refused, trap_findings
from tests.attacks.audited import small_run, target_of


def trapped(run):
    return trap_findings(target_of(run), 0.01, np.random.default_rng(0))


def test_traps_copy_a_batch_in_clear_and_nothing_through_noise(tmp_path):
    settings = {"dp_epsilon": 8, "rounds": 1, "local_steps": 1, "model": "mlp", "device": "cpu"}
    finding = trapped(secure_dbfed.train(settings, out=tmp_path))["coordinator"]
    assert finding["rows"] == 32 and finding["control_recovered_share"] >= 0.9
    assert finding["recovered_share"] == 0 and finding["score"] < 0.5


def test_verified_sums_stop_the_coordinator_unless_a_site_helps_it(tmp_path):
    views = trapped(small_run(tmp_path, encrypt=True, rounds=1))
    assert views["coordinator"]["refused"] and views["coordinator"]["verdict"] == "no-leak-found"
    assert views["colluding"]["verdict"] == "leak" and views["colluding"]["same_as"] is None


def test_a_coordinator_that_cheats_leaves_only_the_fewest_sites_in_the_sum(tmp_path):
    target = target_of(small_run(tmp_path, encrypt=True, rounds=1, clients=5))
    assert (len(target.bystanders), len(target.fewest_bystanders)) == (3, 1)


def test_the_refusal_rests_on_the_sites_secret(monkeypatch):
    traps = {"weight": np.ones(5, np.float32)}
    assert is_refused(traps)
    monkeypatch.setattr("secrets.token_bytes", bytes)
    assert not is_refused(traps)


@pytest.mark.parametrize(("setting", "value"), [("model", "linear"), ("method", "local")])
def test_without_hidden_units_or_a_coordinator_it_does_not_apply(tmp_path, setting, value):
    (finding,) = trapped(small_run(tmp_path, rounds=1, **{setting: value})).values()
    assert finding["verdict"] == "not-applicable"
