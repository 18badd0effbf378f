"""Runs whose rule an earlier release fitted, or had begun to fit."""

import numpy as np
import pytest

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.stages.rule import CHECK, HISTOGRAM
from secure_dbfed.sweeps.retarget import retarget
from tests.stored.version_2 import unpacked


@pytest.mark.parametrize("name", ["private", "seeded"])
def test_lost_results_are_rebuilt_with_the_stored_rule(tmp_path, name):
    folder = unpacked(name, tmp_path) / "fair"
    kept = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    (folder / "predictions.csv").unlink()
    (folder / "report.json").write_text("{}")
    assert secure_dbfed.resume(folder).report["fair_target"]["applied"]
    for path in (
        folder / "predictions.csv",
        folder / "model.safetensors",
        *folder.glob("ledger/*"),
    ):
        assert path.read_bytes() == kept.get(path, b"")


@pytest.mark.parametrize("name", ["private", "seeded"])
def test_a_lost_rule_is_not_replaced_by_another(tmp_path, name):
    folder = unpacked(name, tmp_path) / "fair"
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="resume with that release"):
        secure_dbfed.resume(folder)


def test_test_counts_of_an_earlier_rule_do_not_pass_for_anothers(tmp_path):
    folder = unpacked("private", tmp_path) / "fair"
    for name in ("report.json", "checksums.json", "model.safetensors", "targets.safetensors"):
        (folder / name).unlink()
    with pytest.raises(InputError, match="resume with that release"):
        secure_dbfed.resume(folder)


def test_its_sums_give_the_run_without_a_rule_and_no_other(tmp_path):
    run = secure_dbfed.load(unpacked("seeded", tmp_path) / "fair")
    plain = retarget(run, tmp_path / "plain", None).report
    assert plain["accuracy"] == run.report["fair_target"]["before"]["accuracy"]
    with pytest.raises(InputError, match="Train again"):
        retarget(run, tmp_path / "other", Target("equalized-odds"))


def test_a_run_that_was_stopped_before_its_fit_spends_its_plan_on_the_new_one(stored):
    report = secure_dbfed.resume(stored / "stopped-private").report
    spent = {one["what"]: one["count"] for one in report["privacy"]["clients"][0]["releases"]}
    assert (spent[HISTOGRAM], spent[CHECK]) == (1, 32)
    assert report["fair_target"]["fit"]["not_applied"] != "not-counted"


def test_answers_to_the_earlier_questions_are_neither_read_nor_paid_for_again(stored):
    folder = stored / "stopped-private"
    ledgers = [Ledger(path) for path in sorted(folder.glob("ledger/*.json"))]
    for ledger in ledgers:
        ledger.charge_histogram(HISTOGRAM, ledger.plan.rounds + 1, lambda: np.ones(64, int))
    ledgers[0].charge_histogram(CHECK, 0, lambda: np.ones(8, int))
    report = secure_dbfed.resume(folder).report
    target = report["fair_target"]
    assert not target["applied"] and target["fit"]["not_applied"] == "not-counted"
    assert "rule-not-applied" in [notice["code"] for notice in report["notices"]]
    paid = [one.what for ledger in ledgers for one in ledger.charges()]
    assert (paid.count(HISTOGRAM), paid.count(CHECK)) == (2, 1)
