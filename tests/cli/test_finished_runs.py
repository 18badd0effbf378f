"""predict, evaluate and report."""

import json
import shutil

import pandas as pd
import pytest

import secure_dbfed
from secure_dbfed.report import wording
from tests.cli.calling import document, refusal, succeeds, training, words
from tests.samples import patients

ENCRYPTION = {
    "scheme": "BFV",
    "security_bits": 128,
    "upload_bytes": 2_500_000,
    "download_bytes": 900,
    "upload_bytes_per_parameter": 4.12,
    "download_bytes_per_parameter": 5.0,
    "seconds": 1.5,
    "fewest_sites": 3,
    "threat_model": "The coordinator reads nothing.",
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    for method in ("dbfed", "local"):
        succeeds(*training(folder), "--method", method, "--out", folder / method)
    patients(60, seed=1)[["age", "dose", "ward"]].to_csv(folder / "new.csv", index=False)
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path, dirs_exist_ok=True))


def edit_report(run, **fields):
    path = run / "report.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_predict_gives_the_same_rows_to_a_file_a_pipe_and_json(tmp_path):
    expected = secure_dbfed.load("dbfed").predict(patients(60, seed=1)).tolist()
    predict = ["predict", "dbfed", "--data", "new.csv"]
    assert succeeds(*predict, "--out", "new/labels.csv").stdout == ""
    assert pd.read_csv("new/labels.csv").to_dict("list") == {"prediction": expected}
    assert succeeds(*predict).stdout == (tmp_path / "new/labels.csv").read_text()
    assert document(*predict)["predictions"] == expected


def test_a_local_run_needs_a_client_by_name_or_number():
    predict = ["predict", "local", "--data", "rows.csv"]
    assert "--client" in refusal(*predict)
    first, second, named = (document(*predict, "--client", c) for c in (0, 1, "client-1"))
    assert first != second == named
    shown = succeeds("evaluate", "local", "--data", "rows.csv", "--client", 1).stdout
    assert "the model of client-1" in shown


def test_evaluate_scores_the_rows_that_it_is_given(tmp_path):
    report = document("evaluate", "dbfed", "--data", "rows.csv", "--out", "scores")
    predicted = document("predict", "dbfed", "--data", "rows.csv")["predictions"]
    assert report["accuracy"] == pytest.approx((patients().outcome == predicted).mean())
    assert report == json.loads((tmp_path / "scores/report.json").read_text())
    assert "400 test rows" in words(succeeds("evaluate", "dbfed", "--data", "rows.csv").stdout)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("predict dbfed --data new.csv --out rows.csv", "never overwritten"),
        ("predict dbfed --data absent.csv", "absent.csv"),
        ("predict dbfed --data new.csv --client 0", "Leave out --client"),
        ("evaluate dbfed --data new.csv", "'outcome'"),
        ("evaluate dbfed --data rows.csv --out dbfed", "never overwritten"),
        ("report absent", "no run folder"),
        ("report dbfed .", "not a run folder"),
        ("report dbfed dbfed", "twice"),
        ("report local --out dbfed", "never overwritten"),
    ],
)
def test_a_wrong_call_gets_one_message(command, cause):
    assert cause in refusal(*command.split())


def test_report_shows_every_metric_and_warns_on_standard_error():
    result, report = succeeds("report", "dbfed"), document("report", "dbfed")
    gaps = (f"{name}_gap" for name in ("demographic_parity", "equal_opportunity", "equalized_odds"))
    for name in ("accuracy", *gaps, "demographic_parity_ratio"):
        metric = wording.METRICS[name]
        value = wording.figure((report | report["fairness"])[name], metric.digits)
        ends = [f"{end:.{metric.digits}f}" for end in report["intervals"][name] or ()]
        row = f"{metric.title} {value} {' to '.join(ends) or 'n/a'}"
        assert row in words(result.stdout)
    assert "No differential privacy" in result.stdout and "Encryption" not in result.stdout
    assert report["warnings"][0] in result.stderr and "Warning" not in result.stdout


def test_several_runs_stand_side_by_side():
    runs = document("report", "local", "dbfed")["runs"]
    assert runs == [document("report", "local"), document("report", "dbfed")]
    shown = words(succeeds("report", "local", "dbfed").stdout)
    assert "Method Local DBFed" in shown
    assert f"Accuracy {runs[0]['accuracy']:.3f} {runs[1]['accuracy']:.3f}" in shown


@pytest.mark.parametrize("runs", [["dbfed"], ["local", "dbfed"]])
def test_encryption_is_shown(tmp_path, runs):
    edit_report(tmp_path / "dbfed", encryption=ENCRYPTION)
    section = words(succeeds("report", *runs).stdout).partition("Encryption")[2]
    traffic = "2.5 MB in all; 4.1", "900 bytes in all; 5.0"
    for fact in ("BFV, 128-bit", *traffic, "1.5 s", "reads nothing."):
        assert fact in section


@pytest.mark.parametrize(
    "fields",
    [{"groups": [1]}, {"fairness": {}}, {"accuracy": float("nan")}, {"privacy": {"epsilon": "8"}}],
)
def test_nothing_of_a_garbled_report_is_printed_or_written(tmp_path, fields):
    edit_report(tmp_path / "dbfed", **fields)
    assert "--resume dbfed" in refusal("report", "dbfed", "--out", "shown")
    assert not (tmp_path / "shown").exists()


def test_privacy_figures_are_never_rounded_to_a_stronger_claim():
    assert [wording.epsilon_text(e) for e in (7.981, 8.0, 0.01231)] == ["7.99", "8.00", "0.0124"]
    assert [wording.delta_text(d) for d in (1e-5, 1.21e-6)] == ["1e-05", "1.3e-06"]


def test_users_text_stays_text(tmp_path):
    markup, escape, formula = "[/red]:smile:", "a\x1b[2Jb", "=1+1"
    rows = patients().replace({"Female": markup, "Male": escape, "yes": formula})
    shown = succeeds(*training(tmp_path, rows), "--out", "[bold]odd").output
    assert markup in shown and r"a\x1b[2Jb" in shown and "\x1b" not in shown
    assert "[bold]odd" in succeeds("report", "[bold]odd", "dbfed").stdout
    assert markup in refusal("report", markup)

    predict = ["predict", "[bold]odd", "--data", "new.csv"]
    assert set(document(*predict, "--out", "labels.csv")["predictions"]) == {formula, "no"}
    for name in ("labels.csv", "[bold]odd/predictions.csv"):
        assert set(pd.read_csv(name).prediction) == {"'" + formula, "no"}
