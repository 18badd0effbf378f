import hashlib

import pytest

import secure_dbfed
from secure_dbfed.fairness.sections import FairTarget
from secure_dbfed.notices import Code, Notice
from secure_dbfed.report.fairness import target_verdict
from secure_dbfed.report.run import run_page
from secure_dbfed.report.wording import epsilon_text
from tests.report.pages import HOSTILE, Page
from tests.report.reports import for_a_page
from tests.samples import COLUMNS, patients, triple

QUICK = {"rounds": 2, "local_epochs": 1, "batch_size": 32, "lr": 0.03, "clients": 2}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Private, encrypted and fair, with markup in every name."""
    rows = patients(3000).replace({"Female": HOSTILE[0], "Male": HOSTILE[1], "yes": HOSTILE[2]})
    settings = {"dp_epsilon": 8, "encrypt": True, "fair": "demographic-parity", "max_gap": 0.1}
    settings["purpose"] = "For <i>triage</i>"
    columns = {"target": "outcome", "sensitive": "<b>sex</b>"}
    return secure_dbfed.train(
        QUICK | settings | columns,
        data=rows.rename(columns={"sex": "<b>sex</b>"}),
        out=tmp_path_factory.mktemp("run"),
    )


def finding(outcome, **others):
    seen = {"attack": "reconstruction", "view": "coordinator", "scenario": "as-trained"}
    return seen | {"score": 0.123456, "verdict": outcome} | others


def test_the_page_opens_with_the_verdict_and_holds_the_reports_figures(run):
    page, report = Page(run.path / "report.html"), run.report
    order = ["Verdict", "The model", "Scores", "Accuracy and fairness", "Inputs and groups"]
    order += ["Site checks", "Privacy", "Encryption"]
    assert [h for h in page.headings if h not in ("By site", "Learning curves")] == [
        *order,
        "Approval",
        "How to reproduce it",
        "Appendix: the DBFed paper's metrics",
    ]
    shown = for_a_page(report)
    expected = [
        f"{shown.accuracy:.1%}",
        f"ε = {epsilon_text(report['privacy']['epsilon'])}",
        f"{shown.fair_target.before.accuracy:.3f}",
        "the target is a demographic parity gap of at most 0.1",
        *(f"{group.accuracy:.3f}" for group in shown.groups[:2]),
        *report["privacy"]["not_covered"],
        report["encryption"]["threat_model"],
        "max_gap = 0.1",
        hashlib.sha256((run.path / "model.safetensors").read_bytes()).hexdigest(),
        "Local training, for 2 rounds",
        "For <i>triage</i>",
    ]
    assert [words for words in expected if words not in page.text] == []


def test_the_card_says_what_the_model_is_and_keeps_many_random_sites_short(tmp_path):
    settings = COLUMNS | QUICK | {"clients": 12, "model": "linear", "select_share": 0.3}
    page = Page(secure_dbfed.train(settings, data=patients(), out=tmp_path).path / "report.html")
    expected = ["a linear model", "A cut-off on the score", "client-0 to client-11", "Group by sex"]
    assert [words for words in expected if words not in page.text] == []
    assert "<details open>" not in page.source


def test_names_stay_text_and_nothing_is_fetched(run):
    page = Page(run.path / "report.html")
    assert page.is_inert
    assert not {"b", "img"} & set(page.tags)
    assert all(name in page.text for name in [*HOSTILE[:2], "<b>sex</b>"])


def test_a_character_that_reverses_text_is_spelt_out(run):
    page = run_page(run.report | {"notices": [Notice.of(Code.POOLED, "\u202eten").content()]}, "")
    assert "\u202e" not in page
    assert "\\u202eten" in page


@pytest.mark.parametrize(
    ("outcomes", "severity", "headline"),
    [
        (["no-leak-found", "leak"], "high", "Leaks found, and at least one is serious"),
        (["no-leak-found", "leak"], None, "Leaks found, and at least one is serious"),
        (["no-leak-found", "leak"], "low", "Leaks found, but less serious"),
        (["no-leak-found", "inconclusive"], "untested", "No leak found, but"),
        (["no-leak-found"], "none-found", "No leak found"),
        ([], None, "Ask the data's owner"),
    ],
)
def test_the_audit_shows_its_worst_verdict_and_no_record(run, outcomes, severity, headline):
    more = {"recovered": "Jane, 54", "same_as": None, "severity": severity}
    page = Page(run_page(run.report, "", [finding(outcome, **more) for outcome in outcomes]))
    assert f"Audit {headline}" in page.text
    assert ("Leakage audit" in page.headings) == bool(outcomes)
    assert "Jane" not in page.source
    assert "0.123456" not in page.source


def test_a_target_met_by_one_class_is_not_shown_as_good(run):
    met = run.report["fair_target"] | {"verdict": "met", "one_class": None}
    assert target_verdict(FairTarget(**met)).tone == "good"
    assert target_verdict(FairTarget(**met | {"one_class": "no"})).tone == "bad"


def test_a_plain_local_run_claims_no_protection(tmp_path):
    secure_dbfed.train(QUICK | COLUMNS | {"method": "local"}, data=patients(), out=tmp_path)
    text = Page(tmp_path / "report.html").text
    assert "No differential privacy" in text
    assert "No target was set" in text
    assert "ε =" not in text


def test_many_classes_and_a_group_without_test_rows(tmp_path):
    rows = {"data": triple(classes=3, groups=3), "test": triple(classes=3, groups=2)}
    secure_dbfed.train(QUICK, out=tmp_path, **rows)
    text = Page(tmp_path / "report.html").text
    assert "How often each class is predicted" in text
    assert "2 0 n/a n/a" in text
