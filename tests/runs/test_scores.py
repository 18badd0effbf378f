"""Calibrated probabilities and cut-offs, from the data to the report."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import secure_dbfed
from secure_dbfed import InputError, TrainConfig
from secure_dbfed.fairness import calibration
from secure_dbfed.fairness.criteria import Aim
from tests.deploy.parties import SITES, attempt, offer_in, write_sites
from tests.samples import triple

COLUMNS = {"target": "y", "sensitive": "sex", "device": "cpu", "positive_label": "yes"}


def people(rows, seed, classes=2):
    """One in ten has the outcome, and hardly anyone has it more likely than not."""
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(generator.normal(size=(rows, 3)).round(2), columns=list("abc"))
    table["sex"] = np.where(table.c + generator.normal(0, 0.5, rows) > 0, "m", "f")
    ill = generator.logistic(size=rows) < 0.7 * table.a + 0.4 * table.c - 2.5
    other = np.where((table.b + generator.logistic(size=rows) > 0) & (classes > 2), "mild", "no")
    return table.assign(y=np.where(ill, "yes", other))


def train(out, classes=2, **settings):
    data = {"data": people(12_000, 0, classes), "test": people(12_000, 1, classes)}
    return secure_dbfed.train(COLUMNS | settings, out=out, **data)


def recall_and_share(run, classes=2):
    rows = people(12_000, 1, classes)
    selected = run.predict(rows) == "yes"
    return selected[rows.y == "yes"].mean(), selected.mean()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.slow
def test_calibration_removes_the_bias_of_clipping_and_keeps_the_order(tmp_path, classes):
    private = {"dp_epsilon": 3, "dp_clip_norm": 0.5, "encrypt": True, "model": "linear"}
    uncalibrated = train(tmp_path / "raw", classes, calibrate=False, **private)
    raw = uncalibrated.report["scores"]
    run, rows = train(tmp_path / "run", classes, **private), people(12_000, 1, classes)
    scores, probabilities = run.report["scores"], run.predict_proba(rows)
    assert scores["calibrated"] and not raw["calibrated"]
    assert scores["calibration_error"] < 0.035 < 0.05 < raw["calibration_error"]
    np.testing.assert_allclose(
        probabilities.mean(0), rows.y.value_counts(True).sort_index(), atol=0.025
    )
    both = probabilities, uncalibrated.predict_proba(rows)
    auc, raw_auc = (roc_auc_score(rows.y == "yes", one[:, -1]) for one in both)
    assert scores["auc"] == pytest.approx(auc, abs=0.015) and auc > raw_auc - 0.02


def test_a_rare_outcome_is_judged_by_its_scores(tmp_path):
    first, *others = train(tmp_path, dp_epsilon=3).report["warnings"]
    assert first.startswith("The outcome is rare") and "--min-recall" in first
    assert not any("no more accurate" in warning or "collapsed" in warning for warning in others)


@pytest.mark.parametrize("fair", [{}, {"fair": "demographic-parity", "max_gap": 0.04}], ids=len)
@pytest.mark.parametrize("epsilon", [None, 8])
@pytest.mark.slow
def test_a_cut_off_reaches_its_recall_or_its_share(tmp_path, fair, epsilon):
    by_recall = train(tmp_path / "recall", min_recall=0.7, dp_epsilon=epsilon, **fair)
    by_share = train(tmp_path / "share", select_share=0.25, dp_epsilon=epsilon, **fair)
    assert 0.66 < recall_and_share(by_recall)[0] < 0.8
    assert recall_and_share(by_share)[1] == pytest.approx(0.25, abs=0.03)
    for report in by_recall.report, by_share.report:
        assert (report["fairness"]["demographic_parity_gap"] < 0.07) == bool(fair)
        assert (report["cut_off"] is None) == bool(fair)


@pytest.mark.parametrize("epsilon", [None, 8])
@pytest.mark.parametrize(("aim", "reached"), [(0.1, 0), (0.4, 0.5)])
def test_with_tied_scores_the_nearest_share_is_reported_as_it_is(tmp_path, epsilon, aim, reached):
    rows = people(4000, 0).assign(a=lambda table: np.where(table.a > 0, "high", "low"))
    settings = {"select_share": aim, "dp_epsilon": epsilon, "drop": ["b", "c"], "rounds": 10}
    run = secure_dbfed.train(COLUMNS | settings, out=tmp_path, data=rows)
    report, share = run.report, np.mean(run.predict(rows) == "yes")
    for found in (share, report["cut_off"]["share"], report["selection"]["share"]):
        assert found == pytest.approx(reached, abs=0.05)
    assert "aim-missed" in [notice["code"] for notice in report["notices"]]


@pytest.mark.parametrize(
    "needs", [{"min_recall": 0.9}, {"select_share": 0.1}, {"fair": "equal-opportunity"}], ids=str
)
def test_a_decision_never_rests_on_a_guessed_positive_label(tmp_path, needs):
    rows = people(1000, 0).replace({"yes": "died", "no": "survived"})
    unstated = COLUMNS | {"positive_label": None}
    plain = secure_dbfed.train(unstated | {"rounds": 1}, out=tmp_path / "plain", data=rows)
    for schema in ({}, {"schema": plain.path / "schema.toml"}):
        with pytest.raises(InputError, match="which of 'died', 'survived'"):
            secure_dbfed.train(unstated | needs | schema, out=tmp_path / "run", data=rows)
    assert not (tmp_path / "run").exists()


def test_below_a_cut_off_the_likeliest_other_class_is_predicted(tmp_path):
    run = train(tmp_path, 3, select_share=0.3)
    assert recall_and_share(run, 3)[1] == pytest.approx(0.3, abs=0.02)
    assert set(run.predict(people(200, 2, 3))) == {"mild", "no", "yes"}


def test_sites_calibrate_together_and_their_test_scores_are_noised_and_charged(tmp_path):
    sites = write_sites(tmp_path, (1500, 2500, 3000))
    settings = {"dp_epsilon": 8, "encrypt": True, "select_share": 0.3, "rounds": 3}
    attempt(sites).run(offer_in(sites, settings))
    runs = [secure_dbfed.load(sites / f"run-{site}") for site in SITES]
    assert np.mean(runs[0].predict(sites / "south.csv") == "yes") == pytest.approx(0.3, abs=0.04)
    scores = runs[0].report["scores"]
    assert all(run.report["scores"] == scores for run in runs) and scores["auc"] > 0.8
    assert "test-scores" in str(runs[0].report["privacy"]["clients"][0]["test_releases"])
    exact = runs[0].evaluate(sites / "north-test.csv")["scores"]
    assert np.ptp(scores["intervals"]["auc"]) > np.ptp(exact["intervals"]["auc"])


def test_scores_far_out_keep_their_order(tmp_path):
    """As those of a rare outcome are under DP."""

    def network(inputs, outputs):
        layer = torch.nn.Linear(inputs, outputs)
        layer.weight.data.zero_()[1, 0], layer.bias.data = 8.0, torch.tensor([0.0, -70.0])
        return layer

    inputs, _, groups = triple(4000)
    data = inputs, (inputs[:, 0] + inputs[:, 1] / 2 > 1.5).long(), groups
    settings = {"method": "fedavg", "rounds": 1, "lr": 1e-6, "select_share": 0.1}
    report = secure_dbfed.train(settings, out=tmp_path, data=data, model=network).report
    assert report["scores"]["auc"] > 0.95 and report["scores"]["calibration_error"] < 0.03
    assert report["cut_off"]["share"] == pytest.approx(0.1, abs=0.002)


def test_a_bin_that_only_noise_fills_holds_no_typical_score():
    counts, reach = np.zeros(100), calibration.LARGEST_LOG_ODDS
    counts[40:45], counts[90] = 10_000, 1500
    assert calibration.typical_scores(counts, 400, reach).max() < 0


@given(st.integers(0, 999), st.sampled_from([0, 3, 300]), st.sampled_from([20, 5000]))
def test_any_counts_give_a_rising_curve_and_true_probabilities(seed, deviation, rows):
    generator = np.random.default_rng(seed)

    def counts(*shape):
        exact = generator.multinomial(rows, generator.dirichlet(np.full(np.prod(shape), 0.1)))
        return exact.reshape(shape) + generator.normal(0, deviation, shape).round()

    typical = calibration.typical_scores(counts(16), deviation)
    edges = calibration.second_edges(typical, rows, deviation)
    found = calibration.fit_curve(1, typical, edges, counts(len(edges) + 1, 2), deviation**2)
    assert (np.diff(found.curve.values) >= 0).all() and (np.diff(found.curve.knots) >= 0).all()
    fitted = calibration.Calibration(curves=[found.curve], quantiles=found.quantiles(8))
    probabilities = fitted.apply(np.array([[1, 0, 0], [0, 1, 0], [0.2, 0.3, 0.5]]))
    assert (probabilities >= 0).all() and probabilities.sum(1) == pytest.approx(1)
    assert 0 <= found.cut_off(Aim("recall", 0.5)).share <= 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"select_share": 0.1, "min_recall": 0.5}, "Give one"),
        ({"min_recall": 0.5, "calibrate": False}, "--no-calibrate"),
        ({"min_recall": 0.5, "method": "local"}, "another --method"),
        ({"select_share": 20}, "--select-share should be less than 1"),
    ],
)
def test_a_cut_off_that_has_no_meaning_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        TrainConfig(**settings)
