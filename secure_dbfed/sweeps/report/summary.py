"""A setting is a method, an ε and a rule. Its figures are means and deviations over seeds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from secure_dbfed.errors import listing
from secure_dbfed.fairness.criteria import CRITERIA, metric_of
from secure_dbfed.notices import Code, Exact, Notice
from secure_dbfed.registry import title_of
from secure_dbfed.report import scores
from secure_dbfed.report.hidden import Hidden
from secure_dbfed.report.wording import Report, metric_value
from secure_dbfed.store.report import notices_in

GAPS = [metric_of(criterion) for criterion in CRITERIA]
_SHORT = {
    "demographic-parity": "parity",
    "equal-opportunity": "opportunity",
    "equalized-odds": "odds",
}


class Setting(NamedTuple):
    method: str
    dp_epsilon: float | None  # as requested
    fair: str | None
    max_gap: float | None
    variant: str = ""  # the values of any other options that the sweep varies

    @classmethod
    def of_run(cls, run: Report) -> "Setting":
        target = run.get("fair_target") or {}
        epsilon = run["privacy"]["requested_epsilon"] if run["privacy"] else None
        return cls(
            run["method"],
            epsilon,
            target.get("criterion"),
            target.get("max_gap"),
            run.get("variant", ""),
        )

    @classmethod
    def of_row(cls, row: Report) -> "Setting":
        return cls(**{name: row[name] for name in cls._fields if name in row})

    @property
    def target(self) -> tuple[str | None, float | None]:
        return self.fair, self.max_gap

    @property
    def budget(self) -> str:
        return "no DP" if self.dp_epsilon is None else f"ε = {self.dp_epsilon:g}"

    @property
    def rule(self) -> str:
        return f"{_SHORT[self.fair]} target {self.max_gap:g}" if self.fair else "no rule"

    @property
    def model(self) -> str:
        parts = title_of(self.method), self.variant, self.fair and self.rule
        return ", ".join(filter(None, parts))


def is_audited(settings: Iterable[Report]) -> bool:
    return any(row.get("leakage", {}).get("mean") is not None for row in settings)


def exposure(epsilon: float | None) -> float:
    return math.inf if epsilon is None else epsilon


def by_setting(runs: Iterable[Report]) -> dict[Setting, list[Report]]:
    """The most private first, and otherwise in the order of the sweep."""
    grouped = defaultdict(list)
    for run in runs:
        grouped[Setting.of_run(run)].append(run)
    return dict(sorted(grouped.items(), key=lambda item: exposure(item[0].dp_epsilon)))


def summarise(runs: Sequence[Report], criteria: Sequence[str]) -> list[Report]:
    rows = figures_by_setting(runs)
    costs = [_costs(row, criteria) for row in rows]
    return [row | {"pareto": on} for row, on in zip(rows, pareto_front(costs), strict=True)]


def figures_by_setting(runs: Sequence[Report]) -> list[Report]:
    grouped = by_setting(runs)
    return [
        setting._asdict()
        | {"runs": [run["name"] for run in own]}
        | {name: spread([metric_value(run, name) for run in own]) for name in ("accuracy", *GAPS)}
        | {
            "auc": spread([scores.value(run, "auc") for run in own]),
            "verdicts": [run["fair_target"]["verdict"] for run in own if setting.fair],
            "one_class": any(
                (run["fair_target"] or run).get("one_class") is not None for run in own
            ),
            "groups": _groups(own, grouped.get(setting._replace(dp_epsilon=None), [])),
        }
        for setting, own in grouped.items()
    ]


def spread(values: Sequence[float | None]) -> dict[str, Any]:
    """A figure that one seed lacks has no mean: the others alone might flatter it."""
    if any(isinstance(value, Hidden) for value in values):
        least = fmean(v.at_least if isinstance(v, Hidden) else v or 0 for v in values)
        return {"mean": Hidden(least), "deviation": None}
    known = [value for value in values if value is not None]
    if not known or len(known) < len(values):
        return {"mean": None, "deviation": None}
    return {"mean": fmean(known), "deviation": stdev(known) if len(known) > 1 else None}


def pareto_front(costs: Sequence[Sequence[float] | None]) -> list[bool]:
    """Whether no other point is as low in every cost and lower in one."""
    known = [tuple(point) for point in costs if point is not None]

    def beaten(point: tuple[float, ...]) -> bool:
        others = (other for other in known if other != point)
        return any(all(a <= b for a, b in zip(other, point, strict=True)) for other in others)

    return [point is not None and not beaten(tuple(point)) for point in costs]


def _costs(row: Report, criteria: Sequence[str]) -> list[float] | None:
    gaps = [row[metric_of(criterion)]["mean"] for criterion in criteria]
    if None in gaps or row["one_class"]:
        return None
    return [-row["accuracy"]["mean"], *gaps, exposure(row["dp_epsilon"])]


def _groups(runs: Sequence[Report], without_dp: Sequence[Report]) -> list[Report]:
    """What a group loses to DP is measured against the same method, rule and seed without it."""
    same_seed = {run["training"]["seed"]: run for run in without_dp}
    pairs = [
        (same_seed[run["training"]["seed"]], run)
        for run in runs
        if run["privacy"] and run["training"]["seed"] in same_seed
    ]
    return [
        {
            "name": group["name"],
            "rows": group["rows"],
            "accuracy": spread([run["groups"][index]["accuracy"] for run in runs]),
            "auc": spread([scores.value(run["groups"][index], "auc") for run in runs]),
            "accuracy_lost_to_dp": spread(
                [
                    other["groups"][index]["accuracy"] - run["groups"][index]["accuracy"]
                    for other, run in pairs
                    if group["rows"]
                ]
            ),
        }
        for index, group in enumerate(runs[0]["groups"])
    ]


def sweep_notices(runs: Sequence[Report], failures: Sequence[Report]) -> list[Notice]:
    """Failures, what every run warns of, and where to read the rest."""
    # An error may quote a cell.
    notices = [
        Notice.of(Code.RUN_FAILED, f"The run {one['name']} failed", Exact(f": {one['error']}", "."))
        for one in failures
    ]
    if not runs:
        return notices
    notices += [notice for notice in _common(runs) if notice.code != Code.PART_OF_SWEEP]
    if others := own_notices(runs):
        text = (
            f"Some runs have warnings of their own, which the report lists: {listing(others, 3)}."
        )
        notices.append(Notice.of(Code.NOTICES_OF_SINGLE_RUNS, text))
    return notices


def own_notices(runs: Sequence[Report]) -> dict[str, list[Notice]]:
    common = _common(runs)
    own = {run["name"]: [one for one in notices_in(run) if one not in common] for run in runs}
    return {name: notices for name, notices in own.items() if notices}


def _common(runs: Sequence[Report]) -> list[Notice]:
    return [one for one in notices_in(runs[0]) if all(one in notices_in(run) for run in runs)]
