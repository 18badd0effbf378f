"""What an additive model has learnt: a plot for each column."""

import math

import numpy as np

from secure_dbfed.report.blocks import (
    Blocks,
    EffectPlot,
    EffectPlots,
    Heading,
    Mark,
    Note,
    PageOnly,
    Text,
)
from secure_dbfed.report.wording import counted
from secure_dbfed.store.report import ColumnEffects, Effect, RunReport

_MOST_PLOTS, _MOST_CATEGORIES, _MOST_NAMED = 60, 16, 5


def effects_section(report: RunReport) -> Blocks:
    if not report.effects:
        return
    columns = sorted(report.effects.columns, key=lambda column: -column.spread)
    strongest = ", ".join(column.name for column in columns[:_MOST_NAMED])
    yield Heading("What the model learnt")
    yield Text(
        f"The score adds up one effect for each column. The largest are those of {strongest}. "
        "effects.csv lists them all."
    )
    if held := [column for column in columns if column.monotone]:
        ways = (f"a {'higher' if c.monotone == 'up' else 'lower'} {c.name}" for c in held)
        yield Text(
            f"The model is held monotone: {' or '.join(ways)} never lowers the score for "
            f"“{report.positive_label}”, and never takes that label away."
        )
    against = " against the other classes' mean" * (len(report.classes) > 2)
    noise = " and the noise of differential privacy" * bool(report.privacy)
    notes = [
        f"An effect is in log-odds of “{report.positive_label}”{against}, before calibration, and "
        f"is 0 for the average row. Each 95% band covers sampling{noise}. Beside a category stands "
        "its odds ratio against the commonest one. Rare values are not drawn.",
        "An effect holds the other columns fixed. It shows what the model does, and not what "
        "causes the outcome.",
    ]
    if report.method == "dbfed":
        notes.append(
            "DBFed's group priors can move the effects of columns that go with the groups, and "
            "the bands do not cover that. With --method fedavg they describe the data alone."
        )
    if more := len(columns[_MOST_PLOTS:]):
        notes.append(f"The effects of {counted(more, 'further column')} are smaller.")
    plots = [_plot(column) for column in columns[:_MOST_PLOTS]]
    yield PageOnly([EffectPlots(plots), Note(" ".join(notes))])


def _plot(column: ColumnEffects) -> EffectPlot:
    missing, *knots = column.points
    title = (
        column.name + {"up": ", held to rise", "down": ", held to fall", None: ""}[column.monotone]
    )
    curve, ticks, left_out = [], [], 0
    if column.type == "category":
        common = [point for point in column.points if point.is_common]
        surest = sorted(common, key=lambda point: point.high - point.low)[:_MOST_CATEGORIES]
        points, left_out = sorted(surest, key=lambda p: -p.effect), len(common) - len(surest)
    else:
        points = [missing] * missing.is_common
        inner = [place for place, point in enumerate(knots) if point.is_common] or [0, len(knots)]
        curve = knots[min(inner[0], len(knots) - 2) : max(inner[-1], inner[0] + 1) + 1]
        ticks = _ticks([point.value for point in curve], is_log=column.scale == "log")
    drawn = [*points, *curve]
    low = math.floor(2 * min([-0.5, *(point.low for point in drawn)])) / 2
    high = math.ceil(2 * max([0.5, *(point.high for point in drawn)])) / 2

    def mark(point: Effect) -> Mark:
        at, *ends = ((one - low) / (high - low) for one in (point.effect, point.low, point.high))
        return Mark(str(point.value), at, ends[0], ends[1], _ratio(point, column.reference))

    footer = f"and {left_out:,} more" if left_out else "log scale" * (column.scale == "log")
    return EffectPlot(title, low, high, [*map(mark, curve)], ticks, [*map(mark, points)], footer)


def _ticks(values: list[float | str], *, is_log: bool) -> list[tuple[float, str]]:
    """Round numbers, and where they lie among the knots."""
    if isinstance(values[0], str):  # dates
        return [(0.0, values[0]), (1.0, str(values[-1]))]
    knots, places = np.array(values, float), np.linspace(0, 1, len(values))
    if is_log:
        ticks = np.array(
            [float(f"{one:.1g}") for one in np.interp([0, 0.3, 0.6, 0.9], places, knots)]
        )
    else:
        quarter = np.ptp(knots) / 4
        unit = 10 ** np.floor(np.log10(quarter))
        step = unit * next(one for one in (1, 2, 5, 10) if one * unit >= quarter)
        ticks = step * np.arange(np.ceil(knots[0] / step), knots[-1] / step + 1e-9)
    inside = np.unique(ticks[(knots[0] <= ticks) & (ticks <= knots[-1])])
    return [(float(np.interp(one, knots, places)), f"{one + 0:,.10g}") for one in inside]


def _ratio(point: Effect, reference: str | None) -> str:
    if point.odds_ratio is None or not point.odds_ratio_interval:
        return ""
    if point.value == reference:
        return "1"
    ratio, low, high = map(_short, (point.odds_ratio, *point.odds_ratio_interval))
    return f"{ratio} ({low}–{high})"


def _short(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2g}"
