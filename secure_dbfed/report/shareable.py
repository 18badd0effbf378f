"""The copy of a report that pages are drawn from: the one place where small cells are hidden."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np

from secure_dbfed.fairness.scoring import SMALLEST_SHOWN
from secure_dbfed.report.disclosure import (
    DIGITS,
    cells_shown,
    is_small,
    rates_shown,
    roughly_shown,
    split_shown,
)
from secure_dbfed.report.hidden import Hidden
from secure_dbfed.report.wording import Report
from secure_dbfed.store.report import notices_in

_SELECTED, _FOUND, _WRONGLY = "selection_rate", "true_positive_rate", "false_positive_rate"
# The groups' rates that each metric could be solved for.
_MADE_OF = {
    "demographic_parity_gap": [_SELECTED],
    "equal_opportunity_gap": [_FOUND],
    "equalized_odds_gap": [_FOUND, _WRONGLY],
    "skewed_error_ratio": ["accuracy"],
    "equal_opportunity_variance": [_FOUND, _WRONGLY],
    "demographic_parity_variance": [_SELECTED],
    "bias_amplification": [_SELECTED],
}


def shareable(original: Report) -> Report:
    """Of a run of `train` or `adapt`. `Hidden` takes the place of each figure that is left out."""
    report, rows = deepcopy(original), _people(original, original["data"]["test_rows"])
    report["notices"] = notices_in(original)
    if report["groups"]:
        _hide_groups(report)
    _hide_totals(report, rows)
    if target := report.get("fair_target"):
        _hide_target(report, target, original)
    if report.get("sites"):
        _hide_sites(report)
    if mix := report.get("training_mix"):
        _hide_mix(mix, np.array([site["rows"] for site in mix]))
    _hide_curves(report)
    _hide_adaptation(report)
    return report


def _people(report: Report, rows: float) -> float:
    """So many rows as a count of people: it reaches ten only if they surely hold ten."""
    sizes = report.get("cell_sizes")
    return float(rows * SMALLEST_SHOWN / sizes["rows_of_ten_people"]) if sizes else rows


def _cells(group: Report, rows: float) -> list[float]:
    def part(name: str, whole: float) -> float:
        return float((group[name] or 0) * whole)

    positives = part("base_rate", rows)
    found, wrongly = part(_FOUND, positives), part(_WRONGLY, rows - positives)
    right = part("accuracy", rows) - found
    return [found, wrongly, positives - found, right, rows - positives - wrongly - right]


def _hide_groups(report: Report) -> None:
    groups, noised = report["groups"], bool(report.get("test_count_noise"))
    sizes = [_people(report, group["rows"]) for group in groups]
    weighed = (report.get("cell_sizes") or {}).get("people")
    cells = np.array(weighed or list(map(_cells, groups, sizes))).round(DIGITS).clip(0)
    cells[:, 4] *= len(report["classes"]) > 2
    shown = rates_shown(cells, noised=noised)
    rough = [
        {rate: group[rate] for rate in shown if roughly_shown(own, rate)}
        for group, own in zip(groups, cells, strict=True)
    ]
    for index, group in enumerate(groups):
        if not group["rows"] and not noised:
            continue
        if len(report["classes"]) > 2:
            _hide_classes(group, sizes[index], report["positive_label"], shown[_SELECTED][index])
        group |= {name: Hidden() for name, own in shown.items() if not own[index]}
        if not shown["accuracy"][index]:
            group["accuracy_interval"] = Hidden()
        if not shown["base_rate"][index] and group.get("scores"):
            group["scores"] = _no_scores(group["scores"])
    hidden = _hide_metrics(report["fairness"], groups, rough)
    for name in ("intervals", "spread"):
        if report.get(name):
            report[name] |= dict.fromkeys(hidden, Hidden())
    if report.get("small_groups"):
        large = [i for i, group in enumerate(groups) if group["name"] not in report["small_groups"]]
        among = report["fairness_among_large_groups"]
        _hide_metrics(among, [groups[i] for i in large], [rough[i] for i in large])
    if any(isinstance(group["base_rate"], Hidden) for group in groups):
        report["true_labels"] = dict.fromkeys(report["true_labels"], Hidden())
    if report.get("scores") and cells[:, [0, 2]].sum().round(DIGITS) < SMALLEST_SHOWN:
        report["scores"] = _no_scores(report["scores"])


def _hide_classes(group: Report, rows: float, positive: str, positive_shown: bool) -> None:
    by_class = group["by_class"]
    counts = np.array([[(own[_SELECTED] or 0) * rows] for own in by_class.values()])
    others = np.array([name != positive for name in by_class])
    shown = ~others & positive_shown
    shown[others] = split_shown(counts[others]) & positive_shown
    for own, visible in zip(by_class.values(), shown, strict=True):
        own |= {} if visible else {_SELECTED: Hidden()}


def _hide_metrics(metrics: Report, groups: list[Report], rough: list[Report]) -> list[str]:
    """A gap that rests on a hidden rate becomes a lower bound that gives no small count away.

    A large group's rate may be hidden for a small one's sake, but a wide gap must still show. So
    the bound also uses each group's `rough` rates, to a tenth.
    """
    hidden = []
    for name, rates in _MADE_OF.items():
        columns = [[group[rate] for group in groups] for rate in rates]
        if _SELECTED in rates and groups and len(classes := groups[0]["by_class"]) > 2:
            columns = [[g["by_class"][label][_SELECTED] for g in groups] for label in classes]
        if name in metrics and any(isinstance(v, Hidden) for own in columns for v in own):
            known = [[v for v in own if isinstance(v, float)] or [0.0] for own in columns]
            # With more classes, the gaps are those of the worst, so this is still a bound.
            least = max(max(own) - min(own) for own in known)
            wide = max(np.ptp([own[r] for own in rough if own.get(r)] or [0]) for r in rates)
            least = max(least, int(10 * min(wide, metrics[name] or 0)) / 10)
            metrics[name] = Hidden(least if name.endswith("_gap") else 0)
            hidden.append(name)
    return hidden


def _no_scores(scores: Report) -> Report:
    kept: Report = {"intervals": None, "curve": [], "calibrated": scores.get("calibrated")}
    return dict.fromkeys(scores, Hidden()) | kept


def _share(value: float | None, rows: float) -> float | Hidden | None:
    if value is None or not (is_small(value * rows) or is_small((1 - value) * rows)):
        return Hidden() if is_small(rows) else value
    high = value * rows >= SMALLEST_SHOWN and rows >= 3 * SMALLEST_SHOWN
    return Hidden(1 - SMALLEST_SHOWN / rows if high else 0)


def _hide_totals(report: Report, rows: float) -> None:
    for name in {"accuracy", "majority_class_accuracy", "source_only_accuracy"} & set(report):
        report[name] = _share(report[name], rows)
    if isinstance(report["accuracy"], Hidden) and report["intervals"]:
        report["intervals"]["accuracy"] = Hidden()
    if isinstance(report["majority_class_accuracy"], Hidden) and report.get("scores"):
        report["scores"] = _no_scores(report["scores"])


def _hide_like(other: Report, report: Report) -> None:
    """Another model's metrics on the same rows."""
    for name, value in (report["fairness"] or {}).items():
        if isinstance(value, Hidden):
            other["fairness"][name] = Hidden()
            other.get("intervals", {})[name] = None


