"""What a report says of a rule's fit: who was left out, what was missed, and what would help."""

from collections.abc import Iterator

import numpy as np

from secure_dbfed.errors import listing
from secure_dbfed.fairness.assessment import Vocabulary, number
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.fairness.fitting import Fit, Start
from secure_dbfed.fairness.groups import is_catch_all
from secure_dbfed.fairness.rules import ShiftRule
from secure_dbfed.fairness.sections import NotApplied, RuleFit
from secure_dbfed.fairness.verdict import widest
from secure_dbfed.notices import HOW_TO_MERGE, Code, Notice
from secure_dbfed.storage import Document

WHY_NOT_APPLIED: dict[NotApplied, str] = {
    "already-met": "the model met the target on the training rows without one",
    "chance": "the training rows cannot tell a gap from chance, which does not show that there is "
    "none",
    "no-gain": "none was found that comes clearly closer to the target",
    "too-costly": "the best missed the target, and cost over two points of accuracy for each "
    "point of gap that it closed",
    "share": "the best selected far more or far fewer people than the model does",
    "not-measured": "too few groups have enough training rows to fit one",
    "not-counted": "the run was interrupted while an earlier release fitted one, and those counts "
    "cannot be paid for again",
}

_ROUNDING = 1e-4
_SHARE_TOLERANCE = 0.02
_FIGURES = {"max_gap": "gap", "min_ratio": "ratio", "min_group_recall": "lowest recall"}


class FittedRule(Document):
    rule: ShiftRule
    section: RuleFit  # `fair_target.fit` in report.json
    notices: list[Notice]


class FittedRules(Document):
    fits: dict[str, FittedRule] = {}  # noqa: RUF012  # by target
    small_groups: list[str] = []  # noqa: RUF012


def uncounted(rule: ShiftRule) -> FittedRule:
    section = RuleFit(
        aimed_gap=rule.bound, training_gap=None, groups_left_out=[], not_applied="not-counted"
    )
    text = f"No fairness rule is applied: {WHY_NOT_APPLIED['not-counted']}. Train again for one."
    return FittedRule(rule=rule, section=section, notices=[Notice.of(Code.RULE_NOT_APPLIED, text)])


def described(fit: Fit, start: Start, lacking: np.ndarray, *, known_group: bool) -> FittedRule:
    """`lacking` counts, for each group, the sites that have no rows of it."""
    target, names, after = fit.rule.target, start.names, fit.after
    figure, aimed = after.figure(target), dict([start.aim] if start.aim else [])
    # Noise alone sets the furthest groups apart, so a miss must stand out from it.
    missed = not target.excess(figure) <= 2 * after.doubt(target) + _ROUNDING
    missed &= bool(fit.not_applied or np.isfinite(figure))  # a floor's rule needs no measured group
    section = RuleFit(
        aimed_gap=round(fit.aimed, 6),
        training_gap=number(round(figure, 6)),
        missed=missed,
        not_applied=fit.not_applied,
        groups_left_out=_marked_groups(np.isnan(after.rates), names),
        min_group_size=start.min_group_size,
        select_share=aimed.get("share"),
        min_recall=aimed.get("recall"),
        share_selected=round(min(max(after.selected, 0), 1), 6),
        share_without_rule=round(min(max(fit.before.selected, 0), 1), 6),
    )
    # Under DP a group of unlisted values is always there. That it has few rows is no news.
    few = *start.small_groups, *section.groups_left_out
    usual = [name for name in few if start.check_deviation and is_catch_all(name)]
    lacks = [name for name, sites in zip(names.groups, lacking, strict=True) if sites]
    notices = [
        *_miss(fit, start, missed=missed, known_group=known_group),
        *_left_out(start, section.groups_left_out, usual),
        *_uncertain(fit, target, names),
        *(() if fit.not_applied else _doubtful_share(fit, section.select_share)),
        *_lacking([name for name in lacks if name not in usual]),
    ]
    return FittedRule(rule=fit.rule, section=section, notices=notices)


def _lacking(groups: list[str]) -> Iterator[Notice]:
    if groups:
        yield Notice.of(
            Code.SITES_LACK_GROUPS,
            f"Some sites have no training rows of the groups {listing(groups)}, or too few to "
            "tell from the noise. The target is for all sites' rows together, not for each one's.",
        )


