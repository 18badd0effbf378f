"""What a report says of accuracy, of the groups, and of a fairness target."""

import math
from collections.abc import Iterable, Iterator, Sequence

from secure_dbfed.errors import listing
from secure_dbfed.fairness.criteria import RATIO
from secure_dbfed.fairness.findings import WHY_NOT_APPLIED
from secure_dbfed.fairness.groups import is_catch_all
from secure_dbfed.fairness.sections import Assessment, Estimated, FairTarget, Group
from secure_dbfed.parts import Figure, Hidden, Interval, shown
from secure_dbfed.report.blocks import (
    Blocks,
    Cell,
    Column,
    Heading,
    Note,
    PageOnly,
    Table,
    Text,
    Tone,
    Verdict,
)
from secure_dbfed.report.wording import (
    GAPS,
    METRICS,
    USUAL,
    count_text,
    figure,
    group_title,
    interval_text,
    measured_on,
)
from secure_dbfed.store.report import Attribute, Report

_GOALS = {
    "demographic-parity": "a demographic parity gap of at most {:g}",
    "equal-opportunity": "an equal opportunity gap of at most {:g}",
    "equalized-odds": "an equalised odds gap of at most {:g}",
    "min-ratio": "a ratio of selection rates of at least {:g}",
    "min-group-recall": "a recall of at least {:g} in every group",
}
_PAPER = {
    "skewed_error_ratio": "the highest group's error rate over the lowest's.",
    "equal_opportunity_variance": "how much the groups' true positive rates vary.",
    "demographic_parity_variance": "how much the groups' predicted rates vary.",
    "bias_amplification": "how far one group dominates the predictions. Size raises it too.",
}
WITHHELD = (
    "The test rows are counted with noise, so every figure of them is an estimate. One that would "
    "be mostly noise is withheld, and shown as n/a."
)
_RATES = "base_rate", "selection_rate", "true_positive_rate", "false_positive_rate", "precision"
_TONES: dict[str, Tone] = {"met": "good", "inconclusive": "caution", "missed": "bad"}


def fairness(report: Report) -> Blocks:
    """The metrics, what any rule did to them, and the groups."""
    yield _metrics(report, _usual(report), by_chance=True)
    majority = (
        f"Always predicting the majority class scores {figure(report.majority_class_accuracy)}."
    )
    notes = [majority] * (report.majority_class_accuracy is not None)
    notes += [_gap_meaning(report), *unmeasured(report), *_without_small_groups(report)]
    yield Note(" ".join(notes + [WITHHELD] * report.withholds))
    if report.fair_target and report.fair_target.applied:
        yield from _rule(report.fair_target, _usual(report), noised=bool(report.test_count_noise))
    yield Heading("By group", 3)
    yield from by_group(report)


def appendix(report: Report) -> Blocks:
    if any(report.metric(name) is not None for name in _PAPER):
        title = Heading("Appendix: the DBFed paper's metrics")
        notes = (Note(f"{METRICS[name].title}: {line}") for name, line in _PAPER.items())
        yield PageOnly([title, _metrics(report, _PAPER), *notes], on_one_sheet=True)


def _usual(report: Report) -> list[str]:
    aimed = [report.fair_target.metric] if report.fair_target else []
    return list(dict.fromkeys([*USUAL, *[RATIO] * (RATIO in (report.fairness or ())), *aimed]))


def uncertainty(found: Estimated, name: str) -> str:
    digits = METRICS[name].digits
    if found.spread:
        return "± " + figure(found.spread.get(name), digits)
    if found.fair_target and found.fair_target.metric == name:
        if found.withholds and found.fair_target.gap is None:
            return figure(None)
        return _target_interval(found.fair_target)  # the one that the verdict rests on
    return interval_text(found.interval(name), digits)


def _metrics(report: Report, names: Iterable[str], *, by_chance: bool = False) -> Table:
    chance = (by_chance and report.perfectly_fair) or {}
    rows = [
        [
            METRICS[name].title,
            figure(report.metric(name), METRICS[name].digits),
            uncertainty(report, name),
            *[figure(chance[name]) if name in chance else ""] * bool(chance),
            figure((report.true_labels or {}).get(name, 1.0), METRICS[name].digits),
            METRICS[name].best,
        ]
        for name in names
    ]
    doubt = "Sites' spread" if report.spread else "95% interval"
    return Table(
        ["On test rows", "Model", doubt, *["If fair"] * bool(chance), "True labels", "Ideal"], rows
    )


def _gap_meaning(report: Report) -> str:
    subject = "a class (the worst class is shown)"
    if len(report.classes) == 2:
        subject = repr(report.positive_label)
    return (
        f"A gap is the highest group's rate minus the lowest's. Parity compares how often "
        f"{subject} is predicted, opportunity how often it is found where true, and odds also how "
        "often it is predicted wrongly. The ratio is the lowest group's rate of predictions over "
        "the highest's, among the groups in the parity gap. "
        "'True labels' is what a perfect predictor would score."
    ) + (
        " 'If fair' is what a rule with exactly equal rates would show on average, by chance alone."
    ) * bool(report.perfectly_fair)