def _accuracies(
    values: list[float | None], rows: Sequence[float], allowed: list[bool]
) -> np.ndarray:
    right = np.array([value or 0 for value in values]) * rows
    return split_shown(np.stack([right, rows - right], 1), np.array(allowed))


def _hide_target(report: Report, target: Report, original: Report) -> None:
    before, after, groups = target["before"], target["after"], report["groups"]
    after |= {name: report[name] for name in ("accuracy", "fairness", "groups")}
    before["accuracy"] = _share(before["accuracy"], _people(report, original["data"]["test_rows"]))
    _hide_like(before, report)
    shown = _accuracies(
        [group["accuracy"] for group in before["groups"]],
        [_people(report, group["rows"]) for group in original["groups"]],
        [isinstance(group["accuracy"], float) for group in groups],
    )
    for group, visible in zip(before["groups"], shown, strict=True):
        group |= {} if visible else {"accuracy": Hidden()}
    if Hidden in (type(before["accuracy"]), type(after["accuracy"])):
        target["accuracy_paid"] = Hidden()
    if isinstance(gap := report["fairness"][target["metric"]], Hidden):
        target |= {"gap": gap, "interval": Hidden()}
    target["empty_cells"] = target["empty_cells"] and Hidden()


def _hide_sites(report: Report) -> None:
    sites = report["sites"]
    rows = [_people(report, site["test_rows"] or 0) for site in sites]
    sized = split_shown(np.array(rows)[:, None])
    # Where sites are the groups, their figures would fill in the groups' hidden ones.
    partition = (report.get("training") or {}).get("partition", "")
    if partition.removeprefix("column:") in report["data"]["sensitive"]:
        sized &= all(isinstance(g[_SELECTED], float) for g in report["groups"])
        sized &= all(isinstance(g["accuracy"], float) for g in report["groups"])
    accurate = _accuracies([site["accuracy"] for site in sites], rows, list(sized))
    for site, size, visible in zip(sites, sized, accurate, strict=True):
        names = [*["test_rows"] * (not size), *["accuracy", "auc"] * (not visible)]
        site |= {name: Hidden() for name in names if site[name] is not None}
    _hide_mix(sites, np.array(rows) * sized)


