"""What the release with formats of version 2 finished still opens, and is trained alike."""

import numpy as np
import pandas as pd
import pytest

import secure_dbfed
from secure_dbfed.deploy.record import Record
from tests.cli.calling import document, succeeds, words
from tests.deploy.parties import FIVE, SITES
from tests.folders import private
from tests.methods.reference import assert_close
from tests.stored.version_2 import (
    NO_EXTRAS,
    TOLERANCE,
    assert_same_weights,
    ledgers,
    read,
    unpacked,
)

FOUR = FIVE[:4]
SEEDED = [
    *(f"{method}-summed" for method in ("dbfed", "fedavg", "fedprox", "fairfed", "pooled")),
    *(f"{method}-epochs" for method in ("dbfed", "fedavg", "fedprox", "fairfed", "pooled")),
    *("local-steps", "local-epochs", "defaults", "fair", "cut-off", "patience", "three-classes"),
]
PRIVATE = ["fair", "person", "shared-noise", "fairfed", "epochs", "budget", "init-from"]


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


def assert_same_plans(folder, released):
    now, then = ledgers(private(folder)), ledgers(released)
    assert then and now.keys() == then.keys()
    for name, ledger in then.items():
        releases = [
            one | {"noise_multiplier": pytest.approx(one["noise_multiplier"])}
            for one in ledger["plan"]["releases"]
        ]
        assert now[name]["plan"] == ledger["plan"] | NO_EXTRAS | {"releases": releases}


def assert_predicts(run, folder, expected, *, has_same_rule=True):
    rows, client = folder / expected["data"], expected["client"]
    probabilities = run.predict_proba(rows, client=client)
    np.testing.assert_allclose(probabilities, expected["probabilities"], 0, TOLERANCE)
    assert not has_same_rule or run.predict(rows, client=client).tolist() == expected["predictions"]


@pytest.mark.parametrize(
    "name", ["seeded", "private", "adaptation", "sites", "sweeps", "uses", slow("images")]
)
def test_finished_runs_predict_as_they_did_and_are_shown(tmp_path, name):
    folder = unpacked(name, tmp_path)
    runs = read(folder / "expected.json")
    assert runs
    for expected in runs.values():
        path = folder / expected["run"]
        assert_predicts(secure_dbfed.load(path), folder, expected)
        accuracy = read(path / "report.json")["accuracy"]
        assert f"{accuracy:.3f}" in words(succeeds("report", path).stdout)


@pytest.mark.parametrize("name", SEEDED)
@pytest.mark.usefixtures("released_split")
def test_a_seeded_run_gives_the_released_model(tmp_path, name):
    folder = unpacked("seeded", tmp_path)
    run = secure_dbfed.train(folder / name / "config.toml", out=folder / "again")
    assert_same_weights(run.path, folder / name)
    (expected,) = [one for one in read(folder / "expected.json").values() if one["run"] == name]
    assert_predicts(run, folder, expected, has_same_rule=name != "fair")


@pytest.mark.parametrize("name", ["defaults", *PRIVATE])
@pytest.mark.usefixtures("released_split")
def test_a_private_run_gets_the_released_plans(tmp_path, name):
    folder = unpacked("private", tmp_path)
    run = secure_dbfed.train(folder / name / "config.toml", out=folder / "again")
    assert_same_plans(run.path, folder / name)
    now, then = run.report["privacy"], read(folder / name / "report.json")["privacy"]
    assert now["epsilon"] == pytest.approx(then["epsilon"]) and now["unit"] == then["unit"]
    if name == "init-from":
        assert now["total"]["epsilon"] == pytest.approx(then["total"]["epsilon_sum"])
    if name in ("budget", "person"):
        assert now["lifetime"]["runs"] == then["lifetime"]["runs"] + 1


@pytest.mark.parametrize(
    ("kind", "name"),
    [("seeded", "patience"), ("private", "budget")],
)
def test_lost_results_are_rebuilt_and_nothing_is_spent(tmp_path, kind, name):
    folder = unpacked(kind, tmp_path)
    before, report = ledgers(folder), read(folder / name / "report.json")
    (folder / name / "model.safetensors").unlink()
    run = secure_dbfed.resume(folder / name)
    assert_predicts(run, folder, read(folder / "expected.json")[name])
    assert run.report["accuracy"] == pytest.approx(report["accuracy"]) and ledgers(folder) == before


def test_an_adaptation_keeps_its_features(tmp_path):
    folder = unpacked("adaptation", tmp_path)
    features = secure_dbfed.load(folder / "finished").features(folder / "new.csv")
    expected = read(folder / "expected.json")["finished"]["features"]
    first_rows = {part: features[part][:3] for part in ("invariant", "specific")}
    assert_close(first_rows, expected, TOLERANCE)


def test_a_finished_federation_still_says_who_was_absent(tmp_path):
    folder = unpacked("sites", tmp_path) / "finished"
    record, before = Record.read(folder / "coordinator"), ledgers(folder)
    assert [entry["sites"] for entry in record.result["attendance"]] == [[*FOUR], [*SITES]]
    assert record.newest_sites == SITES
    (folder / "run-north/report.json").unlink()
    report = document("train", "--resume", folder / "run-north")
    assert report["federation"]["attendance"] == record.result["attendance"]
    assert report["encryption"]["keys"] == "roster" and ledgers(folder) == before


def test_a_finished_sweep_is_shown_and_spends_nothing_more(tmp_path):
    folder = unpacked("sweeps", tmp_path) / "finished"
    runs, before = read(folder / "report.json")["runs"], ledgers(folder)
    assert f"{runs[0]['accuracy']:.3f}" in words(succeeds("report", folder).stdout)
    again = document("sweep", "--resume", folder)["runs"]
    for field in ("name", "accuracy", "leakage"):
        assert [run.get(field) for run in again] == [run.get(field) for run in runs]
    assert before and ledgers(folder) == before


def test_an_audit_is_shown_with_its_run(tmp_path):
    folder = unpacked("uses", tmp_path) / "audited"
    verdicts = [one["verdict"] for one in read(folder / "audit.json")["findings"]]
    assert verdicts and [one["verdict"] for one in document("report", folder)["audit"]] == verdicts


@pytest.mark.usefixtures("released_split")
def test_a_drafted_schema_trains_the_released_model(tmp_path):
    folder = unpacked("uses", tmp_path)
    files = ["--config", folder / "exported/config.toml", "--schema", folder / "drafted.toml"]
    succeeds("train", *files, "--out", folder / "again")
    assert_same_weights(folder / "again", folder / "exported")


@pytest.mark.slow
def test_a_new_export_is_fed_and_read_as_the_released_one(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    folder = unpacked("uses", tmp_path)
    again = secure_dbfed.export_onnx(folder / "exported", folder / "again.onnx")
    sessions = [onnxruntime.InferenceSession(path) for path in (folder / "exported.onnx", again)]
    rows, expected = pd.read_csv(folder / "new.csv"), read(folder / "expected.json")["exported"]
    kinds = {"tensor(string)": object, "tensor(double)": np.float64, "tensor(float)": np.float32}
    cells = {one.name: rows[one.name].to_numpy(kinds[one.type]) for one in sessions[0].get_inputs()}
    for session in sessions:
        scores, predictions = session.run(["scores", "prediction"], cells)
        np.testing.assert_allclose(scores, expected["probabilities"], 0, TOLERANCE)
        assert predictions.tolist() == expected["predictions"]
