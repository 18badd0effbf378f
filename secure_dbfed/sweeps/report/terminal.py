"""A sweep in the terminal."""

from rich.console import Console

from secure_dbfed.fairness.criteria import metric_of
from secure_dbfed.report.terminal import heading, plain, show_bullets, table
from secure_dbfed.report.wording import METRICS, Report
from secure_dbfed.sweeps.report import words
from secure_dbfed.sweeps.report.summary import Setting, is_audited


def show_sweep(console: Console, report: Report) -> None:
    if not report["runs"]:
        console.print("No run of this sweep has finished.")
        return
    console.print(plain(words.setting(report), "bold"))
    console.print()
    shown = ["accuracy", *map(metric_of, report["criteria"])]
    leakage = ["leakage"] * is_audited(report["settings"])
    rows = [
        [
            Setting.of_row(row).budget,
            Setting.of_row(row).model,
            *(words.mean_text(row[name]) for name in shown),
            words.mean_text(row["auc"]) if "auc" in row else "n/a",
            *(words.mean_text(row[name]) for name in leakage),
            "★" if row["pareto"] else "one class" if row["one_class"] else "",
        ]
        for row in report["settings"]
    ]
    titles = [*(METRICS[name].title for name in shown), "AUC", *map(str.title, leakage)]
    console.print(table(["Budget", "Model", *titles, ""], rows, left=2))
    console.print(plain(f"{words.spread_meaning(report)} {words.PARETO}", "dim"))
    if leakage:
        console.print(plain(words.LEAKAGE, "dim"))

    if comparison := words.comparison_table(report):
        meaning, header, differences = comparison
        heading(console, "Differences between methods")
        console.print(table(header, differences, left=2))
        console.print(plain(meaning, "dim"))

    *choices, privacy = words.verdicts(report)
    heading(console, "Recommendation")
    show_bullets(console, [f"{one.topic}: {one.headline}. {one.detail}" for one in choices])
    if report["recommendations"]:
        console.print(plain(words.choice_meaning(report), "dim"))
    heading(console, "Privacy")
    console.print(plain(f"{privacy.headline}. {privacy.detail}"))
    if report["privacy"]:
        console.print("ε does not cover:")
        show_bullets(console, report["privacy"]["not_covered"])
