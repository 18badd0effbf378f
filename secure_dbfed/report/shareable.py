"""The copy of a report that pages are drawn from: its declared fields, without small cells."""

import math
from collections.abc import Iterable, Sequence
from functools import singledispatch
from typing import TypeVar

import numpy as np

from secure_dbfed.fairness.criteria import LOWEST_RECALL, RATIO
from secure_dbfed.fairness.measurable import rough_interval
from secure_dbfed.fairness.sections import (
    Assessment,
    FairTarget,
    Group,
    Measured,
    Metrics,
    Scores,
    Selection,
)
from secure_dbfed.parts import SMALLEST_SHOWN, Figure, Hidden, only_shared, shown
from secure_dbfed.report.disclosure import (
    DIGITS,
    cells_shown,
    is_small,
    rates_shown,
    split_shown,
)
from secure_dbfed.store.report import Report, RunReport, SiteResult, SiteShares

R = TypeVar("R", bound=Report)

_SELECTED, _FOUND, _WRONGLY = "selection_rate", "true_positive_rate", "false_positive_rate"
_PARITY = "demographic_parity_gap"
# The groups' rates that each metric could be solved for.
_MADE_OF = {
    _PARITY: [_SELECTED],
    "equal_opportunity_gap": [_FOUND],
    "equalized_odds_gap": [_FOUND, _WRONGLY],
    RATIO: [_SELECTED],
    LOWEST_RECALL: [_FOUND],
    "skewed_error_ratio": ["accuracy"],
    "equal_opportunity_variance": [_FOUND, _WRONGLY],
    "demographic_parity_variance": [_SELECTED],
    "bias_amplification": [_SELECTED],
}


def shareable(original: R) -> R:
    """`Hidden` takes the place of each figure that is left out."""
    report = original.model_copy(deep=True)
    if report.withholds:  # noise hides the small cells
        return only_shared(report)
    if report.groups:
        _hide_groups(report)
    _hide_totals(report)
    if report.cut_off and not report.privacy:  # a page tells no figure without its interval
        report.cut_off.share_interval = report.cut_off.recall_interval = None
    if report.fair_target:
        _hide_target(report, report.fair_target, original)
    hide_own_sections(report)
    return only_shared(report)


@singledispatch
def hide_own_sections(report: Report) -> None:
    """Each kind of report registers how the small cells of its further sections are hidden."""
    raise TypeError(f"Nothing says how to hide the small cells of a {type(report).__name__}.")


@hide_own_sections.register
def _of_run(report: RunReport) -> None:
    if report.sites:
        _hide_sites(report, report.sites)
    if mix := report.training_mix:
        _hide_mix(mix, np.array([site.rows for site in mix]))
    _hide_curves(report)


def people(report: Assessment, rows: Figure) -> float:
    """So many rows as a count of people: it reaches ten only if they surely hold ten."""
    sizes, count = report.cell_sizes, shown(rows) or 0
    return count * SMALLEST_SHOWN / sizes.rows_of_ten_people if sizes else count


def hidden_share(value: Figure, rows: float) -> Figure:
    """A share of `rows`, or in its place a bound, if a part of them is small."""
    if not isinstance(value, float) or not (is_small(value * rows) or is_small((1 - value) * rows)):
        return Hidden() if is_small(rows) else value
    high = value * rows >= SMALLEST_SHOWN and rows >= 3 * SMALLEST_SHOWN
    return Hidden(1 - SMALLEST_SHOWN / rows if high else 0)


def shares_shown(
    values: Iterable[Figure], rows: Sequence[float], allowed: list[bool]
) -> np.ndarray:
    """Which of these shares of `rows` may stand beside their total."""
    part = np.array([shown(value) or 0 for value in values]) * rows
    return split_shown(np.stack([part, rows - part], 1), np.array(allowed))


def hide_scores(owner: Assessment | Group) -> None:
    if owner.scores:
        names = "auc", "average_precision", "brier", "calibration_error"
        hidden = dict.fromkeys(names, Hidden())
        owner.scores = Scores.model_validate(hidden | {"calibrated": owner.scores.calibrated})


def hide_like(other: Measured, report: Measured) -> list[str]:
    """Another model's metrics on the same rows. It returns their names."""
    names = [name for name, value in (report.fairness or {}).items() if isinstance(value, Hidden)]
    if other.fairness:
        other.fairness |= dict.fromkeys(names, Hidden())
    return names


def _cells(group: Group, rows: float) -> list[float]:
    def part(rate: Figure, whole: float) -> float:
        return (shown(rate) or 0) * whole

    positives = part(group.base_rate, rows)
    found = part(group.true_positive_rate, positives)
    wrongly = part(group.false_positive_rate, rows - positives)
    right = part(group.accuracy, rows) - found
    return [found, wrongly, positives - found, right, rows - positives - wrongly - right]


