"""The run to recommend at each ε. Only validation figures are read here, never test figures."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from secure_dbfed.fairness.criteria import Target, metric_of
from secure_dbfed.parts import shown
from secure_dbfed.sweeps.report.sections import Recommendation, Setting, SweptRun
from secure_dbfed.sweeps.report.summary import by_setting

# Where no gap is within the goal, accuracy decides among those this close to the smallest.
NEAR_SMALLEST = 0.005


class _Seed(NamedTuple):
    accuracy: float
    gap: float | None  # it may be withheld
    name: str
    saw_all_groups: bool


def recommendations(
    runs: Sequence[SweptRun], criterion: str, goal: Target | None
) -> list[Recommendation]:
    """ε is the owner's decision, which no measurement can make. So each ε gets its own."""
    metric = goal.metric if goal else metric_of(criterion)
    by_epsilon: dict[float | None, dict[Setting, list[_Seed]]] = {}
    for setting, own in by_setting(runs).items():
        seeds = [seed for run in own if (seed := _eligible(run, metric))]
        if len(seeds) == len(own):
            by_epsilon.setdefault(setting.dp_epsilon, {})[setting] = seeds
    chosen = []
    for every in by_epsilon.values():
        # Pooling is a reference, which sites that cannot share their rows could not use.
        usable = [setting for setting in every if setting.method != "pooled"] or list(every)
        # A rule has seen all the training rows. A gap on the few validation rows may be luck.
        fitted = [setting for setting in usable if goal and setting.target == goal]
        settings = fitted or usable
        setting = settings[_best([every[one] for one in settings], goal)]
        best = every[setting][_best([[seed] for seed in every[setting]], goal)]
        credible = bool(fitted) and best.saw_all_groups
        chosen.append(
            Recommendation(
                **setting._asdict(),
                run=best.name,
                validation_accuracy=best.accuracy,
                validation_gap=best.gap,
                within_goal=None if goal is None else credible and _excess(best, goal) <= 0,
            )
        )
    return chosen


def _eligible(run: SweptRun, metric: str) -> _Seed | None:
    if not run.validation or run.validation.trivial:
        return None
    accuracy, gap = shown(run.validation.accuracy), shown(run.validation.metric(metric))
    if accuracy is None:
        return None
    return _Seed(accuracy, gap, run.name, not run.validation.groups_without_rows)


def _excess(seed: _Seed, goal: Target | None) -> float:
    """A figure that is withheld counts as the worst."""
    if goal is None:
        return 0.0
    return max(map(goal.excess, (0, 1))) if seed.gap is None else goal.excess(seed.gap)


def _best(candidates: Sequence[Sequence[_Seed]], goal: Target | None) -> int:
    """The place of the best candidate, by the means over its seeds."""
    gaps = [fmean(_excess(seed, goal) for seed in seeds) for seeds in candidates]
    limit = 0 if min(gaps) <= 0 else min(gaps) + NEAR_SMALLEST
    within = [place for place, gap in enumerate(gaps) if gap <= limit]
    return max(within, key=lambda place: fmean(seed.accuracy for seed in candidates[place]))