def gaps_text(gaps: dict[str, Figure]) -> str:
    return "; ".join(f"{METRICS[name].title.lower()} {figure(gaps[name])}" for name in GAPS)


def unmeasured(found: Estimated) -> Iterator[str]:
    """For each set of groups that a gap leaves out, a sentence."""
    if isinstance(found, Assessment):
        yield from measured_on(found)
    gaps: dict[tuple[str, ...], list[str]] = {}
    for name, groups in (found.unmeasured_groups or {}).items():
        if groups and found.metric(name) is not None:
            gaps.setdefault(tuple(groups), []).append(METRICS[name].title.lower())
    for named, titles in gaps.items():
        which = "the gaps" if len(titles) == len(GAPS) else f"the {' and the '.join(titles)}"
        partly = "" if set(named) <= set(found.groups_in_no_gap) else ", wholly or in part"
        yield f"Left out of {which}{partly}, for too few test rows: {listing(named, 20)}."


def _without_small_groups(found: Assessment) -> list[str]:
    small = [
        group.name for group in found.groups if group.rows and group.name in found.small_groups
    ]
    large = found.fairness_among_large_groups or {}
    if not (
        small and any(shown(large.get(name)) not in (None, found.metric(name)) for name in GAPS)
    ):
        return []
    return [f"Without the small groups {listing(small)}: {gaps_text(large)}."]


def by_group(report: Report) -> Blocks:
    yield _groups(
        group_title(report),
        report.parts_of_rows(),
        (report.test_count_noise or 0) * len(report.classes),
    )
    yield Note(
        f"The five rates are for the class {report.positive_label!r}: how often it is true, "
        "predicted, found where true, predicted where false, and true where predicted."
        + " Below each is its 95% interval."
        * report.withholds
    )
    if len(report.classes) > 2:
        rows: list[list[str | Cell]] = [
            [group.name, *(_rate(group.by_class[name].selection_rate) for name in report.classes)]
            for group in report.parts_of_rows()
        ]
        title = Heading("How often each class is predicted", 3)
        yield PageOnly([title, Table(["Group", *report.classes], rows)])


def _groups(title: str, groups: Sequence[Group], noise: float = 0.0) -> Table:
    """`noise` is the deviation in a group's number of rows."""
    apart = not any(one.intervals for one in groups)  # else each rate has its interval below it
    rows: list[list[str | Cell]] = [
        [
            one.name,
            Cell(count_text(one.rows), f"±{2 * noise:,.0f}" if noise and one.rows else ""),
            _rate(one.accuracy, one.accuracy_interval if one.intervals else None),
            *[interval_text(one.accuracy_interval if one.rows else None)] * apart,
            *(_rate(getattr(one, name), (one.intervals or {}).get(name)) for name in _RATES),
        ]
        for one in groups
    ]
    interval = Column("95% interval", page_only=True)
    rates = "Actual", "Predicted", "True pos.", "False pos.", "Precision"
    return Table([title, "Rows", "Accuracy", *[interval] * apart, *rates], rows)


def _rate(value: Figure, ends: Interval = None) -> Cell:
    # Without its zeros, the table fits a terminal.
    below = "-".join(f"{end:.2f}".lstrip("0") for end in ends) if isinstance(ends, list) else ""
    return Cell(figure(value), below, bar=shown(value))


def by_attribute(attribute: Attribute) -> Blocks:
    yield Heading(f"By {attribute.name!r} alone")
    yield _groups("Group", attribute.groups)
    for name in (*GAPS, RATIO):
        ends = attribute.interval(name)
        interval = f" (95% interval {interval_text(ends)})" if ends else ""
        yield Text(f"{METRICS[name].title}: {figure(attribute.metric(name))}{interval}")
    yield from map(Note, [*unmeasured(attribute), *_without_small_groups(attribute)])


def _rule(target: FairTarget, names: Sequence[str], *, noised: bool) -> Blocks:
    def change(title: str, was: Figure, now: Figure, *, worse: bool = False) -> list[str | Cell]:
        if isinstance(was, float) and isinstance(now, float):
            text = "worse, " * worse + f"{now - was:+.3f}"
        else:
            text = "worse" if worse else "n/a" if None in (was, now) else "hidden"
        return [title, figure(was), figure(now), Cell(text, tone="bad" if worse else None)]

    before, after, rows = target.before, target.after, []
    for name in names:
        title = METRICS[name].title + " (the target)" * (name == target.metric)
        worse = name in target.worsened
        rows.append(change(title, before.metric(name), after.metric(name), worse=worse))
    for old, new in zip(before.groups, after.groups, strict=True):
        rows.append(change(f"Accuracy for {old.name}", old.accuracy, new.accuracy))
    yield Heading("What the fairness rule changed", 3)
    yield Table(["On test rows", "Without the rule", "With it", "Change"], rows)
    if noised:
        yield Note("Each column has noise of its own, so a change here may be noise alone.")