def _hide_groups(report: Report) -> None:
    groups, noised = report.parts_of_rows(), bool(report.test_count_noise)
    sizes = [people(report, group.rows) for group in groups]
    weighed = report.cell_sizes.people if report.cell_sizes else None
    cells = np.array(weighed or list(map(_cells, groups, sizes))).round(DIGITS).clip(0)
    cells[:, 4] *= len(report.classes) > 2
    visible = rates_shown(cells, noised=noised)
    # Such a group's figures are hidden only because a tiny one would follow from the totals.
    covers = ~visible["rows"] & (cells[:, :4] >= SMALLEST_SHOWN).all(1) & (len(report.classes) == 2)
    covering = {group.name for group, does in zip(groups, covers, strict=True) if does}
    for index, group in enumerate(groups):
        if len(report.classes) == 2:
            group.by_class = {}  # it would repeat the group's rates
        if not group.rows and not noised:
            continue
        if group.by_class:
            _hide_classes(group, sizes[index], report.positive_label, visible[_SELECTED][index])
        for rate, own in visible.items():
            if not own[index]:
                setattr(group, rate, Hidden())
        if group.precision is not None and not (visible[_FOUND] & visible[_WRONGLY])[index]:
            group.precision = Hidden()  # beside those two it tells nothing new
        if not visible["accuracy"][index]:
            group.accuracy_interval = Hidden()
        if not visible["base_rate"][index]:
            hide_scores(group)
    groups = report.groups  # no metric rests on the other rows
    hidden = dict.fromkeys(_hide_metrics(report.fairness or {}, groups, report, covering), Hidden())
    _bound_gaps(report)
    if report.intervals:
        report.intervals.update(hidden)
    if report.spread:
        report.spread.update(hidden)
    large = [group for group in groups if group.name not in report.small_groups]
    _hide_metrics(report.fairness_among_large_groups or {}, large, report, covering)
    if report.selection and not all(visible[rate].all() for rate in (_SELECTED, _FOUND)):
        rows, positives = people(report, report.data.test_rows), cells[:, [0, 2]].sum()
        share, recall = (
            _rough(report.selection.share, rows),
            _rough(report.selection.recall, positives),
        )
        report.selection = Selection(share=share, recall=recall)
    if any(isinstance(group.base_rate, Hidden) for group in groups):
        report.true_labels = dict.fromkeys(report.true_labels or (), Hidden())
    _hide_chance(report, visible)
    if cells[:, [0, 2]].sum().round(DIGITS) < SMALLEST_SHOWN:
        hide_scores(report)


def _hide_chance(report: Report, visible: dict[str, np.ndarray]) -> None:
    """These figures follow from the rates of all groups together, and from the rows behind them."""
    filled = np.flatnonzero([bool(group.rows) for group in report.groups])
    for name, value in (chance := report.perfectly_fair or {}).items():
        if value is not None and not all(visible[rate][filled].all() for rate in _MADE_OF[name]):
            chance[name] = Hidden()


def _hide_classes(group: Group, rows: float, positive: str, positive_shown: bool) -> None:
    counts = np.array(
        [[(shown(own.selection_rate) or 0) * rows] for own in group.by_class.values()]
    )
    others = np.array([name != positive for name in group.by_class])
    visible = ~others & positive_shown
    visible[others] = split_shown(counts[others]) & positive_shown
    for own, is_visible in zip(group.by_class.values(), visible, strict=True):
        if not is_visible:
            own.selection_rate = Hidden()


def _hide_metrics(
    metrics: Metrics, groups: list[Group], report: Report, covering: set[str]
) -> list[str]:
    """Those that rest on a hidden rate. It returns their names.

    One figure of a `covering` group solves none of its cells, so the parity gap may rest on it.
    """
    for name in metrics.keys() - _MADE_OF.keys():
        del metrics[name]  # nobody has said what it gives away
    for name in [name for name, value in metrics.items() if value is not None]:
        rates, left_out = _MADE_OF[name], set(report.groups_in_no_gap)
        own = [
            g for g in groups if g.name not in left_out | (covering if name == _PARITY else set())
        ]
        figures = [getattr(group, rate) for group in own for rate in rates]
        if _SELECTED in rates:
            figures += [one.selection_rate for group in own for one in group.by_class.values()]
        if any(isinstance(figure, Hidden) for figure in figures):
            metrics[name] = Hidden()
    return [name for name, value in metrics.items() if isinstance(value, Hidden)]


def _bound_gaps(report: Report) -> None:
    """A wide gap must show, even if its rates may not."""
    for name, least in (report.gaps_at_least or {}).items():
        if report.fairness and report.gaps_at_most and isinstance(report.fairness[name], Hidden):
            report.fairness[name] = Hidden(least, report.gaps_at_most[name])