def _hide_mix(sites: list[Report], rows: np.ndarray) -> None:
    for kind in ("classes", "groups"):
        if names := list(dict.fromkeys(name for site in sites for name in site[kind] or ())):
            shares = np.array([[(site[kind] or {}).get(n) or 0 for n in names] for site in sites])
            shown = cells_shown(shares * rows[:, None])
            for site, own in zip(sites, shown, strict=True):
                for name in np.array(names)[~own].tolist() if site[kind] else ():
                    site[kind][name] = Hidden()


def _hide_curves(report: Report) -> None:
    """A curve must not show, for an earlier round, what the page hides for the last."""
    gap, curves = "demographic_parity_gap", report.get("learning_curves") or {}
    for kind, curve in list(curves.items()):
        if isinstance(report["accuracy"], Hidden) or is_small(curve["smallest_class"]):
            del curves[kind]
        elif isinstance(report["fairness"][gap], Hidden) or is_small(curve["smallest_group"] / 3):
            for point in curve["points"]:
                point[gap] = Hidden()
        else:
            continue
        report["hides_curves"] = True


def _hide_adaptation(report: Report) -> None:
    plain = report.get("source_only")
    if plain:
        _hide_like(plain, report)
    for one in filter(None, (report, plain)):
        if one.get("smallest_cell") and is_small(_people(report, one["smallest_cell"])):
            one["balanced_accuracy"] = Hidden()
        if one.get("scores") and isinstance(report["scores"]["auc"], Hidden):
            one["scores"] = _no_scores(one["scores"])
    if (mix := report.get("class_mix")) and not report["privacy"]:  # then the shares are exact
        rows = sum(one["rows"] for one in report["data"]["clients"] if one["role"] == "source")
        shown = split_shown(np.array([[round(own * rows)] for own in mix["source"].values()]))
        mix["source"] |= {
            name: Hidden() for name, ok in zip(mix["source"], shown, strict=True) if not ok
        }
    for parity in filter(None, (report.get("parity"), plain and plain["parity"])):
        groups = parity["groups"]
        rows = [group["rows"] for group in groups]
        sized = split_shown(np.array(rows)[:, None])
        shown = _accuracies([group[_SELECTED] for group in groups], rows, list(sized))
        for group, size, visible in zip(groups, sized, shown, strict=True):
            if group["rows"] and not visible:
                group |= {_SELECTED: Hidden()} | ({} if size else {"rows": Hidden()})
                parity |= {"demographic_parity_gap": Hidden(), "interval": None}
    if not (comparison := report.get("comparison")):
        return
    alone = [[comparison[name]] for name in ("target", "target_held_out", "source_held_out")]
    for cases in filter(None, (*alone, comparison["by_target"])):
        for name in ("accuracy", "source_only_accuracy"):
            values, rows = ([one[key] for one in cases] for key in (name, "rows"))
            shown = _accuracies(values, rows, [True] * len(cases))
            for one, visible in zip(cases, shown, strict=True):
                kept = _share(one[name], one["rows"]) if len(cases) == 1 else Hidden()
                if not visible and isinstance(kept, Hidden):
                    one |= {name: kept, f"{name}_interval": None, "gain": Hidden()}
