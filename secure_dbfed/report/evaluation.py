"""What `evaluate` shows in the terminal: the report, each attribute alone, and importance."""

from rich.console import Console

from secure_dbfed.adaptation.report.terminal import show_any_report
from secure_dbfed.errors import listing
from secure_dbfed.report.terminal import heading, plain, table
from secure_dbfed.report.wording import Report, figure

_GAPS = {
    "demographic_parity_gap": "Demographic parity gap",
    "equal_opportunity_gap": "Equal opportunity gap",
    "equalized_odds_gap": "Equalised odds gap",
}
_RATES = {
    "accuracy": "Accuracy",
    "base_rate": "Actual",
    "selection_rate": "Predicted",
    "true_positive_rate": "True pos.",
    "false_positive_rate": "False pos.",
}


def show_evaluation(console: Console, report: Report) -> None:
    show_any_report(console, report)
    for attribute in report.get("by_attribute", ()):
        _show_attribute(console, attribute)
    if "importance" in report:
        _show_importance(console, report)


def _show_attribute(console: Console, attribute: Report) -> None:
    heading(console, f"By {attribute['name']!r} alone")
    rows = [
        [group["name"], f"{group['rows']:,}", *(figure(group[rate]) for rate in _RATES)]
        for group in attribute["groups"]
    ]
    console.print(table(["Group", "Rows", *_RATES.values()], rows))
    for name, title in _GAPS.items():
        ends = attribute["intervals"][name]
        interval = f" (95% interval {figure(ends[0])} to {figure(ends[1])})" if ends else ""
        console.print(plain(f"{title}: {figure(attribute['fairness'][name])}{interval}"))
    if small := attribute["small_groups"]:
        large = attribute["fairness_among_large_groups"]
        gaps = "; ".join(f"{title.lower()} {figure(large[name])}" for name, title in _GAPS.items())
        console.print(plain(f"Without the small groups {listing(small)}: {gaps}.", "dim"))


def _show_importance(console: Console, report: Report) -> None:
    def drop(entry: Report, metric: str) -> str:
        value, deviation = entry[f"{metric}_drop"], entry[f"{metric}_drop_deviation"]
        return figure(None) if value is None else f"{value:z.4f} ± {deviation:.4f}"

    heading(console, "Importance: the loss when a column is shuffled")
    rows = [[e["column"], drop(e, "auc"), drop(e, "accuracy")] for e in report["importance"]]
    console.print(table(["Column", "AUC", "Accuracy"], rows))
    note = (
        "Each figure is the mean and the deviation over several shuffles. It shows what the model "
        "relies on, not what causes the outcome. Columns that carry the same information hide "
        "each other."
    )
    console.print(plain(note, "dim"))
