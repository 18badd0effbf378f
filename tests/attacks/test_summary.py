import pytest

from secure_dbfed.report.audit.sections import audit_verdict
from secure_dbfed.report.audit.summary import graded, summary_of


def audit_of(*findings, **facts):
    usual = {"attack": "membership-over-rounds", "view": "coordinator", "scenario": "as-trained"}
    usual |= {"client": "north", "same_as": None, "reason": "Too weak.", "measure": "AUC"}
    audit = {"findings": [usual | one for one in findings], "encrypted": False, "epsilon": 1}
    return audit | facts


def entry_for(*findings, **facts):
    (entry,) = summary_of(audit_of(*findings, **facts))
    return entry


def members(score, rate, **more):
    rates = {"true_positive_rate": rate, "false_positive_rate": 0.01}
    return {"verdict": "leak", "score": score} | rates | more


@pytest.mark.parametrize(("score", "tone"), [(0.59, "caution"), (0.9, "bad")])
def test_the_card_has_the_severity_of_the_audits_own_page(score, tone):
    audit = audit_of(members(score, 0.02))
    assert audit_verdict(graded(audit["findings"], summary_of(audit))).tone == tone


def test_each_figure_stands_beside_the_bound_in_its_own_measure():
    finding = members(0.59, 0.008, score_bound=0.9519, true_positive_bound=0.198)
    pair, rates = entry_for(finding)["how_much"].split(". ")
    assert "59%" in pair and "95.2%" in pair and "19.8" not in pair
    assert "0.8 of 100" in rates and "19.8" in rates


def test_each_party_gets_the_figure_of_what_it_sees():
    entry = entry_for(members(0.9, 0.3), members(0.55, 0.02, view="participant"))
    alone, summed = entry["how_much"].split("For any other site")
    assert "coordinator" in alone and "90%" in alone and "55%" in summed
    shared = entry_for(members(0.55, 0.02, view="participant"), encrypted=True, colluding_sites=3)
    assert shared["who"] == "any 3 other sites together"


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


def test_a_record_that_takes_all_the_others_to_rebuild_is_less_serious_and_says_so():
    finding = {"attack": "reconstruction", "measure": "share of cells", "verdict": "leak"}
    entry = entry_for(finding | {"score": 1, "null_score": 0.4, "informed": True})
    assert entry["severity"] == "low" and "every other record" in entry["how_much"]


def test_an_exposed_group_raises_the_severity_and_lends_no_figure():
    overall = {"verdict": "leak", "score": 0.52, "true_positive_rate": 0.01}
    overall |= {"false_positive_rate": 0.01, "attack": "membership"}
    group = overall | {"name": "Inuit", "score": 0.93, "true_positive_rate": 0.47}
    entry = entry_for(overall | {"groups": [group]})
    assert entry["severity"] == "high" and "52%" in entry["how_much"]
    assert not any(part in str(entry) for part in ("Inuit", "93", "47"))
