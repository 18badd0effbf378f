"""A sweep's figures."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from secure_dbfed.parts import Hidden
from secure_dbfed.report.blocks import COLOURS, StackedBars
from secure_dbfed.report.drawing import styled
from secure_dbfed.report.scores import MEASURES, series
from secure_dbfed.report.terminal import plain
from secure_dbfed.report.wording import METRICS
from secure_dbfed.sweeps.report.page import first_mix
from secure_dbfed.sweeps.report.sections import Setting, SettingResult, Spread, SweepReport
from secure_dbfed.sweeps.report.summary import by_setting

MOST_GROUPS, MOST_COLUMNS = 20, 3

_MARKERS = "os^Dv<>ph"
_DASHES = ("-", "--", "-.", ":")
_RING: dict[str, Any] = {"marker": "o", "ms": 14, "mfc": "none", "mew": 0.6, "c": "k", "ls": ""}
_BUDGET = "Privacy budget of one training (more private to the left)"

Rows = Mapping[Setting, SettingResult]


def figures(report: SweepReport) -> dict[str, Figure]:
    rows = _rows(report)
    with styled():
        drawn = {
            "tradeoff": tradeoff(report),
            "accuracy": _against_epsilon(rows, ["accuracy"]),
            "gap": _against_epsilon(rows, report.gaps),
        }
        if any(_losses(row) for row in rows.values()):
            drawn["accuracy-lost"] = _accuracy_lost(rows)
        if report.is_audited:
            drawn["leakage"] = _beside_leakage(rows, report.gaps[0])
        lost = [group.accuracy_lost_to_dp for row in rows.values() for group in row.groups]
        gaps = [row.spread(name) for row in rows.values() for name in report.gaps]
        accuracies = [row.accuracy for row in rows.values()]
        drawn_from = {"tradeoff": accuracies + gaps, "accuracy": accuracies, "gap": gaps}
        drawn_from["leakage"] = accuracies + gaps
        for name, figure in drawn.items():
            if any(isinstance(one.mean, Hidden) for one in drawn_from.get(name, lost)):
                figure.suptitle("Points that rest on under ten people are left out.", size=9)
        if curves := _learning_curves(report, _looks(rows)):
            drawn["learning-curves"] = curves
        if mix := first_mix(report):
            drawn["sites"] = _sites(mix)
    return drawn


def tradeoff(
    report: SweepReport, references: Mapping[str, tuple[float, float]] | None = None
) -> Figure:
    """Accuracy against the gap, at each ε. `references` are further (gap, accuracy) by name."""
    rows, metric = _rows(report), report.gaps[0]
    looks, budgets = _looks(rows), _budgets(rows)
    legend: dict[str, dict[str, Any]] = {}
    rings = {}
    with styled():
        figure, panels = _panels(len(budgets), sharex=True)
        for setting, row in rows.items():
            axes = panels[budgets.index(setting.budget)]
            (x,), (dx,) = _values([row.spread(metric)])
            (y,), (dy,) = _values([row.accuracy])
            if math.isnan(x + y):
                continue
            legend[setting.model] = looks[setting.model] | {"ls": ""}
            axes.errorbar(x, y, xerr=dx, yerr=dy, **legend[setting.model])
            if row.pareto:
                axes.plot(x, y, **_RING)
                rings = {"Pareto front": _RING}
        legend |= rings
        for index, (name, point) in enumerate((references or {}).items()):
            legend[name] = {"marker": "*xP+"[index % 4], "ms": 9, "color": "black", "ls": ""}
            for axes in panels:
                axes.plot(*point, **legend[name])
        for axes, budget in zip(panels, budgets, strict=True):
            axes.set_title(budget)
            axes.margins(0.1)
        figure.supylabel("Accuracy", size=10)
        _finish(figure, f"{METRICS[metric].title} (lower is fairer)", legend)
    return figure


def has_points(axes: Axes) -> bool:
    points = (np.asarray(line.get_xydata()) for line in axes.lines)
    return bool(axes.patches) or any(np.isfinite(one).all(1).any() for one in points)


def _beside_leakage(rows: Rows, gap: str) -> Figure:
    figure = _against_epsilon(rows, ["leakage", "accuracy", gap], sharey=False)
    figure.axes[0].axhline(0.5, color="black", linewidth=0.6)
    return figure


def _against_epsilon(rows: Rows, metrics: Sequence[str], *, sharey: bool = True) -> Figure:
    looks, budgets = _looks(rows), _budgets(rows)
    figure, panels = _panels(len(metrics), sharey=sharey)
    drawn = {s.model for s in rows for m in metrics if isinstance(rows[s].spread(m).mean, float)}
    for axes, metric in zip(panels, metrics, strict=True):
        for place, (model, look) in enumerate(looks.items()):
            points = {s.budget: row.spread(metric) for s, row in rows.items() if s.model == model}
            _draw(axes, budgets, points, place / len(looks), look)
        axes.set_title("Leakage (0.5 is none)" if metric == "leakage" else METRICS[metric].title)
    if metrics != ["accuracy"]:
        panels[-1].set_ylim(bottom=0)
    _finish(figure, _BUDGET, {model: look for model, look in looks.items() if model in drawn})
    return figure


def _accuracy_lost(rows: Rows) -> Figure:
    losses = {setting: lost for setting, row in rows.items() if (lost := _losses(row))}
    models, budgets = list(dict.fromkeys(s.model for s in losses)), _budgets(losses)
    groups = list(dict.fromkeys(group for lost in losses.values() for group in lost))
    worst = sorted(
        groups, key=lambda g: -max(_values([one[g] for one in losses.values() if g in one])[0])
    )
    shown = [group for group in groups if group in worst[:MOST_GROUPS]]
    colours = _palette(len(shown))
    looks = {g: {"color": colours[i], "marker": "os^Dv"[i % 5]} for i, g in enumerate(shown)}
    figure, panels = _panels(len(models))
    for axes, model in zip(panels, models, strict=True):
        axes.axhline(0, color="black", linewidth=0.6)
        for place, (group, look) in enumerate(looks.items()):
            own = {s: lost for s, lost in losses.items() if s.model == model and group in lost}
            points = {s.budget: lost[group] for s, lost in own.items()}
            _draw(axes, budgets, points, place / len(looks), look)
        axes.set_title(model)
    figure.supylabel("Accuracy lost to DP", size=10)
    title = f"The {len(shown)} of {len(groups)} that lose most" if shown != groups else None
    _finish(figure, _BUDGET, looks, title)
    return figure


def _learning_curves(report: SweepReport, looks: Mapping[str, dict[str, Any]]) -> Figure | None:
    """A line of panels for each budget. The rules of one training share its curves."""
    curves = {}
    for setting, runs in by_setting(report.runs).items():
        each = [run.learning_curves or {} for run in runs]
        held_out = [one for own in each if (one := own.get("validation") or own.get("test"))]
        if held_out and not setting.fair:
            curves[setting] = held_out
    if not curves:
        return None
    budgets = list(dict.fromkeys(setting.budget for setting in curves))
    figure = Figure(figsize=(10, 1 + 2.1 * len(budgets)))
    grid = figure.subplots(len(budgets), len(MEASURES), sharey="col", squeeze=False)
    for setting, own in curves.items():
        line, colour = grid[budgets.index(setting.budget)], looks[setting.model]["color"]
        line[0].set_ylabel(setting.budget)
        for axes, measure in zip(line, MEASURES, strict=True):
            # Seeds that stop early end at different rounds, and a mean needs them all.
            seeds = [dict(series(curve, measure)) for curve in own]
            rounds = sorted(set(seeds[0]).intersection(*seeds))
            values = np.array([[seed[round_] for round_ in rounds] for seed in seeds])
            means, spread = values.mean(0), values.std(0, ddof=len(seeds) > 1)
            axes.plot(rounds, means, color=colour, linewidth=1.2)
            axes.fill_between(rounds, means - spread, means + spread, color=colour, alpha=0.2, lw=0)
    for axes in grid.flat:
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    for axes, title in zip(grid[0], MEASURES.values(), strict=True):
        axes.set_title(title)
    _finish(figure, "Round", {s.model: {"color": looks[s.model]["color"]} for s in curves})
    return figure


def _sites(mix: StackedBars) -> Figure:
    figure, places = Figure(figsize=(10, 1.6 + 0.26 * len(mix.names))), range(len(mix.names))
    for axes, (title, parts) in zip(
        figure.subplots(1, 2, sharey=True), mix.panels.items(), strict=True
    ):
        left, bars = np.zeros(len(places)), []
        for part in parts:
            bars.append(axes.barh(places, part.shares, left=left, color=part.colour))
            left += part.shares
        names = [_label(part.name) for part in parts]
        axes.legend(bars, names, title=title, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
        axes.set(xlim=(0, 1), xlabel="Share of the site's rows", ylim=(len(places) - 0.5, -0.5))
        axes.set_yticks(places, list(map(_label, mix.names)))
        axes.grid(axis="y", visible=False)
    return figure


def _rows(report: SweepReport) -> Rows:
    return {row.setting: row for row in report.settings}


def _budgets(rows: Iterable[Setting]) -> list[str]:
    return list(dict.fromkeys(setting.budget for setting in rows))


def _losses(row: SettingResult) -> dict[str, Spread]:
    losses = {group.name: group.accuracy_lost_to_dp for group in row.groups}
    return {name: lost for name, lost in losses.items() if isinstance(lost.mean, float)}


def _looks(rows: Rows) -> dict[str, dict[str, Any]]:
    """A colour for each method and variant, and a shape and a line for each rule."""
    kinds = list(dict.fromkeys((setting.method, setting.variant) for setting in rows))
    colours = dict(zip(kinds, _palette(len(kinds)), strict=True))
    rules = list(dict.fromkeys(["no rule", *(setting.rule for setting in rows)]))
    return {
        setting.model: {
            "color": colours[setting.method, setting.variant],
            "marker": _MARKERS[rules.index(setting.rule) % len(_MARKERS)],
            "markerfacecolor": "white" if setting.fair else None,
            "ls": _DASHES[rules.index(setting.rule) % len(_DASHES)],
        }
        for setting in rows
    }


def _palette(count: int) -> list[Any]:
    if count <= len(COLOURS):
        return list(COLOURS[:count])
    return [colormaps["tab10" if count <= 10 else "tab20"](index % 20) for index in range(count)]


def _panels(count: int, *, sharex: bool = False, sharey: bool = True) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, MOST_COLUMNS)
    lines = math.ceil(count / columns)
    figure = Figure(figsize=(10, 1.2 + 2.6 * lines))
    grid = list(figure.subplots(lines, columns, sharex=sharex, sharey=sharey, squeeze=False).flat)
    for unused in grid[count:]:
        unused.remove()
    for axes in grid[:count]:
        axes.tick_params(labelbottom=True)
    return figure, grid[:count]


def _values(spreads: Sequence[Spread]) -> tuple[list[float], list[float]]:
    """Means and deviations. matplotlib leaves out what is NaN."""
    means = [one.mean if isinstance(one.mean, float) else math.nan for one in spreads]
    return means, [math.nan if one.deviation is None else one.deviation for one in spreads]


def _draw(
    axes: Axes, budgets: list[str], points: dict[str, Spread], place: float, look: dict[str, Any]
) -> None:
    """`place`, from 0 to 1, shifts a series a little, so that error bars do not hide each other."""
    positions = [budgets.index(budget) + 0.16 * (place - 0.4) for budget in points]
    means, deviations = _values(list(points.values()))
    axes.errorbar(positions, means, yerr=deviations, linewidth=1.2, markersize=5, **look)
    axes.set_xticks(range(len(budgets)), budgets, rotation=45 if len(budgets) > 5 else 0)
    axes.set_xlim(-0.4, len(budgets) - 0.6)


def _finish(
    figure: Figure,
    x_title: str,
    legend: Mapping[str, dict[str, Any]],
    title: str | None = None,
) -> None:
    for axes in filterfalse(has_points, figure.axes):  # or it would read as zero
        axes.text(0.5, 0.5, "Too few people\nto show", ha="center", transform=axes.transAxes)
        along = {axes.xaxis: axes.get_shared_x_axes(), axes.yaxis: axes.get_shared_y_axes()}
        for axis, shared in along.items():
            if not any(map(has_points, shared.get_siblings(axes))):
                axis.set_tick_params(label1On=False, grid_alpha=0)
    figure.supxlabel(x_title, size=10)
    figure.set_figheight(max(figure.get_figheight(), 0.8 + 0.22 * len(legend)))
    handles = [Line2D([], [], **look) for look in legend.values()]
    labels = list(map(_label, legend))
    if legend:
        figure.legend(handles, labels, loc="outside right upper", title=title, fontsize=9)


def _label(text: str) -> str:
    name = " ".join(plain(text).plain.split())
    return name if len(name) <= 40 else f"{name[:19]}…{name[-20:]}"
