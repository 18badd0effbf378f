"""A setting is a method, an ε and a rule. Its figures are means and deviations over seeds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, stdev

from secure_dbfed.errors import listing
from secure_dbfed.fairness.criteria import CRITERIA, metric_of
from secure_dbfed.fairness.gap_changes import widening_notices
from secure_dbfed.fairness.sections import Group
from secure_dbfed.notices import Code, Exact, Notice
from secure_dbfed.parts import Figure, Hidden, shown
from secure_dbfed.report.shareable import shareable
from secure_dbfed.report.wording import GAPS, USUAL
from secure_dbfed.sweeps.plan import drop_text, variant_for
from secure_dbfed.sweeps.report.sections import (
    Alternative,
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
_ROUNDING = 1e-9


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
    groups = list(dict.fromkeys(group.name for row in rows for group in row.groups))
    front = pareto_front([_costs(row, list(map(metric_of, criteria)), groups) for row in rows])
    for row, on, own in zip(rows, front, by_setting(runs).values(), strict=True):
        row.pareto = on
        row.validation_withheld = any(r.validation and r.validation.accuracy is None for r in own)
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
            unmeasured_groups={gap: left for gap in GAPS if (left := _left_out(own, gap))},
            groups=_groups(own, grouped.get(setting._replace(dp_epsilon=None), [])),
        )
        for setting, own in grouped.items()
    ]


def _left_out(runs: Sequence[SweptRun], gap: str) -> list[str]:
    if any(run.metric(gap) is None for run in runs):
        return []
    return list(dict.fromkeys(name for run in runs for name in run.left_out_of(gap)))


def spread(values: Sequence[Figure]) -> Spread:
    """A figure that one seed lacks has no mean: the others alone might flatter it."""
    if any(isinstance(value, Hidden) for value in values):
        each = [v if isinstance(v, Hidden) else Hidden(v or 0, v) for v in values]
        highs = [one.at_most for one in each if one.at_most is not None]
        most = fmean(highs) if len(highs) == len(each) else None
        least = fmean(one.at_least for one in each)
        # An accuracy may be shown by its lower bound alone, and a gap never.
        is_bounded = all(v.at_least or v.at_most for v in values if isinstance(v, Hidden))
        return Spread(mean=Hidden(least, most) if is_bounded else Hidden(), deviation=None)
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


def _costs(row: SettingResult, gaps: Sequence[str], groups: Sequence[str]) -> list[float] | None:
    means = [row.spread(name).mean for name in ("accuracy", *gaps)]
    known = [mean for mean in means if isinstance(mean, float)]
    if len(known) < len(means) or row.one_class:
        return None
    # A gap that leaves a group out may be smaller for that alone.
    left_out = [name in row.unmeasured_groups.get(gap, ()) for gap in gaps for name in groups]
    return [-known[0], *known[1:], exposure(row.dp_epsilon), *left_out]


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
        variant = variant_for(baseline, setting.dp_epsilon, setting.variant)
        pairs = _by_seed(own, grouped.get(setting._replace(method=baseline, variant=variant), ()))
        if pairs and setting.method != baseline:
            found = {name: _difference(pairs, name) for name in USUAL}
            rows.append(
                Comparison(**setting._asdict(), baseline=baseline, seeds=len(pairs), **found)
            )
    return rows


def alternatives(runs: Sequence[SweptRun]) -> list[Alternative]:
    """What leaving out inputs changes, for the same method, ε, rule and seed."""
    grouped, rows = by_setting(runs), []
    for setting, own in grouped.items():
        variant = setting.variant.removesuffix(drop_text(own[0].dropped)).removesuffix(", ")
        pairs = _by_seed(own, grouped.get(setting._replace(variant=variant), ()))
        if pairs and own[0].dropped:
            found = {name: _difference(pairs, name) for name in (*USUAL, "auc")}
            named = setting._asdict() | {"dropped": list(own[0].dropped)}
            rows.append(Alternative(**named, seeds=len(pairs), **found))
    return rows


def _difference(pairs: Sequence[tuple[SweptRun, SweptRun]], metric: str) -> Difference:
    """With Student's interval at 95%, or that of the noise in the counts if it is wider.

    A few seeds can agree by chance, and their own spread then hides that noise.
    """
    from scipy import stats  # slow to import

    if any(a.left_out_of(metric) != b.left_out_of(metric) for a, b in pairs):
        return Difference(mean=None, interval=None)  # these are gaps between different groups
    found, count = (
        _spread_of([_less(a.metric(metric), b.metric(metric)) for a, b in pairs]),
        len(pairs),
    )
    if found.deviation is None or not isinstance(found.mean, float):
        return Difference(mean=found.mean, interval=None)
    half = max(
        float(stats.t.ppf(0.975, count - 1)) * found.deviation / math.sqrt(count),
        math.hypot(*(_reach(run, metric) for pair in pairs for run in pair)) / count,
    )
    # Exact figures of few rows can tie, which tells nothing of their spread.
    is_known = _ROUNDING < half < math.inf
    return Difference(
        mean=found.mean, interval=[found.mean - half, found.mean + half] if is_known else None
    )


def _reach(run: SweptRun, metric: str) -> float:
    """How far the interval of a noised figure reaches from it."""
    if not run.test_count_noise:
        return 0.0
    value, ends = run.metric(metric), run.interval(metric)
    if not (isinstance(value, float) and isinstance(ends, list)):
        return math.inf
    return max(abs(end - value) for end in ends)


def sweep_notices(runs: Sequence[SweptRun], failures: Sequence[Failure]) -> list[Notice]:
    """Failures, what every run warns of, and where to read the rest."""
    notices = [
        Notice.of(Code.RUN_FAILED, f"The run {one.name} failed", Exact(f": {one.error}", "."))
        for one in failures
    ]
    notices += [notice for notice in _common(runs) if notice.code != Code.PART_OF_SWEEP]
    notices += _widened_against_fedavg(runs)
    if others := listing(own_notices(runs), 3):
        text = f"Some runs have warnings of their own, which the report lists: {others}."
        notices.append(Notice.of(Code.NOTICES_OF_SINGLE_RUNS, text))
    return notices


def _widened_against_fedavg(runs: Sequence[SweptRun]) -> Iterator[Notice]:
    """A rule sets the gaps by itself, so only models without one are compared."""
    for row in paired_differences([shareable(run) for run in runs if not run.fair_target]):
        if (row.method, row.baseline) == ("dbfed", BASELINE):
            ends = {one: getattr(row, metric_of(one)).interval or (0, 0) for one in CRITERIA}
            changes = {str(one): max(low, 0) + min(high, 0) for one, (low, high) in ends.items()}
            setting = ", ".join(filter(None, (row.setting.budget, row.variant)))
            against = f"Compared with FedAvg on these test rows, over {row.seeds} seeds ({setting})"
            yield from widening_notices(changes, against)


def own_notices(runs: Sequence[SweptRun]) -> dict[str, list[Notice]]:
    common = _common(runs)
    own = {run.name: [one for one in run.notices if one not in common] for run in runs}
    return {name: notices for name, notices in own.items() if notices}


def _common(runs: Sequence[SweptRun]) -> list[Notice]:
    first = runs[0].notices if runs else []
    return [one for one in first if all(one in run.notices for run in runs)]
