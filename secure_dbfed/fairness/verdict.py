"""Whether evaluated rows show a target as met, and what its rule cost."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from secure_dbfed.errors import listing
from secure_dbfed.fairness import metrics
from secure_dbfed.fairness.assessment import Vocabulary, collapsed_to, number
from secure_dbfed.fairness.confusion import Margins
from secure_dbfed.fairness.criteria import CRITERIA, LOWEST_RECALL, Target, metric_of
from secure_dbfed.fairness.evidence import Evidence
from secure_dbfed.fairness.measurable import Measurable
from secure_dbfed.fairness.sections import (
    FairTarget,
    GroupAccuracy,
    Summary,
)
from secure_dbfed.notices import Code, Exact, Notice


def judge(
    target: Target,
    before: np.ndarray,
    after: np.ndarray,
    names: Vocabulary,
    by_person: Margins | None = None,
) -> FairTarget:
    """`before` and `after` are the same rows' exact confusion counts without and with the rule.

    `by_person` are resamples of the people behind `after`.
    """
    margins, metric = Margins.of(after), target.metric
    measurable = Measurable.of(margins, names.positive, by_person)
    evidence = measurable.evidence(target, by_person)
    unmeasured = measurable.unmeasured(target, names.groups)
    cells = np.argwhere(margins.actual == 0)
    empty = [f"{names.groups[group]} / {names.classes[label]}" for group, label in cells]
    old, new = (_summary(one, measurable, names) for one in (Margins.of(before), margins))
    collapsed = collapsed_to(margins)

    def worsened(name: str) -> bool:
        was, now = old.metric(name), new.metric(name)
        return isinstance(was, float) and isinstance(now, float) and now > was

    return FairTarget(
        **judgement(evidence, margins.rows.sum(), is_complete=not (empty or unmeasured)),
        gap=new.metric(metric),
        one_class=None if collapsed is None else names.classes[collapsed],
        empty_cells=empty,
        unmeasured_groups=unmeasured,
        widest=widest(evidence.rates, names),
        before=old,
        after=new,
        accuracy_paid=float(metrics.accuracy(Margins.of(before)) - metrics.accuracy(margins)),
        accuracy_paid_noise=None,
        worsened=[name for name in map(metric_of, CRITERIA) if name != metric and worsened(name)],
    )


def judgement(evidence: Evidence, rows: float, *, is_complete: bool) -> dict[str, Any]:
    """The fields of a `FairTarget` that exact and noised counts have in common."""
    target, verdict = evidence.target, evidence.verdict()
    is_of_equality = target.metric != LOWEST_RECALL
    is_open = verdict == "inconclusive"
    return {
        "criterion": target.criterion,
        "metric": target.metric,
        **target.bounds,
        "verdict": "inconclusive" if verdict == "met" and not is_complete else verdict,
        "interval": list(evidence.interval()),
        "perfectly_fair": evidence.by_chance() if is_of_equality else None,
        "rows_to_settle": evidence.rows_to_settle(rows),
        "rows_if_fair": evidence.if_fair().rows_to_settle(rows)
        if is_of_equality and is_open
        else None,
    }


def widest(rates: np.ndarray, names: Vocabulary) -> dict[str, Any] | None:
    """Where rates[rate, group, judged class] lie furthest apart."""
    if not (compared := np.isfinite(rates).sum(1) > 1).any():
        return None
    with metrics.allowing_empty_cells():
        gaps = np.where(compared, np.nanmax(rates, 1) - np.nanmin(rates, 1), -1)
    rate, label = np.unravel_index(gaps.argmax(), gaps.shape)
    own = rates[rate, :, label]
    order = np.argsort(own)[: np.isfinite(own).sum()]
    return {
        "groups": [names.groups[order[-1]], names.groups[order[0]]],
        "class": names.classes[names.positive if rates.shape[-1] == 1 else int(label)],
        "gap": float(gaps.max()),
    }


def verdict_notices(section: FairTarget) -> Iterator[Notice]:
    if section.one_class is not None and section.applied:
        yield Notice.of(
            Code.RULE_GIVES_ONE_CLASS,
            f"With the fairness rule, one class is predicted for nearly everyone: "
            f"{section.one_class!r}. Its gap does not show fairness. Try --select-share.",
        )
    if section.verdict == "missed" and section.widest:
        groups = listing(section.widest["groups"])
        where = Exact(f" Its figure is {section.gap:.3f}, and {groups} lie furthest apart.")
        yield Notice.of(Code.TARGET_MISSED, "The fairness target was missed.", where)


def _summary(margins: Margins, measurable: Measurable, names: Vocabulary) -> Summary:
    values = measurable.fairness(margins)
    return Summary(
        accuracy=number(metrics.accuracy(margins)),
        fairness={name: number(value) for name, value in values.items()},
        groups=[
            GroupAccuracy(name=name, accuracy=number(accuracy))
            for name, accuracy in zip(names.groups, margins.group_accuracy, strict=True)
        ],
    )
