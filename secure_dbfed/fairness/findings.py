"""What a report says of a rule's fit: who was left out, what was missed, and what would help."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from secure_dbfed.errors import listing
from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.fairness.fitting import Fit, Fitter
from secure_dbfed.fairness.groups import is_catch_all
from secure_dbfed.fairness.sections import (
    RuleFit,
)
from secure_dbfed.fairness.verdict import widest
from secure_dbfed.notices import Code, Notice

_ROUNDING = 1e-4
_SHARE_TOLERANCE = 0.02


def describe_fit(
    fitter: Fitter, target: Target, lacking: np.ndarray
) -> tuple[RuleFit, list[Notice]]:
    """`fair_target.fit` in report.json, and its notices.

    `lacking` counts, for each group, the sites that have no rows of it.
    """
    fit, names = fitter.fit(target), fitter.names
    apart = widest(fit.rates, names)
    missed = apart is None or apart["gap"] > target.max_gap + _ROUNDING
    section = RuleFit(
        aimed_gap=fit.aimed_gap,
        training_gap=apart["gap"] if apart else None,
        missed=missed,
        groups_left_out=_marked_groups(np.isnan(fit.rates), names),
        min_group_size=fitter.min_group_size,
        select_share=fitter.select_share,
        min_recall=fitter.min_recall,
        share_selected=float(fit.shares[names.positive]),
        share_without_rule=float(fit.own_shares[names.positive]),
    )
    # Under DP a group of unlisted values is always there. That it has few rows is no news.
    few = *fitter.small_groups(), *section.groups_left_out
    usual = [name for name in few if fitter.deviation and is_catch_all(name)]
    lacks = [name for name, sites in zip(names.groups, lacking, strict=True) if sites]
    notices = [
        *[Notice.of(Code.TARGET_MISSED_IN_TRAINING, _miss(fitter, apart))] * missed,
        *_left_out(fitter, section.groups_left_out, usual),
        *_uncertain(fit, names),
        *_doubtful_share(fitter, float(fit.shares[names.positive])),
        *_lacking([name for name in lacks if name not in usual]),
    ]
    return section, notices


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


def _miss(fitter: Fitter, apart: dict[str, Any] | None) -> str:
    remedies = [
        *["--known-group"] * (apart is not None and not fitter.known_group),
        *["fewer and larger groups"] * (len(fitter.names.groups) > 2),
        *["a larger --dp-epsilon"] * (fitter.deviation > 0),
        *["a lower --min-group-size"] * (apart is None and bool(fitter.small_groups())),
        "more training rows",
    ]
    helps = f"What would help: {', '.join(remedies)}."
    if apart is None:
        return (
            "The fairness target is missed: fewer than two groups have enough training rows to "
            f"compare, so the rule closes no gap. {helps}"
        )
    return (
        "The fairness target is missed on the training rows: no useful rule was found that meets "
        f"it. The best leaves a gap of about {apart['gap']:.3f} between the groups "
        f"{listing(apart['groups'])}. {helps} Or accept a larger --max-gap."
    )


def _left_out(fitter: Fitter, left_out: list[str], usual: list[str]) -> Iterator[Notice]:
    if small := [name for name in fitter.small_groups() if name not in usual]:
        judged = ", by the noised counts" if fitter.deviation else ""
        yield Notice.of(
            Code.GROUPS_OUTSIDE_RULE,
            f"The groups {listing(small)} have too few training rows to steer the fairness rule: "
            f"under {fitter.min_group_size:,}{judged}. It does not hold them to the target, but "
            "the gaps and the verdict still count them. Merge groups, or lower --min-group-size.",
        )
    if thin := [name for name in left_out if name not in (*small, *usual)]:
        remedy = ", or raise --dp-epsilon" if fitter.deviation else ""
        yield Notice.of(
            Code.GROUPS_OUTSIDE_RULE,
            f"The groups {listing(thin)} have too few training rows, in all or in a class, to "
            "tell from the noise. The fairness rule leaves those rates out, and does not hold "
            f"them to the target. Merge groups or classes{remedy}.",
        )


def _uncertain(fit: Fit, names: Vocabulary) -> Iterator[Notice]:
    if not (unsure := _marked_groups(fit.errors > fit.rule.max_gap, names)):
        return
    yield Notice.of(
        Code.UNCERTAIN_RULE,
        f"The groups {listing(unsure)} are too small for a gap of {fit.rule.max_gap:g}: sampling "
        f"and noise leave their rates uncertain by up to {np.nanmax(fit.errors):.3f}. The rule is "
        "the best that their counts allow.",
    )


def _doubtful_share(fitter: Fitter, selected: float) -> Iterator[Notice]:
    # As much noise as one trial's checks leave: a quarter of all, summed over the groups.
    noise = 2 * fitter.deviation * np.sqrt(len(fitter.names.groups)) / fitter.rows
    if 2 * noise > min(selected, 1 - selected):
        yield Notice.of(
            Code.DOUBTFUL_SHARE,
            f"The noise hides how many people the rule selects: {selected:.1%} of the "
            f"training rows, give or take {min(2 * noise, 1):.1%}. Read the rates on the test "
            "rows, or raise --dp-epsilon.",
        )
    elif (wanted := fitter.select_share) and abs(selected - wanted) > _SHARE_TOLERANCE:
        yield Notice.of(
            Code.DOUBTFUL_SHARE,
            f"The rule selects about {selected:.1%} of the training rows, not the {wanted:.1%} "
            "that the cut-off asks for. The counts were too coarse to come closer.",
        )
