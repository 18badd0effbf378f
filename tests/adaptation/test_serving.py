"""Which of the two models a run serves, and what its gain is measured against."""

import numpy as np
import pandas as pd
import pytest

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.adaptation import method, results
from secure_dbfed.adaptation.harm import signs_of_harm
from secure_dbfed.core.answers import Total
from secure_dbfed.federation.stage import State
from secure_dbfed.models.spec import ModelSpec
from tests.adaptation.shifted import adapted, elsewhere
from tests.folders import private
from tests.report.pages import Page

QUICK = {"rounds": 60, "lr": 0.003, "sensitive": "sex"}


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def warned(tmp_path_factory):
    """The target's instruments read high, which looks like another mix of classes."""
    target = elsewhere().drop(columns="outcome")
    return adapted(tmp_path_factory.mktemp("run"), target=target, **QUICK)


def test_every_use_of_the_run_means_the_recommended_model(warned):
    assert warned.report["recommended"] == warned.report["method"] == "source-only"
    plain, other = (secure_dbfed.load(warned.path / name) for name in ("source-only", "adapted"))
    assert weights(warned.path) == weights(plain.path) != weights(other.path)
    rows, target = pd.read_csv(warned.path / "predictions.csv"), elsewhere()
    assert warned.predict(target).tolist() == rows["prediction"].tolist()
    assert other.predict(target).tolist() == rows["prediction:adapted"].tolist()
    assert warned.evaluate(target)["accuracy"] == plain.evaluate(target)["accuracy"]
    assert warned.report["parity"] == plain.report["parity"] != other.report["parity"]
    assert warned.report["adapted"]["parity"] == other.report["parity"]
    assert "serves the source-only model" in Page(warned.path / "report.html").text
    assert "adaptation-may-harm" in [notice["code"] for notice in other.report["notices"]]
    parts = (run.features(target)["specific"] for run in (warned, other))
    np.testing.assert_array_equal(*parts)
    with pytest.raises(InputError, match="personalize compares"):
        secure_dbfed.personalize(warned)


def test_the_source_only_model_is_the_one_that_the_sources_would_train_alone(warned, tmp_path):
    alone = adapted(tmp_path, invariance_weight=0, self_training_weight=0, **QUICK)
    assert warned.report["source_only_rounds"] == 60 and alone.report["signs_of_harm"] == []
    assert weights(warned.path / "source-only") == weights(alone.path)


def test_labels_overrule_a_sign_beyond_chance_and_the_report_says_so(warned, tmp_path):
    run = adapted(tmp_path, **QUICK)
    assert run.report["comparison"]["target"]["gain_interval"][0] > 0
    assert run.report["signs_of_harm"] and run.report["chosen_by_labels"]
    assert run.report["recommended"] == "adapted"
    assert weights(run.path) == weights(warned.path / "adapted")
    assert "they chose between the two models" in Page(run.path / "report.html").text


@pytest.mark.parametrize(("exact", "served"), [(False, "adapted"), (True, "source-only")])
def test_under_privacy_only_noised_labels_choose(tmp_path, monkeypatch, exact, served):
    monkeypatch.setattr(results, "signs_of_harm", lambda *_, **__: ["A sign."])
    monkeypatch.setattr(results._Results, "_better_on_target", lambda _: method.ADAPTED)
    run = adapted(tmp_path, dp_epsilon=16, batch_size=200, rounds=3, exact_test_counts=exact)
    assert run.report["recommended"] == served
    rows = pd.read_csv(private(run.path) / "predictions.csv")
    assert rows["prediction"].equals(rows[f"prediction:{served}"])


@pytest.mark.parametrize(
    ("after", "variance", "signs"),
    [
        ([[45, 5], [5, 45], [500, 500]], 0, 0),
        ([[35, 15], [15, 35], [500, 500]], 0, 1),
        ([[35, 15], [15, 35], [500, 500]], 100, 0),
        ([[45, 5], [5, 45], [1000, 0]], 100, 1),
    ],
)
def test_a_sign_must_stand_out_from_the_noise(after, variance, signs):
    mixes = dict.fromkeys((method.SOURCE_MIX, method.TARGET_MIX), np.full(2, 0.5))
    state = State(ModelSpec.model_construct(classes=("ill", "well")), {}, {}, mixes)
    for model, counts in (method.PLAIN, [[45, 5], [5, 45], [500, 500]]), (method.ADAPTED, after):
        method._keep_counts(model, state, Total(np.array(counts, float), variance, ()))
    assert len(signs_of_harm(state, same_class_mix=False)) == signs
