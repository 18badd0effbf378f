"""What `evaluate` says of its rows, and the page that `report` draws from its folder."""

import numpy as np
import pandas as pd
import pytest

import secure_dbfed
from tests.adaptation.shifted import adapted, elsewhere
from tests.cli.calling import document, refusal, succeeds, words
from tests.samples import patients

NEW = patients(800, seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A private draft gives each attribute the group "(other)", and this rule reads the groups."""
    folder = tmp_path_factory.mktemp("private")
    patients(4000).to_csv(folder / "rows.csv", index=False)
    settings = {"target": "outcome", "sensitive": ["ward", "sex"], "dp_epsilon": 8, "rounds": 10}
    rule = {"fair": "demographic-parity", "known_group": True, "data": folder / "rows.csv"}
    return secure_dbfed.train(settings | rule, out=folder / "run")


def codes(report):
    return [notice["code"] for notice in report["notices"]]


@pytest.mark.parametrize("columns", [["ward", "sex"], ["sex"]])
@pytest.mark.parametrize("others", [0, 3])
def test_other_is_a_group_only_where_it_has_rows(run, columns, others):
    rows = NEW.assign(sex=NEW.sex.mask(NEW.index < others, "X"))
    report = run.evaluate(rows, sensitive=columns)
    names = rows[columns].replace("X", "(other)").agg(" & ".join, axis=1)
    expected = pd.Series(run.predict(rows) == "yes").groupby(names).mean().to_dict()
    assert {g["name"]: g["selection_rate"] for g in report["groups"] if g["rows"]} == expected
    assert len(report["groups"]) == (2 + bool(others)) * (3 if "ward" in columns else 1)
    assert others or "empty-groups" not in codes(report)


def test_the_training_file_is_recognised(run, tmp_path):
    NEW.to_csv(tmp_path / "rows.csv", index=False)
    assert "tested-on-training-rows" in codes(run.evaluate(run.path / "../rows.csv"))
    assert "tested-on-training-rows" not in codes(run.evaluate(tmp_path / "rows.csv"))


def test_report_draws_the_page_of_an_evaluation(run, tmp_path):
    NEW.to_csv(file := tmp_path / "new.csv", index=False)
    folder, asked = tmp_path / "ev", ["--sensitive", "sex", "--importance"]
    printed = succeeds("evaluate", run.path, "--data", file, *asked, "--out", folder).stdout
    assert "exact" in printed and "approximate" not in words(printed)
    assert succeeds("report", folder, "--out", tmp_path / "page").stdout == printed
    page, report = (tmp_path / "page/report.html").read_text(), document("report", folder)
    assert run.report["card"]["model_sha256"] in page and "Importance" in page
    assert f"{report['accuracy']:.3f}" in page and "Approval" not in page
    total = document("report", run.path, folder)["total_privacy"]
    assert (total["runs"], total["epsilon"]) == (1, pytest.approx(run.report["privacy"]["epsilon"]))
    assert "holds an evaluation" in refusal("predict", folder, "--data", file)


def test_that_page_hides_a_group_of_few_people(run, tmp_path):
    NEW.assign(sex=np.where(NEW.index < 7, "X", NEW.sex)).to_csv(tmp_path / "new.csv", index=False)
    given = "--data", tmp_path / "new.csv", "--sensitive", "sex"
    small = document("evaluate", run.path, *given, "--out", tmp_path / "ev")["groups"][-1]
    succeeds("report", tmp_path / "ev", "--out", tmp_path / "page")
    assert small["rows"] == 7 and 0 < small["base_rate"] < 1
    assert f"{small['base_rate']:.3f}" not in (tmp_path / "page/report.html").read_text()


def test_a_copy_that_report_wrote_can_be_drawn_again(run, tmp_path):
    succeeds("report", run.path, "--out", tmp_path / "copy")
    succeeds("report", tmp_path / "copy", "--out", tmp_path / "again")
    assert "Approval" in (tmp_path / "again/report.html").read_text()


def test_an_adaptation_has_such_a_page_too(tmp_path):
    elsewhere().to_csv(file := tmp_path / "new.csv", index=False)
    succeeds("evaluate", adapted(tmp_path / "run").path, "--data", file, "--out", tmp_path / "ev")
    succeeds("report", tmp_path / "ev", "--out", tmp_path / "page")
    assert "new.csv" in (tmp_path / "page/report.html").read_text()
