"""What an earlier release began is finished as that release would have finished it."""

import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file

import secure_dbfed
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.deploy.record import Record
from secure_dbfed.sweeps.folder import SweepFolder
from tests.cli.calling import document, succeeds, words
from tests.deploy.parties import SITES, attempt, write_roster
from tests.methods.reference import assert_close, weights

METHODS = pytest.mark.parametrize("method", ["dbfed", "fedavg", "fairfed", "local"])


def released_weights(stored, method):
    return load_file(stored / f"seeded-{method}/model.safetensors")


def charges(folder):
    return {path: Ledger(path).charges() for path in folder.rglob("ledger/*.json")}


def assert_only_grown(before):
    assert any(before.values())
    assert all(Ledger(path).charges()[: len(old)] == old for path, old in before.items())


@METHODS
@pytest.mark.usefixtures("released_split")
def test_a_seeded_run_gives_the_released_weights(stored, method):
    run = secure_dbfed.train(stored / f"seeded-{method}/config.toml", out=stored / "again")
    assert_close(weights(run), released_weights(stored, method), 1e-4)  # processors round apart


@METHODS
def test_a_resumed_run_gives_the_released_weights(stored, method):
    run = secure_dbfed.resume(stored / f"stopped-{method}")
    assert_close(weights(run), released_weights(stored, method), 1e-4)


@pytest.mark.parametrize(("name", "lost"), [("stopped-private", 3), ("stopped-defaults", 5)])
def test_a_private_run_forfeits_its_paid_round_and_keeps_its_plan(stored, name, lost):
    before = charges(stored / name)
    settings = json.loads((stored / name / "run.json").read_text())["settings"]
    report = document("train", "--resume", stored / name)
    assert_only_grown(before)
    assert report["training"]["forfeited_rounds"] == [lost] and report["privacy"]["epsilon"] <= 8
    assert all(report["training"][n] == settings[n] for n in ("rounds", "local_epochs", "lr"))


def test_an_audit_is_shown_with_its_run(stored):
    found = json.loads((stored / "audited/audit.json").read_text())["findings"]
    shown = document("report", stored / "audited")["audit"]
    assert [one["verdict"] for one in shown] == [one["verdict"] for one in found]


@pytest.mark.slow
def test_a_stored_run_can_be_audited(stored):
    found = json.loads((stored / "audited/audit.json").read_text())["findings"]
    again = secure_dbfed.audit(stored / "audited", batch_size=1)["findings"]
    before, now = (
        {(one["attack"], one["view"], one["scenario"], one["round"]) for one in findings}
        for findings in (found, again)
    )
    assert len(before) == 32 and before <= now


def test_a_finished_sweep_is_shown_and_spends_nothing_more(stored):
    report, before = (
        json.loads((stored / "sweep/report.json").read_text()),
        charges(stored / "sweep"),
    )
    assert f"{report['runs'][0]['accuracy']:.3f}" in words(
        succeeds("report", stored / "sweep").stdout
    )
    again = document("sweep", "--resume", stored / "sweep")
    assert [run["accuracy"] for run in again["runs"]] == [r["accuracy"] for r in report["runs"]]
    assert charges(stored / "sweep") == before


@pytest.mark.slow
def test_an_interrupted_sweep_goes_on_with_the_defaults_that_it_began_with(stored):
    before = charges(stored / "stopped-sweep")
    report = document("sweep", "--resume", stored / "stopped-sweep")
    assert_only_grown(before)
    assert len(report["runs"]) == 4 and not report["failures"]
    schedules = {(r["training"]["rounds"], r["training"]["local_epochs"]) for r in report["runs"]}
    assert schedules == {(30, 1)}


def test_an_older_sweep_on_a_frozen_backbone_keeps_to_one_depth(stored):
    folder = SweepFolder(stored / "stopped-sweep")
    content = json.loads(folder.manifest.read_text())
    content["settings"] |= {"pretrained": True, "freeze_backbone": True}
    folder.manifest.write_text(json.dumps(content))
    assert folder.read_manifest().settings["feature_depths"] == 1


def test_interrupted_sites_finish_and_pay_their_lifetime_ledgers_once(stored):
    folder = write_roster(stored / "federation")
    before = charges(folder)
    lifetimes = {path: path.read_bytes() for path in folder.glob("*-lifetime.json")}
    result = attempt(folder).run(Record.read(folder / "coordinator").offer)
    assert result["forfeited_rounds"] == [3] and result["settings"]["rounds"] == 30
    assert_only_grown(before)
    assert len(lifetimes) == 3 and all(p.read_bytes() == old for p, old in lifetimes.items())
    assert len({(folder / f"run-{s}/model.safetensors").read_bytes() for s in SITES}) == 1
    assert secure_dbfed.load(folder / "run-north").report["encryption"]["keys"] == "unmasked"


def test_kits_open_until_they_expire(stored, monkeypatch):
    pytest.importorskip("cryptography")
    from secure_dbfed.deploy import kit

    then = datetime(2027, 1, 15, tzinfo=UTC)
    monkeypatch.setattr(kit, "datetime", SimpleNamespace(now=lambda zone: then))
    assert kit.Kit.read(stored / "kits/coordinator", "coordinator").card.sites == SITES
    assert kit.Kit.read(stored / "kits/north", "site").address == "localhost:8002"
