"""What a report says of the scores, the cut-off and the sites, in the terminal and on the page."""

from secure_dbfed.report.hidden import Hidden
from secure_dbfed.report.wording import Report, figure

SCORES = {
    "auc": "AUC",
    "average_precision": "Average precision",
    "brier": "Brier score",
    "calibration_error": "Calibration error",
}


def value(owner: Report, name: str) -> float | None:
    """Of a report or a group. Older ones have no scores."""
    found: float | None = (owner.get("scores") or {}).get(name)
    return found


def interval(owner: Report, name: str) -> str:
    ends = ((owner.get("scores") or {}).get("intervals") or {}).get(name)
    return " to ".join(map(figure, ends)) if ends else ""


def owners(report: Report) -> list[tuple[str, Report]]:
    return [("All test rows", report), *((group["name"], group) for group in report["groups"])]


def meaning(report: Report) -> str:
    intervals = "Below each figure is its 95% interval. " * bool(report["scores"]["intervals"])
    calibrated = "were" if report["scores"].get("calibrated") else "were not"
    return (
        f"{intervals}The figures are for {report['positive_label']!r} against the rest. AUC is the "
        "chance that a positive row scores above another: 0.5 is guessing. Average precision is "
        "the share of positives among the top scores: guessing gives the actual rate. The Brier "
        "score is the mean squared error, and the calibration error is how far scores lie from "
        f"observed rates: 0 is best for both. The scores {calibrated} calibrated in training."
    )


def cut_off(report: Report) -> str | None:
    label = repr(report["positive_label"])
    if placed := report.get("cut_off"):
        return (
            f"Cut-off: rows that score about {placed['score']:.3f} or more get {label}. On the "
            f"training rows it was estimated to select {placed['share']:.1%}, and to find "
            f"{placed['recall']:.1%} of the positive ones. The groups' rates are from test rows."
        )
    fit = (report.get("fair_target") or {}).get("fit") or {}
    if share := fit.get("select_share"):
        return f"Cut-off: the fairness rule was asked to give {label} to {share:.1%} of the rows."
    if recall := fit.get("min_recall"):
        return f"Cut-off: the fairness rule was asked to find {recall:.1%} of the {label} rows."
    return None


def site_row(site: Report) -> list[str]:
    rows = "n/a" if site["test_rows"] is None else f"{site['test_rows']:,}"
    return [site["name"], rows, figure(site["accuracy"]), figure(site["auc"])]


def mix(shares: Report | None) -> str:
    shown = {n: s for n, s in (shares or {}).items() if not isinstance(s, Hidden | None)}
    rest = ["others hidden" if shown else "hidden"] * (len(shown) < len(shares or ()))
    return ", ".join([*(f"{name} {share:.0%}" for name, share in shown.items()), *rest]) or "n/a"
