"""The words and number formats that every kind of report shares."""

import math
from decimal import ROUND_CEILING, Context
from typing import NamedTuple

from secure_dbfed.fairness.criteria import LOWEST_RECALL, RATIO
from secure_dbfed.fairness.sections import Assessment
from secure_dbfed.parts import Count, Figure, Hidden, Interval, shown
from secure_dbfed.registry import title_of
from secure_dbfed.store.report import DataReport, Report, RunReport


class Metric(NamedTuple):
    title: str
    digits: int = 3
    best: str = "0"


METRICS = {
    "accuracy": Metric("Accuracy", best="1"),
    "demographic_parity_gap": Metric("Demographic parity gap"),
    "equal_opportunity_gap": Metric("Equal opportunity gap"),
    "equalized_odds_gap": Metric("Equalised odds gap"),
    RATIO: Metric("Selection rate ratio", best="1"),
    LOWEST_RECALL: Metric("Lowest group recall", best="1"),
    "skewed_error_ratio": Metric("Skewed error ratio", 2, "1"),
    "equal_opportunity_variance": Metric("Equal opportunity variance", 4),
    "demographic_parity_variance": Metric("Demographic parity variance", 4),
    "bias_amplification": Metric("Bias amplification"),
}

GAPS = [name for name in METRICS if name.endswith("_gap")]
USUAL = ["accuracy", *GAPS]


def figure(value: Figure, digits: int = 3) -> str:
    return "n/a" if value is None else f"{value:.{digits}f}"


def share_text(value: Figure) -> str:
    return "n/a" if value is None else f"{value:.1%}"


def count_text(count: Count | None) -> str:
    return "n/a" if count is None else f"{count:,}"


def interval_text(ends: Interval, digits: int = 3) -> str:
    if isinstance(ends, Hidden):
        return figure(ends)
    return " to ".join(figure(end, digits) for end in ends) if ends else "n/a"


def with_unit(name: str, unit: str | None) -> str:
    return f"{name} ({unit})" if unit else name


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def epsilon_text(epsilon: float) -> str:
    """Rounded up, since a smaller ε would be a stronger claim than was earned."""
    digits = 2 if epsilon >= 0.1 else 4
    return f"{math.ceil(round(epsilon * 10**digits, 9)) / 10**digits:.{digits}f}"


def delta_text(delta: float) -> str:
    """Two digits, rounded up like ε. The last bits of a sum, as in 1e-5 + 1e-6, do not count."""
    return f"{float(Context(2, ROUND_CEILING).create_decimal(f'{delta:.12g}')):g}"


def budget_text(epsilon: float, delta: float) -> str:
    return f"ε = {epsilon_text(epsilon)}, δ = {delta_text(delta)}"


def colluders_text(most: int | None) -> str:
    """The condition on any ε that rests on shared noise, to follow that ε. Otherwise empty."""
    return f", if at most {most} site{'s collude' if most > 1 else ' colludes'}" if most else ""


def size_text(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} bytes"


def sizes(data: DataReport) -> tuple[str, str]:
    """Of the training part and of the test part."""
    unit = "people in training" if data.counted == "people" else "training rows"
    if data.test_rows is None:
        return f"{data.training_rows:,} {unit}", "too few test rows to count through the noise"
    whose = f" of {data.test_people:,} people" if data.test_people else ""
    if data.test_people == data.test_rows:
        whose = ", one for each person"
    return f"{data.training_rows:,} {unit}", f"{data.test_rows:,} test rows{whose}"


def setting(report: Report) -> str:
    data = report.data
    task = f": {data.target} by {' and '.join(data.sensitive)}" if data.target else ""
    whose = f" (the model of {report.client})" if report.client else ""
    (training, rows), seen_by, noised = sizes(data), "", ""
    if report.federation:
        seen_by = f", as the site {report.federation.site!r}"
        rows += " at all sites together"
    if report.privacy and report.privacy.extra_epsilon:
        training = f"about {training}"
    if data.held_back:
        training += f" (after {data.held_back:.0%} were held back to aim for the recall)"
    if report.test_count_noise:
        rows = rows if data.test_rows is None else f"about {rows}"
        noised = " The test rows are counted with noise, which the intervals include."
        if most := data.most_rows_of_a_person:
            noised += f" One person weighs at most {counted(most, 'row')}."
    if isinstance(report, RunReport) and report.is_validation:
        sites = f"{counted(len(data.clients), 'site')}, " * bool(report.federation)
        title = f"Validation of a {title_of(report.method)} model on {data.name}"
        return f"{title}{seen_by}{task}. {(sites + rows).capitalize()}.{noised}"
    return (
        f"{title_of(report.method)}{whose} on {data.name}{seen_by}{task}. "
        f"{counted(len(data.clients), 'site')}, {training}, {rows}.{noised}"
    )


def group_title(report: Report) -> str:
    """Codes such as 0 and 1 mean nothing without their column."""
    columns = " and ".join(report.data.sensitive)
    return f"Group by {columns}" if columns else "Group"


def measured_on(found: Assessment) -> list[str]:
    """A sentence, if some of the test rows have no group."""
    if not (rest := found.without_group):
        return []
    whom, sizes = "the test rows that have a group", [group.rows for group in found.groups]
    if isinstance(rest.rows, int) and Hidden not in map(type, sizes):
        about, rows = "about " * found.withholds, sum(shown(size) or 0 for size in sizes)
        if rows or not found.withholds:
            whom = f"{about}{rows:,} test rows that have a group, and not on {about}{rest.rows:,} "
            whom += "without one"
    return [f"Fairness is measured on {whom}. Overall figures count all rows."]
