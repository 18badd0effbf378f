"""What a report says when the noise hides nearly all that its test rows could show."""

import pytest

import secure_dbfed
from secure_dbfed.report.protection import privacy_verdict
from secure_dbfed.report.verdict import of_accuracy
from secure_dbfed.store.report import PrivacyTotal, RunReport
from tests.runs.test_scores import COLUMNS, people


def train(out, rows, test, **settings):
    settings = COLUMNS | {"dp_epsilon": 3, "rounds": 8, "clients": 2} | settings
    return secure_dbfed.train(settings, data=rows, test=test, out=out).report


def rarer(rows, seed):
    table = people(rows, seed)
    return table[(table.y == "no") | (table.index % 3 == 0)]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return RunReport.model_validate(
        train(tmp_path_factory.mktemp("run") / "run", rarer(8000, 0), rarer(25, 1))
    )


def test_a_rare_outcome_is_told_from_the_models_own_scores(report):
    assert report.scores.auc is None and report.one_class is None
    (first,) = [one for one in report.warnings if "--min-recall" in one]
    assert first.startswith("The outcome is rare") and "may still rank" in first


def test_noise_is_not_blamed_where_the_test_rows_hold_too_few_cases(tmp_path):
    test = rarer(6000, 1)
    found = train(tmp_path, rarer(8000, 0), test[test.y == "no"])
    assert found["one_class"] == "no" and found["scores"]["auc"] is None
    codes = [one["code"] for one in found["notices"]]
    assert "rare-outcome" in codes and "collapsed" not in codes


def test_an_outcome_that_is_common_in_the_test_rows_is_not_called_rare(tmp_path):
    test = people(12_000, 1)
    found = train(tmp_path, rarer(8000, 0), test[(test.y == "yes") | (test.index % 8 == 0)])
    assert "rare-outcome" not in [one["code"] for one in found["notices"]]


def test_a_headline_does_not_say_that_all_are_right(report):
    figures = {"accuracy": 1.0, "majority_class_accuracy": 1.0}
    found = of_accuracy(report.model_copy(update=figures | {"intervals": {"accuracy": [0.86, 1]}}))
    assert "at least 86.0%" in str(found) and "100" not in str(found)


def test_the_epsilon_at_two_sites_is_not_taken_for_a_total(report):
    total = PrivacyTotal(runs=2, epsilon=5, delta=1.1e-5)
    privacy = report.privacy.model_copy(update={"epsilon_at_two_sites": 4.3, "total": total})
    assert "at two sites, this run alone has ε = 4.3" in privacy_verdict(privacy).detail
    assert "earlier runs cost at both sites comes on top" in privacy_verdict(privacy).detail
