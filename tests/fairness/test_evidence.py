"""The ratio, precision and floors, and what a number of rows can show of them."""

import numpy as np
import pytest

from secure_dbfed.fairness.assessment import Vocabulary, assess
from secure_dbfed.fairness.criteria import LOWEST_RECALL, RATIO, Target
from secure_dbfed.fairness.noised import Totals
from secure_dbfed.fairness.verdict import judge
from secure_dbfed.fairness.withholding import NoisedTable, assess_noised, judge_noised
from secure_dbfed.report.fairness import target_verdict

NAMES = Vocabulary(["no", "yes"], ["women", "men"], 1)
# Women are selected at 0.2 with a recall of 0.5, and men at 0.4 with one of 0.75.
CELLS = np.array([[[65, 5], [15, 15]], [[50, 10], [10, 30]]])
GAP = "demographic_parity_gap"


def noised(counts, deviation, generator=None):
    counts = generator.normal(counts, deviation) if generator else counts
    return NoisedTable(counts, deviation, Totals.summed(counts, deviation), NAMES)


def judged(text, counts, deviation=0):
    target, table = Target.parse(text), noised(counts, deviation)
    return judge_noised(target, table, table) if deviation else judge(target, counts, counts, NAMES)


@pytest.mark.parametrize("deviation", [0, 5])
def test_a_report_has_the_ratio_and_each_groups_precision(deviation):
    counts = CELLS * 20
    found = assess_noised(noised(counts, deviation)) if deviation else assess(counts, NAMES)
    assert (found.fairness[RATIO], found.fairness[LOWEST_RECALL]) == pytest.approx((0.5, 0.5))
    assert found.true_labels[RATIO] == pytest.approx(0.75)
    assert found.interval(RATIO) == pytest.approx([0.45, 0.555], abs=0.01)
    assert [one.precision for one in found.groups] == pytest.approx([0.75, 0.75])
    assert found.groups[0].by_class["no"].precision == pytest.approx(65 / 80)
    assert found.groups[0].precision_interval == pytest.approx([0.705, 0.79], abs=0.01)


def test_with_more_classes_the_ratio_is_of_the_worst_class():
    counts = 10 * np.stack([np.diag([10, 40, 50]), np.diag([40, 40, 20])])
    names = Vocabulary(["a", "b", "c"], NAMES.groups, 1)
    assert assess(counts, names).fairness[RATIO] == pytest.approx(0.25)


def test_selecting_nobody_has_no_ratio_and_meets_none():
    counts = np.array([[[700, 0], [300, 0]]] * 2)
    found = assess(counts, NAMES)
    assert found.fairness[RATIO] is found.groups[0].precision is None
    assert judged("min-ratio:0.8", counts).verdict == "inconclusive"
    counts[1] = CELLS[1] * 10
    assert assess(counts, NAMES).fairness[RATIO] == 0
    assert judged("min-ratio:0.8", counts).verdict == "missed"


def test_a_ratio_of_rare_selections_is_withheld_where_the_gap_is_not():
    found = assess_noised(noised(np.array([[[1950, 10], [30, 10]]] * 2), 10))
    assert found.fairness[GAP] == 0 and found.fairness[RATIO] is found.interval(RATIO) is None
    assert found.groups[0].precision is found.groups[0].precision_interval is None


@pytest.mark.parametrize("deviation", [0, 10])
@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("min-ratio:0.4", "met"),
        ("min-ratio:0.49", "inconclusive"),
        ("min-ratio:0.8", "missed"),
        ("min-group-recall:0.4", "met"),
        ("min-group-recall:0.49", "inconclusive"),
        ("min-group-recall:0.7", "missed"),
    ],
)
def test_a_floor_is_met_only_if_the_whole_interval_is_above_it(text, verdict, deviation):
    section = judged(text, CELLS * 20, deviation)
    assert (section.verdict, section.gap, section.max_gap) == (verdict, 0.5, None)
    headline = target_verdict(section).headline
    assert (
        headline.startswith(verdict.capitalize()) and f"at least {text[-4:].strip(':')}" in headline
    )


@pytest.mark.parametrize("deviation", [0, 8])
@pytest.mark.parametrize("text", ["min-ratio:0.8", "min-group-recall:0.8"])
def test_the_intervals_of_floors_cover_the_truth(text, deviation):
    generator = np.random.default_rng(0)
    drawn = (generator.multinomial(1500, CELLS.ravel() / 200).reshape(2, 2, 2) for _ in range(300))
    tables = (noised(one, deviation, generator) for one in drawn)
    low, high = np.array([one.evidence(Target.parse(text)).interval() for one in tables]).T
    assert np.mean((low <= 0.5) & (high >= 0.5)) >= 0.94 and np.mean(high - low) < 0.32


@pytest.mark.parametrize("deviation", [0, 15])
def test_chance_is_what_equal_rates_show_on_so_many_rows(deviation):
    generator, fair = np.random.default_rng(1), np.array([CELLS.sum(0)] * 2)
    drawn = (generator.multinomial(2000, fair.ravel() / 400).reshape(2, 2, 2) for _ in range(600))
    rates = np.array([noised(one, deviation, generator).margins.selection_rates for one in drawn])
    low, high = np.sort(rates[..., 1]).T
    found = assess_noised(noised(CELLS * 10, deviation)) if deviation else assess(CELLS * 10, NAMES)
    assert found.perfectly_fair[GAP] == pytest.approx(np.mean(high - low), rel=0.12)
    assert found.perfectly_fair[RATIO] == pytest.approx(np.mean(low / high), abs=0.01)


@pytest.mark.parametrize("deviation", [0, 10])
@pytest.mark.parametrize(
    ("text", "then"),
    [
        ("demographic-parity:0.22", "met"),
        ("min-ratio:0.53", "missed"),
        ("min-group-recall:0.48", "met"),
    ],
)
def test_the_rows_that_would_settle_a_verdict_do_settle_it(text, then, deviation):
    section = judged(text, CELLS * 10, deviation)
    assert section.verdict == "inconclusive"
    assert f"{section.rows_to_settle:,} test rows" in target_verdict(section).detail
    times = section.rows_to_settle / CELLS.sum()
    settled = judged(text, CELLS * int(np.ceil(times)), deviation)
    assert (settled.verdict, settled.rows_to_settle) == (then, None)
    assert judged(text, CELLS * int(0.85 * times), deviation).verdict == "inconclusive"


def test_a_figure_on_the_bound_is_never_settled_but_equal_rates_would_be():
    counts = np.array([[[65, 5], [15, 15]], [[63, 7], [15, 15]]]) * 5
    section = judged("demographic-parity:0.02", counts)
    assert section.rows_to_settle is None
    even = np.array([counts.sum(0)] * 2) * (1 + section.rows_if_fair // 2000)
    assert judged("demographic-parity:0.02", even).verdict == "met"
