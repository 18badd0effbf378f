"""How a run across machines ended, as far as its coordinator may know."""

from rich.console import Console

from secure_dbfed.registry import ADAPT, title_of
from secure_dbfed.report import wording
from secure_dbfed.report.attendance import attendance_rows
from secure_dbfed.report.terminal import plain, table
from secure_dbfed.report.wording import METRICS, Report, figure, noise_assumption


def show_outcome(console: Console, result: Report) -> None:
    settings, metrics = result["settings"], result["metrics"]
    title = f"{title_of(settings['method'])} across {len(result['sites'])} sites"
    console.print(plain(f"{title}: run {result['run']} is finished.", "bold"))
    rows = [
        [site["name"], f"{site['rows']:,}", _epsilon(site["epsilon"])] for site in result["sites"]
    ]
    console.print(table(["Site", "Training rows", "ε spent"], rows))
    if attendance := attendance_rows(result, [site["name"] for site in result["sites"]]):
        console.print(
            "A site that was not in the closing sums shows the most that it can have spent."
        )
        console.print(table(["When", "Sites"], attendance, 2))
    if assumption := noise_assumption(settings):
        console.print(plain(assumption))
    if lost := result["forfeited_rounds"]:
        console.print(
            f"Interrupted, with their budget spent: round(s) {', '.join(map(str, lost))}."
        )
    console.print()
    if metrics:
        rows = [
            [
                metric.title,
                figure(wording.metric_value(metrics, n)),
                wording.uncertainty(metrics, n),
            ]
            for n, metric in METRICS.items()
            if n == "accuracy" or n.endswith("_gap")
        ]
        console.print(table(["", "Model", "95% interval"], rows))
    elif settings["method"] == ADAPT:
        console.print("Each site scores its own rows, so the coordinator knows no metric.")
    else:
        console.print("The sums were encrypted, so the coordinator knows no metric.")
    console.print("Each site has the model and the full report.")


def _epsilon(epsilon: float | None) -> str:
    return "no privacy" if epsilon is None else wording.epsilon_text(epsilon)
