"""ROC, precision-recall and calibration curves, as points that the page draws in SVG."""

import math
from itertools import accumulate
from typing import NamedTuple

from secure_dbfed.report.scores import owners
from secure_dbfed.report.wording import Report

# Black for all rows, then Okabe and Ito's colours. Dashes tell them apart on grey paper.
COLOURS = ("#000", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
DASHES = ("none", "7 3", "2 2", "9 3 2 3", "4 4", "1 3", "12 3")

Points = list[tuple[float, float]]


class Curve(NamedTuple):
    name: str
    colour: str
    dashes: str
    panels: tuple[Points, Points, Points]  # ROC, precision-recall, calibration


def curves_of(report: Report) -> list[Curve]:
    """Of all rows, and of the largest groups that have enough rows for one."""
    drawn = [(n, one) for n, one in owners(report) if (one.get("scores") or {}).get("curve")]
    drawn.sort(
        key=lambda pair: -sum(s["positives"] + s["others"] for s in pair[1]["scores"]["curve"])
    )
    return [
        Curve(name, colour, dashes, _points(owner["scores"]["curve"]))
        for (name, owner), colour, dashes in zip(drawn, COLOURS, DASHES, strict=False)
    ]


def reach(curves: list[Curve]) -> float:
    """Where the calibration axes end, since a rare outcome's scores are all low."""
    highest = max(max(point) for curve in curves for point in curve.panels[2])
    return max(1, math.ceil(highest * 5)) / 5


def _points(steps: list[Report]) -> tuple[Points, Points, Points]:
    found, wrong = (list(accumulate(s[n] for s in steps[::-1])) for n in ("positives", "others"))
    pairs = list(zip(found, wrong, strict=True))
    return (
        [(0, 0), *((w / wrong[-1], f / found[-1]) for f, w in pairs)],
        [(f / found[-1], f / (f + w)) for f, w in pairs],
        [(s["score"], s["positives"] / (s["positives"] + s["others"])) for s in steps],
    )
