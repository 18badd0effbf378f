"""What a Python caller can add to a run, and `sweep` as a function."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn

import secure_dbfed
from secure_dbfed import InputError
from tests.cli.calling import succeeds
from tests.folders import private
from tests.methods.reference import assert_close, weights
from tests.runs.small_runs import QUICK, train_until
from tests.samples import COLUMNS, patients, triple

SETTINGS, TEST = QUICK | COLUMNS | {"device": "cpu"}, patients(200, seed=1)
METRICS = {
    "f1": lambda labels, predictions: f1_score(labels, predictions, pos_label="yes"),
    "auc": lambda labels, _, probabilities: roc_auc_score(labels, probabilities[:, 1]),
    "<b>women</b>": lambda labels, predictions, *, groups: np.mean(groups == "Female"),
}


def train(out, settings=(), **options):
    settings = SETTINGS | dict(settings)
    return secure_dbfed.train(settings, out=out, data=patients(), test=TEST, **options)


def test_metrics_get_the_test_rows_as_predict_gives_them(tmp_path):
    settings = {"fair": "demographic-parity", "dp_epsilon": 8, "exact_test_counts": True}
    run = train(tmp_path, settings, metrics=METRICS)
    probabilities = run.predict_proba(TEST)
    assert run.classes_.tolist() == ["no", "yes"]
    np.testing.assert_allclose(probabilities.sum(1), 1)
    expected = [
        f1_score(TEST.outcome, run.predict(TEST), pos_label="yes"),
        roc_auc_score(TEST.outcome, probabilities[:, 1]),
        np.mean(TEST.sex == "Female"),
    ]
    assert list(run.report["metrics"].values()) == pytest.approx(expected)
    assert run.evaluate(TEST, metrics=METRICS)["metrics"] == pytest.approx(run.report["metrics"])
    assert any("the test rows" in line for line in run.report["privacy"]["not_covered"])
    assert "&lt;b&gt;women" in (tmp_path / "report.html").read_text("utf-8")
    assert f"{expected[0]:.3f}" in succeeds("report", tmp_path).stdout


def test_without_a_rule_the_likeliest_class_is_predicted(tmp_path):
    run = train(tmp_path)
    assert (run.classes_[run.predict_proba(TEST).argmax(1)] == run.predict(TEST)).all()
    assert "metrics" not in run.report


def test_a_failing_metric_loses_no_run_and_quotes_no_row(tmp_path):
    def failing(labels, predictions):
        raise ValueError("SECRET-17")

    report = train(tmp_path, metrics={"bad": failing, "nan": lambda a, b: np.nan}).report
    assert report["metrics"] == {"bad": None, "nan": None}
    assert "'bad' failed with ValueError" in str(report) and "SECRET" not in str(report)


@pytest.mark.parametrize(
    "options",
    [
        {"metrics": [f1_score]},
        {"metrics": {"a": 3}},
        {"metrics": {"a": lambda y: 0}},
        {"on_round": 1},
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_spent(tmp_path, options):
    with pytest.raises(InputError, match="function"):
        train(tmp_path / "run", {"dp_epsilon": 8}, **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", ["dbfed", "local"])
def test_the_callback_follows_each_round_and_cannot_change_the_model(tmp_path, method):
    seen = []

    def on_round(result):
        seen.append((result, result.evaluate()))
        for values in result.weights.values():
            values[:] = 0

    run = train(
        tmp_path / "watched",
        {"method": method, "calibrate": False},
        on_round=on_round,
        metrics=METRICS,
    )
    assert [(result.round, result.rounds) for result, _ in seen] == [(1, 3), (2, 3), (3, 3)]
    final = {"accuracy": run.report["accuracy"], **run.report["metrics"]}
    assert seen[0][1] != seen[-1][1] == pytest.approx(final)
    assert_close(weights(run), weights(train(tmp_path / "alone", {"method": method})), 0)
    with pytest.raises(InputError, match="inside on_round"):
        seen[0][0].evaluate()


def test_a_resumed_run_calls_back_for_the_remaining_rounds(tmp_path):
    rows, seen = {"data": patients(), "test": TEST}, []
    stopped = train_until(3, SETTINGS, tmp_path / "run", **rows)
    run = secure_dbfed.resume(stopped, **rows, on_round=seen.append, metrics=METRICS)
    assert [result.round for result in seen] == [2, 3] and run.report["metrics"]["auc"] > 0.8


@pytest.mark.slow
def test_a_sweep_takes_data_a_model_and_metrics_in_python(tmp_path):
    grid = {"method": ["fedprox", "pooled"], "dp_epsilon": 8, "max_gap": 0.1, "seeds": 1}
    given = {"data": triple(600), "model": nn.Linear(6, 2)}
    metrics, rounds = {"right": lambda labels, predictions: np.mean(labels == predictions)}, []
    done = secure_dbfed.sweep(
        QUICK | grid, out=tmp_path, **given, metrics=metrics, on_round=rounds.append
    )
    assert len(rounds) == 2 * 3 and len(done.runs) == 4 and not done.report["failures"]
    for entry, run in zip(done.report["runs"], done.runs.values(), strict=True):
        exact = pd.read_csv(private(run.path) / "predictions.csv")
        assert entry["metrics"]["right"] == (exact["label"] == exact["prediction"]).mean()
        assert "metrics" not in run.report
        assert len(run.predict(triple(5)[0])) == 5
    # Each client's rows were in both trainings, the pooled one included.
    assert all(client["epsilon"] > 10 for client in done.report["privacy"]["clients"])
    again = secure_dbfed.sweep(resume=tmp_path, **given)
    assert again.report["privacy"] == done.report["privacy"]
