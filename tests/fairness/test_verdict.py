import numpy as np
import pytest

from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.fairness.criteria import CRITERIA, Target
from secure_dbfed.fairness.evidence import Evidence
from secure_dbfed.fairness.verdict import judge, verdict_notices
from secure_dbfed.notices import Code
from secure_dbfed.report.fairness import target_verdict

NAMES = Vocabulary(["no", "yes"], ["women", "men"], 1)
PARITY = Target("demographic-parity", 0.05)
EVEN = np.array([[[60, 10], [10, 20]], [[60, 10], [10, 20]]])
UNEVEN = np.array([[[70, 0], [20, 10]], [[50, 20], [0, 30]]])


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [(EVEN * 100, "met"), (EVEN, "inconclusive"), (UNEVEN * 100, "missed"), (UNEVEN, "missed")],
)
def test_the_verdict_comes_from_the_interval(counts, verdict):
    section = judge(PARITY, counts, counts, NAMES)
    assert section.verdict == verdict
    assert section.interval[0] <= section.gap <= section.interval[1]
    assert target_verdict(section).headline.startswith(verdict.capitalize())


@pytest.mark.parametrize("criterion", CRITERIA)
def test_an_empty_cell_rules_out_met(criterion):
    counts = EVEN * 1000
    counts[0] = [[0, 0], [35_000, 15_000]]
    section = judge(Target(criterion, 0.9), counts, counts, NAMES)
    assert (section.verdict, section.empty_cells) == ("inconclusive", ["women / no"])
    assert "'women" in target_verdict(section).headline


def test_an_absent_group_neither_meets_nor_hides_a_miss():
    names = Vocabulary(["no", "yes"], ["women", "men", "others"], 1)
    for counts, verdict in (EVEN, "inconclusive"), (UNEVEN, "missed"):
        three = np.concatenate([counts * 1000, np.zeros((1, 2, 2), int)])
        section = judge(PARITY, three, three, names)
        assert (section.verdict, section.unmeasured_groups) == (verdict, ["others"])


def test_meeting_a_target_with_one_class_is_called_that():
    constant = np.array([[[70, 0], [30, 0]]] * 2) * 100
    section = judge(PARITY, UNEVEN * 100, constant, NAMES)
    assert (section.verdict, section.one_class) == ("met", "no")
    assert target_verdict(section).headline.startswith("Met only by predicting one class, 'no'")
    assert next(verdict_notices(section)).code == Code.RULE_GIVES_ONE_CLASS


def test_the_price_and_what_got_worse_are_reported():
    before = np.array([[[90, 0], [0, 10]], [[70, 0], [0, 30]]])
    after = np.array([[[80, 10], [0, 10]], [[70, 0], [10, 20]]])
    section = judge(PARITY, before, after, NAMES)
    assert section.accuracy_paid == pytest.approx(0.1)
    assert section.worsened == ["equal_opportunity_gap", "equalized_odds_gap"]
    notes = target_verdict(section).detail
    assert "cost 10.0 points" in notes and "opportunity gap got worse: from 0.000 to 0.333" in notes


def test_a_miss_names_the_groups():
    assert "'men', 'women'" in str(next(verdict_notices(judge(PARITY, UNEVEN, UNEVEN, NAMES))))


def test_equalized_odds_looks_at_false_positives_too():
    counts = np.array([[[70, 0], [10, 20]], [[40, 30], [10, 20]]]) * 100
    verdicts = [judge(Target(name, 0.05), counts, counts, NAMES).verdict for name in CRITERIA]
    assert verdicts == ["missed", "met", "missed"]


@pytest.mark.parametrize(
    ("rates", "rows"),
    [
        ([[0.2], [0.25]], [3000, 6000]),
        ([[0.01], [0.06]], [500, 20]),
        ([[0.9], [1.0]], [8, 8]),
        ([[0.3, 0.1, 0.6]] * 4, [40, 400, 900, 2000]),
        ([[0.3, 0.1], [0.35, 0.1], [0.3, 0.15]], [900, 900, 900]),
    ],
)
def test_the_interval_covers_the_true_gap(rates, rows):
    generator, rates = np.random.default_rng(0), np.array(rates)
    rows = np.broadcast_to(np.array(rows)[:, None], rates.shape)
    gap = np.ptp(rates, axis=0).max()
    low, high = np.array(
        [
            Evidence(PARITY, generator.binomial(rows, rates), rows, rows >= 0).interval()
            for _ in range(400)
        ]
    ).T
    assert np.mean((low <= gap) & (gap <= high)) >= 0.94
    assert np.mean(high < gap) <= 0.04  # these would be a false "met"