def _marked_groups(marked: np.ndarray, names: Vocabulary) -> list[str]:
    """The groups with any mark in marked[rate, group, class]."""
    return [names.groups[group] for group in np.flatnonzero(marked.any((0, 2))).tolist()]


def _miss(fit: Fit, start: Start, *, missed: bool, known_group: bool) -> Iterator[Notice]:
    target, reason = fit.rule.target, fit.not_applied
    if reason == "already-met" or not (reason or missed):
        return
    is_measured = reason != "not-measured"
    remedies = [
        *["--known-group"] * (is_measured and reason != "chance" and not known_group),
        *["larger groups, by merge in a schema"] * (len(start.names.groups) > 2),
        *["a larger --dp-epsilon"] * (start.check_deviation > 0),
        *["a lower --min-group-size"] * (not is_measured and bool(start.small_groups)),
        "more training rows",
    ]
    text = "The fairness target is missed on the training rows: no useful rule meets it."
    if reason:
        text = f"No fairness rule is applied: {WHY_NOT_APPLIED[reason]}."
    if is_measured and reason != "chance":  # or the figure would be chance itself
        text += f" The {_FIGURES[target.setting]} stays at about {fit.after.figure(target):.3f}"
        if start.check_deviation:
            text += f", give or take {2 * fit.after.doubt(target):.3f}"
        apart = widest(fit.after.rates, start.names)
        text += f", with the groups {listing(apart['groups'])} furthest apart." if apart else "."
    text += f" What would help: {', '.join(remedies)}."
    text += f" Or loosen --{target.setting.replace('_', '-')}." * is_measured
    yield Notice.of(Code.RULE_NOT_APPLIED if reason else Code.TARGET_MISSED_IN_TRAINING, text)


def _left_out(start: Start, left_out: list[str], usual: list[str]) -> Iterator[Notice]:
    if small := [name for name in start.small_groups if name not in usual]:
        judged = ", by the noised counts" if start.check_deviation else ""
        yield Notice.of(
            Code.GROUPS_OUTSIDE_RULE,
            f"The groups {listing(small)} have too few training rows to steer the fairness rule: "
            f"under {start.min_group_size:,}{judged}. It does not hold them to the target, but "
            "the gaps and the verdict still count them. Merge groups, or lower --min-group-size.",
            f" {HOW_TO_MERGE}",
        )
    if thin := [name for name in left_out if name not in (*small, *usual)]:
        remedy = ", or raise --dp-epsilon" if start.check_deviation else ""
        yield Notice.of(
            Code.GROUPS_OUTSIDE_RULE,
            f"The groups {listing(thin)} have too few training rows, in all or in a class, to "
            "tell from the noise. The fairness rule leaves those rates out, and does not hold "
            f"them to the target. Merge groups or classes{remedy}.",
            f" {HOW_TO_MERGE}" * (not small),
        )


def _uncertain(fit: Fit, target: Target, names: Vocabulary) -> Iterator[Notice]:
    room = (1 - target.bound) / 2 if target.is_floor else target.bound
    is_ratio = target.setting == "min_ratio"
    errors = fit.errors * (np.sqrt(2) / fit.usual_rates if is_ratio else 1)  # a ratio has two rates
    if unsure := _marked_groups(errors > room, names):
        yield Notice.of(
            Code.UNCERTAIN_RULE,
            f"The groups {listing(unsure)} are too small for a {_FIGURES[target.setting]} of "
            f"{target.bound:g}: sampling and noise leave {'it' if is_ratio else 'their rates'} "
            f"uncertain by up to {np.nanmax(errors):.3f}.",
        )


def _doubtful_share(fit: Fit, wanted: float | None) -> Iterator[Notice]:
    selected, noise = fit.after.selected, 2 * fit.after.selected_noise
    if noise > min(selected, 1 - selected):
        yield Notice.of(
            Code.DOUBTFUL_SHARE,
            f"The noise hides how many people the rule selects: {selected:.1%} of the "
            f"training rows, give or take {min(noise, 1):.1%}. Read the rates on the test "
            "rows, or raise --dp-epsilon.",
        )
    elif wanted and abs(selected - wanted) > _SHARE_TOLERANCE + noise:
        yield Notice.of(
            Code.DOUBTFUL_SHARE,
            f"The rule selects about {selected:.1%} of the training rows, not "
            f"the {wanted:.1%} that the cut-off asks for.",
        )
