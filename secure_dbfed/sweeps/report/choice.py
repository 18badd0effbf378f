"""The run to recommend at each ε. Only validation figures are read here, never test figures."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from secure_dbfed.fairness.criteria import metric_of
from secure_dbfed.report.wording import Report
from secure_dbfed.sweeps.report.summary import Setting, by_setting

# Where no gap is within the goal, accuracy decides among those this close to the smallest.
NEAR_SMALLEST = 0.005


class _Candidate(NamedTuple):
    accuracy: float
    gap: float
    runs: Sequence[Report]


def recommendations(runs: Sequence[Report], criterion: str, goal: float | None) -> list[Report]:
    """ε is the owner's decision, which no measurement can make. So each ε gets its own."""
    metric = metric_of(criterion)

    def candidate(own: Sequence[Report]) -> _Candidate:
        scores = [run["validation"] for run in own]
        accuracy = fmean(score["accuracy"] for score in scores)
        return _Candidate(accuracy, fmean(score["fairness"][metric] for score in scores), own)

    by_epsilon: dict[float | None, list[_Candidate]] = {}
    for setting, own in by_setting(runs).items():
        if all(_is_eligible(run["validation"], metric) for run in own):
            by_epsilon.setdefault(setting.dp_epsilon, []).append(candidate(own))
    chosen = []
    for every in by_epsilon.values():
        # Pooling is a reference, which sites that cannot share their rows could not use.
        candidates = [one for one in every if one.runs[0]["method"] != "pooled"] or every
        # A rule has seen all the training rows. A gap on the few validation rows may be luck.
        fitted = [
            one for one in candidates if Setting.of_run(one.runs[0]).target == (criterion, goal)
        ]
        seeds = _best(fitted or candidates, goal).runs
        accuracy, gap, (run,) = _best([candidate([run]) for run in seeds], goal)
        credible = bool(fitted) and not run["validation"]["groups_without_rows"]
        chosen.append(
            Setting.of_run(run)._asdict()
            | {
                "run": run["name"],
                "validation_accuracy": accuracy,
                "validation_gap": gap,
                "within_goal": None if goal is None else credible and gap <= goal,
            }
        )
    return chosen


def _is_eligible(validation: Report | None, metric: str) -> bool:
    return bool(
        validation and not validation["trivial"] and validation["fairness"][metric] is not None
    )


def _best(candidates: Sequence[_Candidate], goal: float | None) -> _Candidate:
    if goal is not None:
        smallest = min(one.gap for one in candidates)
        limit = goal if smallest <= goal else smallest + NEAR_SMALLEST
        candidates = [one for one in candidates if one.gap <= limit]
    return max(candidates, key=lambda one: one.accuracy)
