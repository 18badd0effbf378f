import re

import pytest
import torch
from torch import nn

import secure_dbfed
from secure_dbfed.attacks.reconstruction import attack
from secure_dbfed.report.audit.findings import counted
from tests.attacks.audited import pick, small_run, target_of, verdicts
from tests.cli.calling import document, refusal, succeeds
from tests.folders import private
from tests.runs.small_runs import QUICK, contents
from tests.samples import COLUMNS, patients, triple
from tests.sweeps.sweeps import command, ledgers, read_json, repeated

pytestmark = pytest.mark.slow
ROWS = {"attack": "reconstruction", "scenario": "single-batch"}
PATIENTS_SCHEMA = """public = true
columns = [
    {name = "age", type = "number", min = 20, max = 90},
    {name = "dose", type = "number", min = 0, max = 5},
    {name = "ward", type = "category", categories = ["east", "north", "west"]},
    {name = "sex", type = "category", categories = ["Female", "Male"]},
    {name = "outcome", type = "category", categories = ["no", "yes"]},
]"""


@pytest.fixture(autouse=True)
def short_attacks(monkeypatch):
    for space in attack.DEFAULT_ITERATIONS:
        monkeypatch.setitem(attack.DEFAULT_ITERATIONS, space, 120)
    monkeypatch.setattr("secure_dbfed.attacks.pipeline.export_onnx", lambda *_, **__: None)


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
    (traps,) = pick(audit, view="coordinator", attack="trap-weights")
    hidden.remove(traps)
    assert traps["refused"] and traps["verdict"] == "no-leak-found"
    assert {f["verdict"] for f in hidden} == {"not-applicable"}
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
    assert verdicts(audit, attack="reconstruction", view="coordinator") == {"inconclusive"}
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


def test_sites_that_differ_are_all_examined_and_a_page_shows_only_their_own_rows(tmp_path):
    rows = patients().assign(ward=lambda frame: frame.index % 2)
    rows["mark"] = rows.ward.map({0: "of-ward-0", 1: "of-ward-1"})
    settings = QUICK | COLUMNS | {"partition": "column:ward", "clients": None, "rounds": 1}
    run = secure_dbfed.train(settings, data=rows, out=tmp_path / "run")
    audit = secure_dbfed.audit(run, data=rows, batch_size=2, time_budget=3600)
    assert sorted(audit["clients_in_depth"]) == ["0", "1"]
    assert sum(finding.get("level", 0) for finding in counted(audit["findings"])) <= 0.01

    audit = secure_dbfed.audit(run, data=rows, batch_size=2, client="1")
    assert {finding["client"] for finding in audit["findings"]} == {"1", None}
    page = (private(run.path) / "audit.html").read_text("utf-8")
    marks = re.findall(r">(.*?)</td>", "".join(re.findall(r"<th>mark</th>(.*?)</tr>", page)))
    assert set(marks[::2]) == {"of-ward-1"}  # each original has its guess beside it


def test_a_sweep_plots_leakage_and_its_runs_can_be_audited(tmp_path):
    budgets = repeated("--dp-epsilon", 0.5, "none")
    options = ["--method", "dbfed", "--seeds", 1, *repeated("--max-gap", 0.05, 0.1), *budgets]
    (schema := tmp_path / "schema.toml").write_text(PATIENTS_SCHEMA)  # too few rows for a draft
    shown = succeeds(*command(tmp_path, *options, "--schema", schema, "--audit")).stdout
    sweep = tmp_path / "sweep"
    report, spent = read_json(sweep / "report.json"), ledgers(sweep)
    leakage = {row["dp_epsilon"]: row["leakage"]["mean"] for row in report["settings"]}
    assert leakage[0.5] < 0.57 < leakage[None] and "Leakage" in shown
    assert "Measured leakage against ε" in (sweep / "report.html").read_text("utf-8")
    assert (sweep / "plots/leakage.png").exists()

    succeeds("sweep", "--resume", sweep)
    assert read_json(sweep / "report.json")["settings"] == report["settings"]
    derived = sweep / "runs/dbfed-eps-0.5-seed-0-demographic-parity-0.1"
    assert verdicts(document("attack", derived), attack="canary") == {"no-leak-found"}
    assert ledgers(sweep) == spent
    assert "one of the folders" in refusal("attack", sweep, "--client", "client-0")


def test_under_shared_noise_the_single_batch_is_still_attacked(tmp_path):
    shared = {"encrypt": True, "noise": "shared", "local_epochs": None, "local_steps": 1}
    audit = secure_dbfed.audit(small_run(tmp_path, dp_epsilon=1, clients=4, **shared), batch_size=2)
    seen = pick(audit, scenario="single-batch", view="colluding")
    assert len(seen) == 6 and all(finding["score"] is not None for finding in seen)
    (rows,) = pick(audit, **ROWS, view="colluding", round=1)
    assert rows["verdict"] != "leak" and rows["control_score"] > rows["score"]


def test_a_tiny_site_does_not_blind_the_audit(tmp_path):
    rows = patients(450).assign(site=["large"] * 250 + ["middle"] * 188 + ["tiny"] * 12)
    settings = QUICK | COLUMNS | {"partition": "column:site", "clients": None, "rounds": 1}
    run = secure_dbfed.train(settings, data=rows, out=tmp_path)
    audit = secure_dbfed.audit(run, data=rows, time_budget=0)
    assert audit["batch_size"] == 8 and audit["clients_in_depth"] != ["tiny"]
    assert verdicts(audit, attack="trap-weights") == {"leak"}
    assert "tiny" in {f["client"] for f in pick(audit, attack="membership-over-rounds")}


def test_a_pooled_run_has_no_coordinator_to_warn_of(tmp_path):
    audit = secure_dbfed.audit(small_run(tmp_path, method="pooled"))
    assert [entry["who"] for entry in audit["summary"]] == ["anyone who has the model"]


def test_under_dp_a_site_may_have_no_rows_or_very_few(tmp_path, monkeypatch):
    monkeypatch.setitem(attack.DEFAULT_ITERATIONS, attack.Rows, 2)
    monkeypatch.setattr("secure_dbfed.attacks.reconstruction_trials._QUICK_TRIALS", 2)
    settings = {"partition": "dirichlet:0.05", "clients": 4, "dp_epsilon": 8, "rounds": 1}
    run = small_run(tmp_path, **settings, seed=112)
    sizes = {name: len(rows) for name, rows in target_of(run).simulation.rows.items()}
    empty = [name for name, size in sizes.items() if not size]
    assert empty and 1 in sizes.values()
    assert None in (group["rows"] for group in run.report["groups"])
    audit = secure_dbfed.audit(run, batch_size=2, time_budget=3600)
    assert set(audit["clients_in_depth"]) == set(audit["clients"]) == sizes.keys() - empty
    assert verdicts(audit, attack="pipeline") == {"no-leak-found"}
    assert "with rows" in refusal("attack", run.path, "--client", empty[0])
