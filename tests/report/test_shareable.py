import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from secure_dbfed.adaptation.report.plots import means_of_neighbours
from secure_dbfed.notices import paragraphs
from secure_dbfed.parts import Hidden
from secure_dbfed.report.scores import cut_off
from secure_dbfed.report.verdict import of_fairness, of_ranking
from secure_dbfed.report.wording import GAPS
from secure_dbfed.store.report import RunReport
from tests.report.reports import for_a_page, report_of, shows_every_rate

PARITY = "demographic_parity_gap"
# The counts that each figure tells, over the cells TN, FP, FN and TP.
TELLS = {
    "rows": [[1, 1, 1, 1]],
    "base_rate": [[0, 0, 1, 1], [1, 1, 0, 0]],
    "selection_rate": [[0, 1, 0, 1], [1, 0, 1, 0]],
    "accuracy": [[1, 0, 0, 1], [0, 1, 1, 0]],
    "true_positive_rate": [[0, 0, 0, 1], [0, 0, 1, 0]],
    "false_positive_rate": [[0, 1, 0, 0], [1, 0, 0, 0]],
}


def test_no_small_cell_can_be_solved_for():
    generator = np.random.default_rng(0)
    for _ in range(60):
        groups = generator.integers(2, 5)
        cells = generator.choice([0, 1, 4, 9, 10, 25, 60, 200], (groups, 4))
        cells[0, [0, 3]] += 30
        page = for_a_page(report_of(cells))
        totals = {"rows": 1, "accuracy": page.accuracy}
        totals["base_rate"] = page.majority_class_accuracy
        told = [
            np.kron(whose, TELLS[name])
            for whose, owner in [
                (np.ones(groups), totals),
                *zip(np.eye(groups), page.groups, strict=True),
            ]
            for name in TELLS
            if isinstance(dict(owner).get(name), int | float)
        ]
        known, flat = np.concatenate(told), cells.ravel()
        for cell in np.eye(flat.size)[(flat > 0) & (flat < 10)]:
            low, high = (s * linprog(s * cell, A_eq=known, b_eq=known @ flat).fun for s in (1, -1))
            assert high - low > 0.4, cells


def test_large_cells_are_all_shown():
    report = report_of([[50, 10, 12, 30], [80, 20, 15, 40]])
    assert shows_every_rate(report)


def test_one_person_sets_no_gap_and_shows_in_no_warning():
    report = report_of([[50, 10, 12, 30], [80, 20, 15, 40], [30, 10, 10, 10], [0, 0, 0, 1]])
    page = for_a_page(report)
    assert page.fairness[PARITY] == pytest.approx(40 / 102 - 20 / 60)
    assert page.unmeasured_groups[PARITY] == ["g3"] and "'g3'" in of_fairness(page).detail
    assert isinstance(page.groups[3].selection_rate, Hidden)
    assert "g2 /" in str(paragraphs(report["notices"], exact=True))
    assert "g2 /" not in str(paragraphs(page.notices, exact=False))
    assert len(paragraphs(report["notices"], exact=True)) == 1 < len(report["notices"])


def test_large_selected_counts_show_the_parity_gap_beside_few_errors():
    report = report_of([[25, 5, 2, 10], [45, 14, 11, 73]])
    gaps = for_a_page(report).fairness
    assert gaps[PARITY] == report["fairness"][PARITY]
    assert isinstance(gaps["equal_opportunity_gap"], Hidden)


def test_a_wide_gap_shows_even_if_it_rests_on_a_small_count():
    page = for_a_page(report_of([[900, 3, 60, 2], [100, 90, 50, 760]]))
    assert f"{page.fairness[PARITY]:.2f}" == "between 0.80 and 0.90"


@given(
    st.lists(
        st.lists(st.sampled_from([0, 1, 9, 25, 200]), min_size=4, max_size=4),
        min_size=2,
        max_size=4,
    )
)
def test_a_hidden_gap_lies_between_the_bounds_on_the_page(cells):
    report = report_of([[30, 0, 0, 30], *cells])
    for name in GAPS:
        if isinstance(gap := for_a_page(report).fairness[name], Hidden):
            assert gap.at_least - 1e-9 <= report["fairness"][name] <= gap.at_most + 1e-9


def test_the_bounds_of_a_gap_tell_no_small_count_from_another():
    pages = (for_a_page(report_of([[40 - n, n, 0, 0], [100, 90, 50, 760]])) for n in range(1, 10))
    assert len({page.fairness[PARITY] for page in pages}) == 1


def test_a_small_group_that_counts_in_one_gap_is_not_given_away_by_it():
    report = report_of([[270, 30, 40, 160], [260, 40, 50, 150], [4, 2, 11, 5]])
    assert report["unmeasured_groups"][PARITY] == ["g2"]
    assert report["fairness"]["equal_opportunity_gap"] == pytest.approx(0.8 - 5 / 16)
    assert isinstance(for_a_page(report).fairness["equal_opportunity_gap"], Hidden)


def test_what_a_cut_off_does_tells_no_small_count_from_another():
    def told(missed):
        report = report_of([[200, 20 + missed, missed, 24 - missed], [200, 20, 0, 0]])
        ends = {"share_interval": [0.1, 0.2], "recall_interval": [0.5, 1 - missed / 100]}
        figures = {"share": 64 / 465, "recall": 1 - missed / 24} | ends
        page = for_a_page(report | {"selection": figures, "cut_off": figures | {"score": 0.2}})
        return cut_off(page).partition("positive ones")[2]

    assert len({told(missed) for missed in range(1, 10)}) == 1 and "between" in told(4)


def test_a_rare_outcome_is_judged_by_its_scores():
    report = report_of([[500, 0, 40, 0], [400, 0, 50, 0]])
    for low, tone in (0.7, "caution"), (0.49, "bad"):
        scores = {"auc": 0.75, "intervals": {"auc": [low, 0.8]}}
        assert of_ranking(RunReport(**report, scores=scores)).tone == tone


def test_a_dot_stands_for_ten_records_or_more():
    points = np.random.default_rng(0).normal(size=(79, 2))
    assert [len(means_of_neighbours(points[:n])) for n in (9, 19, 20, 79)] == [0, 1, 2, 7]
