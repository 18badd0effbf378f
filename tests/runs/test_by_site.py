"""scores.csv, and `sites[]` in the report."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import secure_dbfed
from secure_dbfed.core.ledger import Ledger
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.sweeps.retarget import retarget
from tests.deploy.parties import QUICK, SITES, attempt, offer_in, write_sites
from tests.folders import private
from tests.runs.hospitals import SETTINGS, federation, hospitals, scores_of
from tests.samples import patients, triple

FIGURES = "test_rows", "accuracy", "auc"


def shown(site):
    values = [*map(site.get, FIGURES), *site["classes"].values(), *site["groups"].values()]
    return [value for value in values if value is not None]


@pytest.mark.parametrize("method", ["dbfed", "local"])
def test_each_site_is_judged_on_the_test_rows_that_name_it(tmp_path, method):
    test = hospitals((200, 150, 100), seed=1)
    test.loc[:9, "outcome"] = None  # left out, which must not shift the others' sites
    run, test = federation(tmp_path, test=test, method=method), test[10:]
    scores = scores_of(run)
    assert list(scores) == ["label", "group", "site", "score:no", "score:yes"]
    assert scores.site.tolist() == test.site.tolist() and run.report["sites_own_test_rows"]
    for site in run.report["sites"]:
        own = test[test.site == site["name"]]
        client = site["name"] if method == "local" else None
        expected = run.predict_proba(own, client=client)
        np.testing.assert_allclose(scores[scores.site == site["name"]].iloc[:, 3:], expected, 1e-4)
        assert site["test_rows"] == len(own)
        assert site["accuracy"] == np.mean(run.predict(own, client=client) == own.outcome)
        assert site["auc"] == pytest.approx(roc_auc_score(own.outcome, expected[:, 1]))
        assert site["classes"] == own.outcome.value_counts(normalize=True).to_dict()
        assert site["groups"] == own.sex.value_counts(normalize=True).to_dict()


def test_held_out_rows_keep_their_site(tmp_path):
    def rows(size, group):
        inputs, labels, groups = triple(size)
        return inputs, labels, groups * 0 + group

    data = {"a": rows(100, 0), "b": rows(300, 1)}
    run = secure_dbfed.train({"rounds": 1}, data=data, out=tmp_path)
    found = scores_of(run).value_counts(["site", "group"]).to_dict()
    assert found == pytest.approx({("a", 0): 20, ("b", 1): 60}, rel=0.3)


def test_rows_without_an_owner_are_dealt_at_random_and_the_report_says_so(tmp_path):
    test = patients(200, 1).sort_values("outcome")
    run = secure_dbfed.train(SETTINGS | {"clients": 2}, data=patients(), test=test, out=tmp_path)
    assert run.report["sites_own_test_rows"] is False
    assert [site["test_rows"] for site in run.report["sites"]] == pytest.approx([100, 100], abs=15)
    assert all(0.3 < site["classes"]["yes"] < 0.7 for site in run.report["sites"])


def test_a_tiny_site_is_hidden_with_another_that_would_give_it_away(tmp_path):
    high, low, mid = federation(tmp_path, test=hospitals((400, 6, 100), 1)).report["sites"]
    assert shown(low) == shown(mid) == [] and high["test_rows"] == 400


def test_rows_of_an_unknown_site_belong_to_none_and_cannot_be_worked_out(tmp_path):
    test = hospitals((300, 200, 100), 1)
    test.loc[:2, "site"] = "elsewhere"
    run = federation(tmp_path, test=test)
    assert scores_of(run).site[:3].tolist() == [""] * 3
    assert [bool(shown(site)) for site in run.report["sites"]] == [True, True, False]


def test_few_positives_show_neither_in_the_mix_nor_in_the_auc_or_the_accuracy(tmp_path):
    rows, test = hospitals(), hospitals((100, 100, 100), 1)
    rows["outcome"] = np.where(rows.index % 25, "no", "yes")
    test["outcome"] = np.where(test.index % 25, "no", "yes")
    run = federation(tmp_path, rows, test)
    assert set(run.predict(test)) == {"no"}  # so the accuracy would be the share of "no"
    for site in run.report["sites"]:
        assert shown(site) == [100, *site["groups"].values()]


def test_under_dp_a_sites_figures_are_those_of_its_own_noised_answer(tmp_path):
    run = federation(tmp_path, dp_epsilon=8, rounds=1)
    for place, site in enumerate(run.report["sites"]):
        charges = Ledger(RunFolder(run.path).ledger(place, "test")).charges()
        (totals,) = (one.answer for one in charges if one.what == "test-totals")
        assert site["test_rows"] == sum(totals)
        assert site["accuracy"] in (None, pytest.approx(min(sum(totals[1::2]) / sum(totals), 1)))


def test_under_shared_noise_no_site_has_figures_of_its_own(tmp_path):
    shared = {"noise": "shared", "encrypt": True, "local_epochs": None}
    assert "sites" not in federation(tmp_path, dp_epsilon=8, rounds=1, **shared).report


def test_another_rule_has_its_own_figures_by_site(tmp_path):
    other = Target("equal-opportunity", 0.3)
    run = federation(
        tmp_path, fair="demographic-parity", sensitive=["sex", "ward"], fair_also=str(other)
    )
    derived = retarget(run, tmp_path / "derived", other)
    pd.testing.assert_frame_equal(scores_of(derived), scores_of(run))
    rows = pd.read_csv(private(derived.path) / "predictions.csv")
    right = (rows.label == rows.prediction).groupby(scores_of(run).site).mean().to_dict()
    assert {site["name"]: site["accuracy"] for site in derived.report["sites"]} == right
    for report in run.report, derived.report:
        assert [attribute["name"] for attribute in report["by_attribute"]] == ["sex", "ward"]


def test_across_machines_a_site_has_its_own_entry_and_calibration_only(tmp_path):
    folder = write_sites(tmp_path)
    sent = attempt(folder).run(offer_in(folder, QUICK))
    assert "sites_own_test_rows" not in str(sent)
    run = secure_dbfed.load(folder / f"run-{SITES[1]}")
    (entry,), (own,) = run.report["sites"], secure_dbfed.personalize(run)["sites"]
    assert (entry["name"], entry["test_rows"]) == (own["name"], own["test_rows"]) == ("south", 100)
    assert entry["accuracy"] == own["federation"]["accuracy"]
    assert set(scores_of(run).site) == {"south"}
    assert len(run.predict(folder / "south.csv", client="south")) == 300