def target_verdict(target: FairTarget) -> Verdict:
    tone = _TONES[target.verdict] if target.one_class is None else "bad"
    return Verdict("Fairness", tone, _headline(target), " ".join(_target_notes(target)))


def _headline(target: FairTarget) -> str:
    aim = target.target
    goal = _GOALS[aim.name].format(aim.bound)
    found = f"The test rows show {figure(target.gap)}"
    if target.gap is None:
        whose = f" of {listing(target.unmeasured_groups, 20)}" * bool(target.unmeasured_groups)
        return (
            f"Inconclusive{', with no rule applied' * (not target.applied)}: the target is {goal}. "
            f"The test rows{whose} are too few to measure it."
        )
    if not isinstance(target.gap, Hidden):
        found += f", with a 95% interval of {_target_interval(target)}"
    elif target.gap.at_most is None:
        found = "The figure is hidden here, since it rests on a few people"
    outcome, doubt = target.verdict.capitalize(), ""
    if target.one_class is not None:
        link = (
            " only by"
            if target.verdict == "met"
            else f", and the {'rule' if target.applied else 'model'} is"
        )
        outcome += f"{link} predicting one class, {target.one_class!r}, for nearly everyone"
    if left_out := target.unmeasured_groups:
        found += f". That leaves out {listing(left_out, 20)}, for too few test rows to measure"
    if target.verdict == "inconclusive" and left_out:
        doubt = " The target cannot count as met while a group is not measured."
        if target.accuracy_paid_noise and all(map(is_catch_all, left_out)):
            doubt += " If every row is in a listed group, declare the groups in a schema."
        is_met = isinstance(ends := target.interval, list) and max(map(aim.excess, ends)) <= 0
        if is_met and target.one_class is None:
            outcome = "Met among the measured groups, and inconclusive for any others"
    elif target.verdict == "inconclusive" and (empty := target.empty_cells):
        cells = "Cells too small for the noise" if target.accuracy_paid_noise else "Empty cells"
        which = "" if isinstance(empty, Hidden) else f": {listing(empty)}"
        doubt = f" {cells} (group / class) rule out 'met'{which}."
    elif target.verdict == "inconclusive":
        doubt = " That reaches both sides of the target, so it takes more test rows to tell."
    if not target.applied:
        outcome += ", with no rule applied"
    return f"{outcome}: the target is {goal}. {found}.{doubt}"


def _target_interval(target: FairTarget) -> str:
    if isinstance(target.interval, Hidden):
        return figure(target.interval)
    low, high = target.interval
    # Rounded outwards, so that the figures never seem to contradict the verdict.
    return interval_text([math.floor(low * 1000) / 1000, math.ceil(high * 1000) / 1000])


def _target_notes(target: FairTarget) -> Iterable[str]:
    """What chance alone would show, what the rule cost, and what it acts on."""
    if target.perfectly_fair is not None:
        yield f"A perfectly fair rule would show about {target.perfectly_fair:.3f} on these rows."
    if rows := target.rows_to_settle:
        yield f"If the rates stayed as they are, about {rows:,} test rows would settle the verdict."
    if rows := target.rows_if_fair:
        yield f"Equal rates would take about {rows:,} test rows to confirm."
    if not target.applied:
        why = target.fit and target.fit.not_applied
        yield "The model decides without a rule" + (f": {WHY_NOT_APPLIED[why]}." if why else ".")
        return
    before, after, paid = target.before, target.after, target.accuracy_paid
    change, noise = "Accuracy", None
    if isinstance(paid, float):
        points = f"{100 * abs(paid):.1f} points of accuracy"
        change = f"The rule {'cost' if paid >= 0 else 'gained'} {points}"
        if noise := target.accuracy_paid_noise:
            change += f", give or take {100 * noise:.1f} for noise"
            if abs(paid) <= noise:
                change = "The noise in the counts hides what the rule did to the accuracy"
    yield f"{change}: {figure(before.accuracy)} without it, {figure(after.accuracy)} with it."
    if noise:
        yield "Each figure has noise of its own, so a gap may seem to change, or not to."
    for name in target.worsened:
        was, now = before.metric(name), after.metric(name)
        how = "" if isinstance(now, Hidden) else f": from {figure(was)} to {figure(now)}"
        yield f"The {METRICS[name].title.lower()} got worse{how}."
    yield (
        "The rule reads each row's true group, so predict needs the sensitive columns."
        if target.known_group
        else "The rule needs no sensitive column, but it acts on the model's estimate of the group."
    )
    yield "Check that this is lawful where you use it."
