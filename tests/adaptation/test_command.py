"""`adapt`, and the other commands on its run folder."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import secure_dbfed
from secure_dbfed.adaptation.report.sections import AdaptReport
from secure_dbfed.parts import Hidden
from secure_dbfed.report.shareable import shareable
from tests.adaptation.shifted import adapting, clinic, elsewhere, interrupted_in
from tests.cli.calling import call, document, refusal, succeeds, training, words
from tests.report.pages import HOSTILE, Page

OPTIONS = "--sensitive", "sex", "--scaling", "log", "--rounds", 30, "--same-class-mix"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    assert document(*adapting(folder), *OPTIONS) == secure_dbfed.load(folder / "run").report
    return folder


@pytest.fixture(scope="module")
def unlabelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unlabelled")
    printed = succeeds(*adapting(folder, target=elsewhere().drop(columns="outcome"))).stdout
    assert "The target has no labels to score" in words(printed)
    return folder


def predictions(*arguments):
    return pd.read_csv(io.StringIO(succeeds("predict", *arguments).stdout))


def test_the_report_agrees_with_the_predictions(folder):
    report, rows = document("report", folder / "run"), pd.read_csv(folder / "run/predictions.csv")
    assert rows["label"].tolist() == elsewhere()["outcome"].tolist()
    for name, column in (
        ("accuracy", "prediction"),
        ("source_only_accuracy", "prediction:source-only"),
    ):
        right = rows[column] == rows["label"]
        assert report[name] == right.mean()
        assert report["comparison"]["target_held_out"][name] == right[rows["held_out"] == 1].mean()
    gap = demographic_parity_difference(
        rows["label"] == "well", rows["prediction"] == "well", sensitive_features=rows["group"]
    )
    assert report["fairness"]["demographic_parity_gap"] == pytest.approx(gap)
    balanced = balanced_accuracy_score(rows["label"], rows["prediction"])
    assert report["balanced_accuracy"] == pytest.approx(balanced)
    scores = pd.read_csv(folder / "run/scores.csv")["score:well"]
    assert report["scores"]["auc"] == pytest.approx(roc_auc_score(rows["label"] == "well", scores))
    assert report["privacy"] is report["encryption"] is None


def test_predict_and_evaluate_apply_the_stored_scaling(folder, unlabelled):
    stored = pd.read_csv(folder / "run/predictions.csv")
    assert stored["prediction"].nunique() == 2
    for run, column in ("run", "prediction"), ("run/source-only", "prediction:source-only"):
        found = predictions(folder / run, "--data", unlabelled / "new.csv")
        assert found["prediction"].tolist() == stored[column].tolist()
        report = document("report", folder / run)
        evaluated = document("evaluate", folder / run, "--data", folder / "new.csv")
        assert all(evaluated[name] == report[name] for name in ("accuracy", "fairness", "groups"))


def test_a_run_without_labels_is_reported_and_can_be_evaluated_later(folder, unlabelled):
    report = document("report", unlabelled / "run")
    assert [report[name] for name in ("accuracy", "source_only_accuracy", "fairness")] == [None] * 3
    assert "Unknown on the target" in Page(unlabelled / "run/report.html").text
    printed = succeeds("evaluate", unlabelled / "run", "--data", folder / "new.csv").stdout
    right = pd.read_csv(unlabelled / "run/predictions.csv")["prediction"] == elsewhere()["outcome"]
    assert f"Scored 120 {right.mean():.3f}" in words(printed)


def test_parity_is_reported_without_labels(folder, tmp_path):
    command = adapting(tmp_path, target=elsewhere().assign(outcome=None))
    printed = succeeds(*command, *OPTIONS).stdout
    report, gap = document("report", tmp_path / "run"), "demographic_parity_gap"
    assert report["fairness"] is None
    assert report["parity"][gap] == document("report", folder / "run")["fairness"][gap]
    assert f"Parity gap {report['parity'][gap]:.3f}" in words(printed)


def test_the_three_parts_are_exported(folder):
    table = predictions(folder / "run", "--data", folder / "new.csv", "--features")
    exported = document("predict", folder / "run", "--data", folder / "new.csv", "--features")
    parts = secure_dbfed.load(folder / "run").features(elsewhere(), client="new")
    assert list(parts) == ["invariant", "specific", "random"]
    for name, rows in parts.items():
        np.testing.assert_allclose(table.filter(like=f"{name}_"), rows, atol=1e-6)
        np.testing.assert_allclose(exported["features"][name], rows, atol=1e-6)
    message = refusal(
        "predict", folder / "run/source-only", "--data", folder / "new.csv", "--features"
    )
    assert "no feature parts" in message


def test_the_terminal_and_the_page_say_it_all(folder, tmp_path):
    printed = words(succeeds("report", folder / "run", "--out", tmp_path).stdout)
    page = Page(tmp_path / "report.html")
    assert page.source == Page(folder / "run/report.html").source
    assert page.is_inert and "img" in page.tags
    for text in (printed, page.text):
        for phrase in (
            "Source-only",
            "Demographic parity gap",
            "chance is 0.500",
            "The reconstructor explains",
            "What left each site",
            "No ε and no encryption covers this run",
            "Variance rebuilt",
            "Balanced accuracy",
            "Target, estimated",
        ):
            assert phrase in text


def test_the_page_hides_figures_that_would_give_a_small_count_away(folder):
    report = document("report", folder / "run")
    report |= {"smallest_cell": 10}
    report["source_only"]["smallest_cell"] = 9
    report["class_mix"]["source"] = {"ill": 3 / 96, "well": 93 / 96}
    shown = shareable(AdaptReport(**report))
    assert shown.balanced_accuracy == report["balanced_accuracy"]
    hidden = shown.source_only.balanced_accuracy, *shown.class_mix.source.values()
    assert all(isinstance(one, Hidden) for one in hidden)


def test_users_text_stays_text(tmp_path):
    names = {"ill": HOSTILE[0], "well": HOSTILE[1]}
    run = secure_dbfed.adapt(
        {"target": "outcome", "sensitive": "sex", "rounds": 2},
        source={HOSTILE[1]: clinic().replace(names)},
        target_domain={HOSTILE[2]: elsewhere().replace(names)},
        out=tmp_path,
    )
    page = Page(run.path / "report.html")
    assert page.is_inert and page.tags.count("img") == 1 and HOSTILE[2] in page.text
    assert not pd.read_csv(run.path / "predictions.csv")["label"].str.startswith("=").any()


def test_runs_of_both_kinds_stand_side_by_side(folder, unlabelled, tmp_path):
    succeeds(*training(tmp_path), "--out", tmp_path / "trained")
    printed = words(
        succeeds("report", tmp_path / "trained", folder / "run", unlabelled / "run").stdout
    )
    assert "Method DBFed Adapted" in printed
    assert "Source-only n/a 0." in printed


def test_commands_that_do_not_suit_an_adaptation_say_so(folder):
    assert "without a checkpoint" in refusal("adapt", "--resume", folder / "run/source-only")
    assert "Run adapt itself" in refusal("sweep", "--method", "adapt")
    with pytest.raises(secure_dbfed.InputError, match="--scaling belongs to adapt"):
        secure_dbfed.TrainConfig(scaling="log")


def test_wrong_calls_are_refused_and_no_run_is_overwritten(folder, tmp_path):
    old, new, rest = folder / "old.csv", folder / "new.csv", ["--target", "outcome", "--out"]
    assert "--source" in refusal("adapt", "--target-domain", new, *rest, tmp_path)
    assert "--target-domain" in refusal("adapt", "--source", old, *rest, tmp_path)
    assert "twice" in refusal("adapt", "--source", old, "--target-domain", old, *rest, tmp_path)
    both = ["adapt", "--source", old, "--target-domain", new, *rest]
    assert "already exists" in refusal(*both, folder / "run")
    assert "For a table" in refusal(*both, tmp_path, "--model", "cnn")
    assert not list(tmp_path.iterdir())


def test_an_interrupted_run_keeps_the_source_only_model_and_resumes_exactly(folder, tmp_path):
    run = tmp_path / "run"
    with interrupted_in(15):
        result = call("adapt", "--config", folder / "run/config.toml", "--out", run)
    assert result.exit_code == 130 and "source-only model is kept" in result.stderr
    assert "adapt --resume" in refusal("report", run)
    assert document("report", run / "source-only")["method"] == "source-only"
    assert "keeps its plan" in refusal("adapt", "--resume", run, "--invariance-weight", 0.1)
    succeeds("adapt", "--resume", run)
    for name in ("model.safetensors", "report.json", "source-only/model.safetensors"):
        assert (run / name).read_bytes() == (folder / "run" / name).read_bytes()


def test_lost_results_are_rebuilt(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    for name in (names := ("model.safetensors", "report.html", "predictions.csv")):
        (run / name).unlink()
    succeeds("adapt", "--resume", run)
    assert all((run / name).read_bytes() == (folder / "run" / name).read_bytes() for name in names)


def test_a_damaged_folder_is_named(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    (run / "local.safetensors").unlink()
    assert "is missing" in refusal("predict", run, "--data", folder / "new.csv", "--features")
    assert len(predictions(run, "--data", folder / "new.csv")) == 120
    report = json.loads((run / "report.json").read_text("utf-8"))
    (run / "report.json").write_text(json.dumps(report | {"probes": {}}))
    assert "lacks or garbles" in refusal("report", run)
