import pytest
import torch
from torch import nn

import secure_dbfed
from secure_dbfed.attacks.reconstruction import attack
from tests.attacks.audited import pick, small_run, verdicts
from tests.samples import triple
from tests.workflows.small_runs import QUICK, contents

pytestmark = pytest.mark.slow
ROWS = {"attack": "reconstruction", "scenario": "single-batch"}


@pytest.fixture(autouse=True)
def short_attacks(monkeypatch):
    for space in attack.DEFAULT_ITERATIONS:
        monkeypatch.setitem(attack.DEFAULT_ITERATIONS, space, 120)


def test_dp_stops_what_the_control_shows_and_the_ledgers_stay(tmp_path, device):
    run = small_run(tmp_path, dp_epsilon=1, rounds=1, clients=3, method="fairfed")
    before = contents(run.path)
    audit = secure_dbfed.audit(run, out=tmp_path / "audit", batch_size=2, device=device)
    assert contents(run.path) == before
    assert verdicts(audit, **ROWS, view="coordinator") == {"no-leak-found"}
    assert verdicts(audit, attack="canary") == {"no-leak-found"}


def test_encryption_leaves_the_sum_and_collusion_to_attack(tmp_path):
    run = small_run(tmp_path, encrypt=True, rounds=1, clients=3)
    audit = secure_dbfed.audit(run, batch_size=2)
    hidden = pick(audit, view="coordinator")
    assert {f["verdict"] for f in hidden} == {"inconclusive"}
    assert all(f["score"] is None and "ciphertext" in f["reason"] for f in hidden)
    assert verdicts(audit, **ROWS, view="colluding") == {"leak"}
    assert verdicts(audit, **ROWS, view="participant") == {"leak"}


def test_images_are_shown_beside_their_reconstructions(tmp_path, device):
    settings = QUICK | {"dataset": "digits", "rounds": 1, "batch_size": 512, "lr": 0.005}
    audit = secure_dbfed.audit(secure_dbfed.train(settings, out=tmp_path), device=device)
    (finding,) = pick(audit, **ROWS, view="coordinator")
    assert (finding["verdict"], finding["measure"]) == ("leak", "PSNR (dB)")
    assert 'src="data:image/png;base64,' in (tmp_path / "audit.html").read_text(encoding="utf-8")


def test_a_network_that_an_attack_cannot_handle_gets_no_clean_bill(tmp_path):
    def model(inputs, outputs):
        return nn.Sequential(
            nn.BatchNorm1d(inputs),
            nn.Unflatten(1, (inputs, 1)),
            nn.Conv1d(inputs, outputs, 1),
            nn.Flatten(),
        )

    data, settings = triple(), QUICK | {"rounds": 1, "clients": 1}
    run = secure_dbfed.train(settings, data=data, model=model, out=tmp_path)
    with pytest.raises(secure_dbfed.InputError, match="model="):
        secure_dbfed.audit(run, data=data)
    state = torch.get_rng_state()
    audit = secure_dbfed.audit(run, data=data, model=model, batch_size=1)
    assert torch.equal(state, torch.get_rng_state())
    assert verdicts(audit, attack="reconstruction") == {"inconclusive"}
    assert all(f["reason"] for f in pick(audit, verdict="inconclusive"))
    assert (
        "BatchNorm" in pick(audit, attack="group-inference", scenario="single-batch")[0]["reason"]
    )


@pytest.mark.parametrize("method", ["dbfed", "fedavg"])
def test_a_run_with_a_fairness_target_leaks_and_its_page_says_so(tmp_path, method):
    run = small_run(tmp_path, method=method, fair="demographic-parity", rounds=1)
    assert any("give away the attribute" in warning for warning in run.report["warnings"])
    audit = secure_dbfed.audit(run, batch_size=1)
    (rows,) = pick(audit, **ROWS, view="coordinator")
    (groups,) = pick(audit, attack="group-inference", scenario="single-batch", view="coordinator")
    assert rows["verdict"] == groups["verdict"] == "leak"
    assert groups["score"] > 0.95 > groups["plain_head_score"]
    assert "Leaks found" in (run.path / "report.html").read_text("utf-8")
