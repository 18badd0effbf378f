"""What may reach a page, and what never does."""

from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from secure_dbfed.data.examples import Notices
from secure_dbfed.fairness.sections import (
    Findings,
)
from secure_dbfed.notices import Code, Exact, Notice, paragraphs
from secure_dbfed.parts import Shared
from secure_dbfed.report.run import run_page
from secure_dbfed.report.shareable import shareable
from secure_dbfed.results.findings import report_of
from secure_dbfed.store.report import DataReport, Noticed, RunReport
from tests.report import reports
from tests.report.pages import Page

SECRET = "Jane Doe has 40 rows"


@pytest.fixture
def content():
    return reports.report_of([[50, 10, 12, 30], [80, 20, 15, 40]])


def written_with(content, *notices):
    """Through the door that every command uses."""
    stated = RunReport(**content)
    findings = Findings(**{name: content[name] for name in content.keys() & Findings.model_fields})
    spec = SimpleNamespace(classes=content["classes"], positive=1)
    return report_of(RunReport, stated.provenance(), spec, findings, notices).content()


def test_a_notice_from_exact_rows_goes_to_the_log_and_never_to_a_report(content, caplog):
    exact, public = Notice.of(Code.REPEATED_IDENTIFIER, SECRET), Notice.of(Code.POOLED, "Pooled.")
    report = written_with(content, exact, public)
    page = Page(run_page(report, ""))
    assert "Pooled." in page.text and report["warnings"] == ["Pooled."]
    assert SECRET not in page.source + str(report) and caplog.messages == [SECRET]
    with pytest.raises(ValidationError, match="repeated-identifier"):
        run_page(content | {"notices": [exact]}, "")


def test_the_data_keeps_a_notice_from_exact_rows_apart():
    notices = Notices()
    notices.add(Code.ROWS_LEFT_OUT, SECRET)
    notices.add(Code.COLUMNS_LEFT_OUT, "Left out.")
    assert notices.private == [SECRET]
    assert [notice.code for notice in notices.warnings] == [Code.COLUMNS_LEFT_OUT]


def test_exact_words_stay_in_report_json(content):
    report = written_with(content, Notice.of(Code.THIN_CELLS, "Look: ", Exact(SECRET, "a few")))
    page = Page(run_page(report, ""))
    assert report["warnings"] == [f"Look: {SECRET}"]
    assert "Look: a few" in page.text and SECRET not in page.source


def test_a_field_reaches_a_page_only_if_it_is_declared(content):
    class Data(DataReport):
        undeclared: str = SECRET
        declared: Shared[str] = "for all to see"

    class Later(RunReport):
        data: Shared[Data]
        undeclared: str = SECRET

    content["groups"][0]["unknown"] = content["fairness"]["unknown"] = 0.123456
    report = Later(**content, unknown=SECRET)
    assert report.content()["unknown"] == report.undeclared == SECRET
    copy = shareable(report)
    assert copy.data.declared == "for all to see"
    assert SECRET not in repr(copy) and "0.123456" not in repr(copy)
    for part, name in (copy, "undeclared"), (copy, "unknown"), (copy.data, "undeclared"):
        assert not hasattr(part, name)


def test_a_warning_of_an_earlier_release_is_shown_whole_but_not_on_a_page(content):
    del content["notices"]
    content["warnings"] = [SECRET, "Another."]
    assert paragraphs(Noticed(**content).notices, exact=True) == content["warnings"]
    page = Page(run_page(content, ""))
    assert SECRET not in page.source and page.text.count("read them in report.json") == 1


def test_the_gravest_notice_comes_first_and_one_subject_is_one_paragraph():
    codes = Code.COLUMNS_LEFT_OUT, Code.THIN_CELLS, Code.COLLAPSED, Code.TINY_GROUPS
    notices = [Notice.of(code, code.value) for code in codes]
    expected = ["collapsed", "tiny-groups thin-cells", "columns-left-out"]
    assert paragraphs(notices, exact=False) == expected


def test_the_codes_are_listed_by_severity():
    severities = [code.severity for code in Code]
    assert severities == sorted(severities, key=["high", "medium", "low"].index)


def test_what_many_sites_have_in_common_is_said_once():
    each = [Notice.of(Code.COLLAPSED, "Poor", Exact(f" at {n}"), ".").of_one(n) for n in "abc"]
    assert paragraphs(each, exact=True) == ["a: Poor at a. Likewise 'b', 'c'."]
