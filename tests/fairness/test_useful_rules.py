"""From the data to the report: a rule stays useful, and says whom it leaves out."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import secure_dbfed
from tests.cli.calling import document, refusal, succeeds, words

PARITY = ["--fair", "demographic-parity", "--max-gap", 0.05]
GAP = "demographic_parity_gap"


def people(rows=3000, outliers=20, seed=0):
    """Sex says nothing of the outcome, but the few people of sex X are all clear positives."""
    generator = np.random.default_rng(seed)
    a, b = generator.normal(size=(2, rows))
    sex = generator.choice(["F", "M"], rows)
    a[:outliers], b[:outliers], sex[:outliers] = 2, 2, "X"
    positive = a + b + generator.normal(0, 0.3, rows) > 0
    return pd.DataFrame({"a": a, "b": b, "sex": sex, "y": np.where(positive, "yes", "no")})


@pytest.fixture
def training(tmp_path):
    people().to_csv(tmp_path / "train.csv", index=False)
    people(seed=1).to_csv(tmp_path / "test.csv", index=False)
    files = ["--data", tmp_path / "train.csv", "--test", tmp_path / "test.csv"]
    schedule = ["--rounds", 4, "--local-epochs", 1, "--batch-size", 64, "--lr", 0.03]
    columns = ["--target", "y", "--sensitive", "sex"]
    return ["train", *files, *columns, *schedule, "--clients", 2, "--out", tmp_path / "run"]


def share_selected(report):
    groups = [group for group in report["groups"] if group["rows"]]
    return np.average([g["selection_rate"] for g in groups], weights=[g["rows"] for g in groups])


def test_under_dp_a_tiny_group_costs_no_accuracy_and_rules_out_met(training):
    report = document(*training, *PARITY, "--dp-epsilon", 8)
    target = report["fair_target"]
    assert report["accuracy"] > 0.88 and target["gap"] < 0.06
    assert "(other)" in target["unmeasured_groups"] and target["verdict"] == "inconclusive"


def test_a_tiny_group_costs_no_accuracy_and_is_not_hidden(training, tmp_path):
    report = document(*training, *PARITY)
    target = report["fair_target"]
    assert report["accuracy"] > 0.88 and target["accuracy_paid"] < 0.02
    assert report["small_groups"] == target["fit"]["groups_left_out"] == ["X"]
    assert report["fairness_among_large_groups"][GAP] < 0.06 < 0.4 < report["fairness"][GAP]
    assert target["gap"] == report["fairness"][GAP] and target["verdict"] != "met"
    assert any("'X'" in text and "--min-group-size" in text for text in report["warnings"])
    again = secure_dbfed.load(tmp_path / "run").evaluate(tmp_path / "test.csv")
    assert again["fairness_among_large_groups"] == report["fairness_among_large_groups"]
    shown = words(succeeds("report", tmp_path / "run", "--out", tmp_path / "page").stdout)
    assert "Without the small groups 'X'" in shown


@pytest.mark.parametrize("options", [PARITY, ["--method", "fedavg"], ["--method", "local"]])
@pytest.mark.parametrize(("least", "small"), [(5, []), (50, ["X"])])
def test_the_user_says_which_groups_are_small(training, options, least, small):
    report = document(*training, *options, "--min-group-size", least)
    assert report["small_groups"] == small
    assert (report["fairness_among_large_groups"] == report["fairness"]) == (not small)


def test_the_user_chooses_the_share_selected(training):
    report = document(*training, *PARITY, "--select-share", 0.2)
    assert share_selected(report) == pytest.approx(0.2, abs=0.03)
    assert report["fairness_among_large_groups"][GAP] < 0.06


@pytest.mark.parametrize(
    ("option", "value"), [("--select-share", 0), ("--select-share", 1), ("--min-group-size", -1)]
)
def test_bad_values_are_refused(option, value):
    assert option in refusal("train", *PARITY, option, value)


def census(real_data, out):
    files = [real_data / f"acs/income_{part}.csv" for part in ("train", "test")]
    columns = ["--target", "high", "--sensitive", "SEX", "--sensitive", "RAC1P"]
    return ["train", "--data", files[0], "--test", files[1], *columns, *PARITY, "--out", out]


@pytest.mark.slow
def test_a_private_rule_for_eight_groups_still_selects_people(real_data, tmp_path):
    report = document(*census(real_data, tmp_path), "--dp-epsilon", 8)
    target = report["fair_target"]
    assert share_selected(report) >= 0.2
    assert target["gap"] <= target["before"]["fairness"][GAP] / 2


@pytest.mark.slow
def test_the_process_writes_only_json(real_data, tmp_path):
    command = [sys.executable, "-m", "secure_dbfed", *census(real_data, tmp_path), "--json"]
    output = subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
    assert json.loads(output)["fair_target"]
