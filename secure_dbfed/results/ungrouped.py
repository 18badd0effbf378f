"""Rows without a group: they count in the overall figures, and a report says how they differ."""

import math

import numpy as np

from secure_dbfed.fairness.assessment import Vocabulary
from secure_dbfed.fairness.sections import FairTarget, Findings, Group
from secure_dbfed.notices import Code, Exact, Notice
from secure_dbfed.parts import SMALLEST_SHOWN, shown

_NOTABLE_SHARE = 0.05  # of the rows; fewer without a group can move a gap only a little
_NOTABLE_DIFFERENCE = 0.03
_DEVIATIONS = 3


def add_ungrouped(findings: Findings, whole: Findings, names: Vocabulary) -> None:
    """`findings` are of the groups alone, and `whole` has the other rows as a last group."""
    findings.without_group = whole.groups[-1]
    findings.accuracy, findings.one_class = whole.accuracy, whole.one_class
    findings.majority_class_accuracy = whole.majority_class_accuracy
    findings.intervals = (findings.intervals or {}) | {"accuracy": whole.interval("accuracy")}
    findings.notices = [
        *(one for one in whole.notices if one.code.subject == "model"),
        *(one for one in findings.notices if one.code.subject != "model"),
        *_notices(findings, whole.groups[-1], names),
    ]


def count_everyone(target: FairTarget, tables: np.ndarray, findings: Findings) -> None:
    """`tables` are exact counts of all rows, with the rule and without it."""
    after, before = (float(table.sum(0).trace() / table.sum()) for table in tables[:2])
    target.before.accuracy, target.after.accuracy = before, after
    target.accuracy_paid, target.one_class = before - after, target.one_class or findings.one_class


def _notices(findings: Findings, rest: Group, names: Vocabulary) -> list[Notice]:
    without = shown(rest.rows) or 0
    share = without / (without + sum(shown(group.rows) or 0 for group in findings.groups))
    if share < _NOTABLE_SHARE:
        return []
    how_many = f"{'About ' * findings.withholds}{share:.0%} of the test rows have"
    if findings.withholds and share > 0.8:  # the groups may be lost in the noise
        how_many = "Many of the test rows have"
    told = how_many if findings.withholds else Exact(how_many, "Some test rows have")
    unlike = [
        f"{names.classes[names.positive]!r} is {verb} {side} often"
        for rate, verb in (("base_rate", "true"), ("selection_rate", "predicted"))
        if (side := _side(findings, rest, rate))
    ]
    differ = f" They are unlike the others: {' and '.join(unlike)} for them." * bool(unlike)
    return [
        Notice.of(
            Code.ROWS_WITHOUT_GROUP,
            told,
            f" no group. The gaps are measured without them, and may not hold for them.{differ}",
        )
    ]


def _side(findings: Findings, rest: Group, rate: str) -> str | None:
    """Whether this rate is surely higher or lower without a group than with one."""
    sides = []
    for groups in (findings.groups, [rest]):
        each = np.array([found for group in groups if (found := _estimate(group, rate))])
        if not len(each) or (rows := each[:, 0].sum()) < 5 * SMALLEST_SHOWN:
            return None
        sides.append((each[:, 0] @ each[:, 1] / rows, math.hypot(*each[:, 0] * each[:, 2]) / rows))
    (theirs, first), (own, second) = sides
    if abs(own - theirs) < max(_NOTABLE_DIFFERENCE, _DEVIATIONS * math.hypot(first, second)):
        return None
    return "more" if own > theirs else "less"


def _estimate(group: Group, rate: str) -> tuple[float, float, float] | None:
    """The rows, the rate and a cautious standard error."""
    rows, value = shown(group.rows), shown(getattr(group, rate))
    if not rows or value is None:
        return None
    ends = (group.intervals or {}).get(rate)
    return rows, value, (ends[1] - ends[0]) / 4 if ends else 0.5 / math.sqrt(rows)
