"""What the release with formats of version 2 began can be finished, and is paid for once."""

import pandas as pd
import pytest

import secure_dbfed
from secure_dbfed.deploy.record import Record
from tests.cli.calling import document
from tests.deploy.parties import FIVE, SITES, attempt
from tests.stored.version_2 import NO_EXTRAS, assert_same_weights, ledgers, unpacked

pytestmark = pytest.mark.slow

FOUR = FIVE[:4]


def contents(folder, pattern):
    found = {path: path.read_bytes() for path in folder.rglob(pattern)}
    assert found
    return found


def assert_only_grown(folder, before):
    now = ledgers(folder)
    assert now != before and any(old["charges"] for old in before.values())
    for name, old in before.items():
        assert NO_EXTRAS | now[name]["plan"] == NO_EXTRAS | old["plan"]
        assert now[name]["charges"][: len(old["charges"])] == old["charges"]


def test_a_resumed_run_gives_the_weights_of_an_unbroken_one(tmp_path):
    folder = unpacked("interrupted", tmp_path)
    assert_same_weights(secure_dbfed.resume(folder / "summed").path, folder / "unbroken")


@pytest.mark.parametrize(
    "name", ["private-summed", "private-epochs", "shared-noise", "key-file", "full-disk"]
)
def test_a_private_run_forfeits_what_it_paid_for_and_pays_its_budget_once(tmp_path, name):
    folder = unpacked("interrupted", tmp_path)
    before, budget = ledgers(folder / name), contents(folder, "budget.json")
    report = document("train", "--resume", folder / name)
    assert_only_grown(folder / name, before)
    assert report["training"]["forfeited_rounds"] == [3] and report["privacy"]["epsilon"] <= 8
    assert contents(folder, "budget.json") == budget
    if name == "private-epochs":
        assert report["privacy"]["lifetime"]["runs"] == 1


def test_a_start_that_was_cut_short_can_be_made_again(tmp_path):
    folder = unpacked("interrupted", tmp_path)
    mark, settings = folder / "unstarted/.starting.json", {"target": "outcome", "sensitive": "sex"}
    assert mark.exists()
    rows = pd.read_csv(folder / "rows.csv")
    run = secure_dbfed.train(settings | {"rounds": 1}, data=rows, out=mark.parent)
    assert run.report["training"]["rounds"] == 1 and not mark.exists()


def test_a_resumed_adaptation_gives_the_weights_of_an_unbroken_one(tmp_path):
    folder = unpacked("adaptation", tmp_path)
    assert_same_weights(secure_dbfed.adapt(resume=folder / "stopped").path, folder / "finished")


def test_a_private_adaptation_goes_on_with_its_ledgers(tmp_path):
    folder = unpacked("adaptation", tmp_path) / "stopped-private"
    before = ledgers(folder)
    report = document("adapt", "--resume", folder)
    assert_only_grown(folder, before)
    assert report["training"]["forfeited_rounds"] == [3] and report["privacy"]["epsilon"] <= 8
    assert "the test rows, whose figures are exact" in report["privacy"]["not_covered"]


@pytest.mark.parametrize(
    ("name", "sites", "lost"), [("roster", FOUR, [2, 4]), ("key-file", SITES, [3])]
)
def test_sites_finish_with_a_roster_and_pay_their_lifetime_ledgers_once(
    tmp_path, name, sites, lost
):
    folder = unpacked("sites", tmp_path) / name
    (folder / "sites.key").unlink(missing_ok=True)
    before, lifetimes = ledgers(folder), contents(folder, "*-lifetime.json")
    result = attempt(folder, sites=sites).run(Record.read(folder / "coordinator").offer)
    assert result["forfeited_rounds"] == lost
    assert_only_grown(folder, before)
    assert len(lifetimes) == len(sites) and contents(folder, "*-lifetime.json") == lifetimes
    assert len({(folder / f"run-{site}/model.safetensors").read_bytes() for site in sites}) == 1
    assert secure_dbfed.load(folder / "run-north").report["encryption"]["keys"] == name


def test_an_interrupted_sweep_goes_on_with_its_ledgers(tmp_path):
    folder = unpacked("sweeps", tmp_path) / "stopped"
    before = ledgers(folder)
    report = document("sweep", "--resume", folder)
    assert_only_grown(folder, before)
    assert len(report["runs"]) == 8 and not report["failures"]
    for privacy in filter(None, [report["privacy"], *(run["privacy"] for run in report["runs"])]):
        assert "the validation rows, whose figures are exact" in privacy["not_covered"]


def test_a_private_run_on_frozen_features_goes_on_with_its_ledgers(tmp_path):
    folder = unpacked("images", tmp_path) / "stopped"
    before = ledgers(folder)
    assert secure_dbfed.resume(folder).report["training"]["forfeited_rounds"] == [3]
    assert_only_grown(folder, before)
