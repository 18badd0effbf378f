import pytest

from secure_dbfed.report.audit.summary import summary_of


def entry_for(*findings):
    usual = {"attack": "membership-over-rounds", "view": "coordinator", "scenario": "as-trained"}
    usual |= {"client": "north", "same_as": None, "reason": "Too weak.", "measure": "AUC"}
    audit = {"findings": [usual | one for one in findings], "encrypted": False, "epsilon": 1}
    (entry,) = summary_of(audit)
    return entry


@pytest.mark.parametrize(
    ("unsure", "severity"), [(0, "none-found"), (1, "none-found"), (2, "untested")]
)
def test_no_leak_is_claimed_only_where_most_findings_reach_a_conclusion(unsure, severity):
    findings = [{"verdict": "no-leak-found"}] * 2 + [{"verdict": "inconclusive"}] * unsure
    assert entry_for(*findings)["severity"] == severity


@pytest.mark.parametrize(("score", "severity"), [(0.62, "low"), (0.9, "high")])
def test_a_reconstruction_is_serious_only_by_a_clear_margin(score, severity):
    finding = {"attack": "reconstruction", "measure": "share of cells", "verdict": "leak"}
    assert entry_for(finding | {"score": score, "null_score": 0.61})["severity"] == severity


def test_an_exposed_group_raises_the_severity_and_lends_no_figure():
    overall = {"verdict": "leak", "score": 0.52, "true_positive_rate": 0.01}
    overall |= {"false_positive_rate": 0.01, "attack": "membership"}
    group = overall | {"name": "Inuit", "score": 0.93, "true_positive_rate": 0.47}
    entry = entry_for(overall | {"groups": [group]})
    assert entry["severity"] == "high" and "52%" in entry["how_much"]
    assert not any(part in str(entry) for part in ("Inuit", "93", "47"))
