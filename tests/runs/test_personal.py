"""What joining gave a site, and its own calibration."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import secure_dbfed
from secure_dbfed.fairness.site_offsets import fit_offsets, no_change, shifted
from tests.cli.calling import document, refusal, succeeds, words
from tests.folders import private
from tests.runs.hospitals import SETTINGS, federation, hospitals
from tests.runs.small_runs import contents
from tests.samples import triple, with_older_men

TEST = hospitals(seed=1)


@pytest.fixture(scope="module")
def personalized(tmp_path_factory):
    run = federation(tmp_path_factory.mktemp("sites"), test=TEST, dp_epsilon=8)
    before = contents(run.path)
    return run, secure_dbfed.personalize(run), before


def test_it_adds_one_file_that_stays_at_the_site_and_spends_nothing(personalized):
    run, result, before = personalized
    after = contents(run.path)
    assert json.loads(after.pop("personal.json")) == result and after == before
    assert not (run.path / "personal.json").exists()


def test_a_sites_calibration_gives_its_own_base_rate(personalized):
    run, result, _ = personalized
    for site in result["sites"]:
        name, own = site["name"], TEST[TEST.site == site["name"]]
        mean = run.predict_proba(own, client=name)[:, 1].mean()
        assert mean == pytest.approx(np.mean(own.outcome == "yes"), abs=0.07)
        for model, client in ("federation", None), ("personalized", name):
            right = np.mean(run.predict(own, client=client) == own.outcome)
            assert site[model]["accuracy"] == right == run.evaluate(own, client=client)["accuracy"]
        gain = site["personalized"]["accuracy"] - site["alone"]["accuracy"]
        assert site["gain_interval"][0] < site["gain"] == pytest.approx(gain)
    overall = result["overall"]
    assert overall["personalized"]["accuracy"] > overall["federation"]["accuracy"] + 0.04
    assert overall["alone"]["accuracy"] > overall["federation"]["accuracy"]


def test_nothing_is_fitted_on_test_rows_or_on_another_sites_rows(tmp_path):
    def result(name, rows, test):
        (tmp_path / name).mkdir()
        run = federation(tmp_path / name, rows, test, site_checks=False)
        return secure_dbfed.personalize(run)["sites"][0]

    rows, flip = hospitals(), {"yes": "no", "no": "yes"}
    first = result("first", rows, TEST)
    flipped = result("flipped", rows, TEST.assign(outcome=TEST.outcome.map(flip)))
    assert flipped["offsets"] == first["offsets"]
    assert flipped["alone"]["accuracy"] == pytest.approx(1 - first["alone"]["accuracy"])
    rows.loc[rows.site != "high", "outcome"] = rows.outcome.map(flip)
    assert result("others", rows, TEST)["alone"] == first["alone"]


def test_figures_with_a_sites_calibration_claim_no_epsilon_for_it(personalized):
    run = personalized[0]
    own, shared = run.evaluate(TEST, client="low"), run.evaluate(TEST)
    assert own["client"] == "low" and "own calibration" in own["privacy"]["not_covered"][0]
    assert shared["privacy"] == run.report["privacy"] and "client" not in shared


@pytest.mark.parametrize(
    "settings", [{"min_recall": 0.8}, {"fair": "demographic-parity", "known_group": True}]
)
def test_a_rule_or_a_cut_off_selects_the_same_rows(tmp_path, settings):
    run = federation(tmp_path, with_older_men(hospitals()), **settings)
    assert "It includes the price" in words(succeeds("personalize", run.path).stdout)
    assert run.predict(TEST, client="low").tolist() == run.predict(TEST).tolist()
    assert (run.predict_proba(TEST, client="low") < run.predict_proba(TEST))[:, 1].all()


def test_the_commands(personalized):
    run, result, _ = personalized
    printed = succeeds("personalize", run.path)
    assert f"high 300 {result['sites'][0]['alone']['accuracy']:.3f}" in words(printed.stdout)
    assert "Keep both at the site" in words(printed.stderr)
    assert document("personalize", run.path) == result
    using = "predict", run.path, "--data", run.path.parent / "test.csv", "--client"
    assert document(*using, "low")["predictions"] == run.predict(TEST, client="low").tolist()
    assert "Did you mean 'high'" in refusal(*using, "hihg")


def test_refusals(personalized, tmp_path):
    run = federation(tmp_path, test=TEST[TEST.site != "mid"])
    using = "predict", run.path, "--data", tmp_path / "data.csv", "--client", "low"
    assert "secure-dbfed personalize" in refusal(*using)
    assert "mid 0 n/a" in words(succeeds("personalize", run.path).stdout)
    shutil.copy(private(personalized[0].path) / "personal.json", run.path)
    assert "belongs to another model" in refusal(*using)
    (private(run.path) / "personal.json").write_text('{"format_version": 2}')
    assert "Upgrade" in refusal(*using)
    (private(run.path) / "personal.json").unlink()
    hospitals(seed=5).to_csv(tmp_path / "data.csv", index=False)
    assert "has changed" in refusal("personalize", run.path)
    local = secure_dbfed.train(SETTINGS | {"method": "local"}, data=TEST, out=tmp_path / "local")
    assert "is a run of local" in refusal("personalize", local.path)


def test_tensors_with_three_classes_and_no_calibration(tmp_path):
    data = triple(300, classes=3)
    run = secure_dbfed.train({"rounds": 2, "calibrate": False}, data=data, out=tmp_path)
    with pytest.raises(secure_dbfed.InputError, match="Pass the same data="):
        secure_dbfed.personalize(run)
    result = secure_dbfed.personalize(run, data=data)
    assert "random shares" in result["warnings"][0] and len(result["sites"][0]["offsets"]) == 3
    np.testing.assert_allclose(run.predict_proba(data[0], client=0).sum(1), 1)


@given(st.integers(2, 4), st.integers(0, 1000), st.booleans())
def test_offsets_are_finite_and_bring_each_class_to_its_share(classes, seed, one_class):
    generator, shared = np.random.default_rng(seed), no_change(classes, 1)
    scores = softmax(generator.normal(size=(2000, classes)), 1)
    np.testing.assert_allclose(shared.apply(scores), scores)
    truth = shifted(shared, generator.normal(size=len(shared.curves))).apply(scores)
    labels = generator.multinomial(1, truth).argmax(1) * (not one_class)
    offsets = fit_offsets(shared, scores, labels)
    assert np.abs(offsets).max() < 10
    shares = np.bincount(labels, minlength=classes) / len(labels)
    np.testing.assert_allclose(shifted(shared, offsets).apply(scores).mean(0), shares, atol=0.02)


@pytest.mark.slow
def test_heart_hospitals_lose_no_accuracy_by_joining_and_rank_better(real_data, monkeypatch):
    monkeypatch.syspath_prepend("benchmarks")
    from sites import measure

    results = [measure(real_data, seed, {}, validation=False)["overall"] for seed in range(10)]
    alone, own = (
        np.mean([(result[model]["accuracy"], result[model]["auc"]) for result in results], 0)
        for model in ("alone", "personalized")
    )
    assert own[0] >= alone[0] - 0.01 and own[1] > alone[1]
