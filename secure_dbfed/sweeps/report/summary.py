"""A setting is a method, an ε and a rule. Its figures are means and deviations over seeds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

from secure_dbfed.errors import listing
from secure_dbfed.fairness.criteria import metric_of
from secure_dbfed.fairness.sections import Group
from secure_dbfed.notices import Code, Exact, Notice
from secure_dbfed.parts import Figure, Hidden, shown
from secure_dbfed.report.wording import USUAL
from secure_dbfed.sweeps.report.sections import (
    Comparison,
    Difference,
    Failure,
    GroupSpreads,
    Setting,
    SettingResult,
    Spread,
    SweptRun,
)

BASELINE = "fedavg"


def exposure(epsilon: float | None) -> float:
    return math.inf if epsilon is None else epsilon


def by_setting(runs: Iterable[SweptRun]) -> dict[Setting, list[SweptRun]]:
    """The most private first, and otherwise in the order of the sweep."""
    grouped = defaultdict(list)
    for run in runs:
        grouped[run.setting].append(run)
    return dict(sorted(grouped.items(), key=lambda item: exposure(item[0].dp_epsilon)))


def summarise(runs: Sequence[SweptRun], criteria: Sequence[str]) -> list[SettingResult]:
    rows = figures_by_setting(runs)
    for row, on in zip(rows, pareto_front([_costs(row, criteria) for row in rows]), strict=True):
        row.pareto = on
    return rows


def figures_by_setting(runs: Sequence[SweptRun]) -> list[SettingResult]:
    grouped = by_setting(runs)
    return [
        SettingResult(
            **setting._asdict(),
            runs=[run.name for run in own],
            **{name: spread([run.metric(name) for run in own]) for name in USUAL},
            auc=spread([run.auc for run in own]),
            verdicts=[run.fair_target.verdict for run in own if run.fair_target],
            one_class=any((run.fair_target or run).one_class is not None for run in own),
            groups=_groups(own, grouped.get(setting._replace(dp_epsilon=None), [])),
        )
        for setting, own in grouped.items()
    ]


def spread(values: Sequence[Figure]) -> Spread:
    """A figure that one seed lacks has no mean: the others alone might flatter it."""
    if any(isinstance(value, Hidden) for value in values):
        least = fmean(v.at_least if isinstance(v, Hidden) else v or 0 for v in values)
        return Spread(mean=Hidden(least), deviation=None)
    known = [value for value in map(shown, values) if value is not None]
    if not known or len(known) < len(values):
        return Spread(mean=None, deviation=None)
    return Spread(mean=fmean(known), deviation=stdev(known) if len(known) > 1 else None)


def pareto_front(costs: Sequence[Sequence[float] | None]) -> list[bool]:
    """Whether no other point is as low in every cost and lower in one."""
    known = [tuple(point) for point in costs if point is not None]

    def beaten(point: tuple[float, ...]) -> bool:
        others = (other for other in known if other != point)
        return any(all(a <= b for a, b in zip(other, point, strict=True)) for other in others)

    return [point is not None and not beaten(tuple(point)) for point in costs]


def _costs(row: SettingResult, criteria: Sequence[str]) -> list[float] | None:
    means = [row.spread(name).mean for name in ("accuracy", *map(metric_of, criteria))]
    known = [mean for mean in means if isinstance(mean, float)]
    if len(known) < len(means) or row.one_class:
        return None
    return [-known[0], *known[1:], exposure(row.dp_epsilon)]


def _by_seed(
    own: Iterable[SweptRun], others: Iterable[SweptRun]
) -> list[tuple[SweptRun, SweptRun]]:
    """Runs with one seed share their start and their partition, so they differ far less."""
    same_seed = {run.training.seed: run for run in others}
    return [(run, same_seed[run.training.seed]) for run in own if run.training.seed in same_seed]


def _less(first: Figure, second: Figure) -> Figure:
    if isinstance(first, Hidden) or isinstance(second, Hidden):
        return Hidden()
    return None if first is None or second is None else first - second


def _spread_of(differences: Sequence[Figure]) -> Spread:
    """A hidden difference may be negative, so the others give no bound on the mean."""
    return spread([Hidden()] if Hidden() in differences else differences)


def _groups(runs: Sequence[SweptRun], without_dp: Sequence[SweptRun]) -> list[GroupSpreads]:
    """What a group loses to DP is measured against the same method, rule and seed without it."""
    pairs = _by_seed([run for run in runs if run.privacy], without_dp)

    def spreads(index: int, group: Group) -> GroupSpreads:
        own = [run.groups[index] for run in runs]
        lost = [_less(b.groups[index].accuracy, a.groups[index].accuracy) for a, b in pairs]
        return GroupSpreads(
            name=group.name,
            rows=group.rows,
            accuracy=spread([one.accuracy for one in own]),
            auc=spread([one.scores.auc if one.scores else None for one in own]),
            accuracy_lost_to_dp=_spread_of(lost),
        )

    return [spreads(index, group) for index, group in enumerate(runs[0].groups)]


def paired_differences(runs: Sequence[SweptRun]) -> list[Comparison]:
    """Each setting less the same one with FedAvg, or else with the sweep's first method."""
    grouped, methods = by_setting(runs), [run.method for run in runs]
    baseline = BASELINE if BASELINE in methods else next(iter(methods), "")
    rows = []
    for setting, own in grouped.items():
        pairs = _by_seed(own, grouped.get(setting._replace(method=baseline), ()))
        if pairs and setting.method != baseline:
            found = {n: _mean([_less(a.metric(n), b.metric(n)) for a, b in pairs]) for n in USUAL}
            rows.append(
                Comparison(**setting._asdict(), baseline=baseline, seeds=len(pairs), **found)
            )
    return rows


def _mean(differences: Sequence[Figure]) -> Difference:
    """With Student's interval at 95%."""
    from scipy import stats  # slow to import

    found, count = _spread_of(differences), len(differences)
    if found.deviation is None or not isinstance(found.mean, float):
        return Difference(mean=found.mean, interval=None)
    half = float(stats.t.ppf(0.975, count - 1)) * found.deviation / math.sqrt(count)
    return Difference(mean=found.mean, interval=[found.mean - half, found.mean + half])


def sweep_notices(runs: Sequence[SweptRun], failures: Sequence[Failure]) -> list[Notice]:
    """Failures, what every run warns of, and where to read the rest."""
    notices = [
        Notice.of(Code.RUN_FAILED, f"The run {one.name} failed", Exact(f": {one.error}", "."))
        for one in failures
    ]
    notices += [notice for notice in _common(runs) if notice.code != Code.PART_OF_SWEEP]
    if others := listing(own_notices(runs), 3):
        text = f"Some runs have warnings of their own, which the report lists: {others}."
        notices.append(Notice.of(Code.NOTICES_OF_SINGLE_RUNS, text))
    return notices


def own_notices(runs: Sequence[SweptRun]) -> dict[str, list[Notice]]:
    common = _common(runs)
    own = {run.name: [one for one in run.notices if one not in common] for run in runs}
    return {name: notices for name, notices in own.items() if notices}


def _common(runs: Sequence[SweptRun]) -> list[Notice]:
    first = runs[0].notices if runs else []
    return [one for one in first if all(one in run.notices for run in runs)]