def _rough(share: Figure, rows: float) -> Figure:
    if not isinstance(share, float) or not rows:
        return None
    low, high = rough_interval(np.array(share), np.array(rows))
    return Hidden(math.floor(100 * low) / 100, math.ceil(100 * high) / 100)


def _hide_totals(report: Report) -> None:
    rows = people(report, report.data.test_rows)
    report.accuracy = hidden_share(report.accuracy, rows)
    report.majority_class_accuracy = hidden_share(report.majority_class_accuracy, rows)
    report.source_only_accuracy = hidden_share(report.source_only_accuracy, rows)
    if isinstance(report.accuracy, Hidden) and report.intervals:
        report.intervals["accuracy"] = Hidden()
    if isinstance(report.majority_class_accuracy, Hidden):
        hide_scores(report)
    if Hidden in (type(report.accuracy), type(report.majority_class_accuracy)):
        report.importance = None  # it is a difference of the hidden figures


def _hide_target(report: Report, target: FairTarget, original: Report) -> None:
    before, after = target.before, target.after
    after.accuracy, after.fairness, after.groups = report.accuracy, report.fairness, report.groups
    before.accuracy = hidden_share(before.accuracy, people(report, report.data.test_rows))
    hide_like(before, report)
    visible = shares_shown(
        _accuracies_before(original),
        [people(report, group.rows) for group in original.parts_of_rows()],
        [isinstance(group.accuracy, float) for group in report.parts_of_rows()],
    )
    for group, is_visible in zip(before.groups, visible, strict=False):
        if not is_visible:
            group.accuracy = Hidden()
    if Hidden in (type(before.accuracy), type(after.accuracy)):
        target.accuracy_paid = Hidden()
    if isinstance(gap := report.metric(target.metric), Hidden):
        # The verdict itself is a bound, which these must not seem to contradict.
        if gap.at_most is not None and target.verdict == "met":
            gap = Hidden(gap.at_least, min(gap.at_most, target.target.bound))
        elif gap.at_most is not None and target.verdict == "missed":
            gap = Hidden(max(gap.at_least, target.target.bound), gap.at_most)
        target.gap, target.interval = gap, Hidden()
        report.fairness = after.fairness = (report.fairness or {}) | {target.metric: gap}
    if Hidden in (type(gap), type((report.perfectly_fair or {}).get(target.metric))):
        target.perfectly_fair = target.rows_to_settle = target.rows_if_fair = None
    target.empty_cells = target.empty_cells and Hidden()


def _accuracies_before(report: Report) -> list[Figure]:
    """Without the rule. That of the rows without a group would follow from the others."""
    assert report.fair_target is not None
    before, rows = report.fair_target.before, [shown(g.rows) or 0 for g in report.parts_of_rows()]
    each = [shown(group.accuracy) or 0 for group in before.groups]
    if not report.without_group:
        return [*each]
    return [*each, ((shown(before.accuracy) or 0) * sum(rows) - np.dot(each, rows[:-1])) / rows[-1]]


def _hide_sites(report: RunReport, sites: list[SiteResult]) -> None:
    rows = [people(report, site.test_rows) for site in sites]
    sized = split_shown(np.array(rows)[:, None])
    # Where sites are the groups, their figures would fill in the groups' hidden ones.
    partition = report.training.partition if report.training else ""
    if partition.removeprefix("column:") in report.data.sensitive:
        sized &= all(isinstance(group.selection_rate, float) for group in report.groups)
        sized &= all(isinstance(group.accuracy, float) for group in report.groups)
    accurate = shares_shown([site.accuracy for site in sites], rows, list(sized))
    for site, size, visible in zip(sites, sized, accurate, strict=True):
        for name in (*["test_rows"] * (not size), *["accuracy", "auc"] * (not visible)):
            if getattr(site, name) is not None:
                setattr(site, name, Hidden())
    _hide_mix(sites, np.array(rows) * sized)


def _hide_mix(sites: Sequence[SiteShares], rows: np.ndarray) -> None:
    for table in ([site.classes for site in sites], [site.groups for site in sites]):
        shares = np.array([[shown(share) or 0 for share in own.values()] for own in table])
        for own, visible in zip(table, cells_shown(shares * rows[:, None]), strict=True):
            own.update({name: Hidden() for name, ok in zip(own, visible, strict=True) if not ok})


def _hide_curves(report: RunReport) -> None:
    """A curve must not show, for an earlier round, what the page hides for the last."""
    gap, curves = report.metric(_PARITY), report.learning_curves or {}
    for kind, curve in list(curves.items()):
        if curve.noise:
            continue
        if isinstance(report.accuracy, Hidden) or is_small(curve.smallest_class):
            del curves[kind]
        elif isinstance(gap, Hidden) or is_small(curve.smallest_group / 3):
            for point in curve.points:
                point.demographic_parity_gap = Hidden()
        else:
            continue
        report.hides_curves = True
