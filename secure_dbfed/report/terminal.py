"""Reports for the terminal. Users' text is printed as text, never as markup or escapes."""

import re
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from secure_dbfed.registry import title_of
from secure_dbfed.report import learning, scores, verdict, wording
from secure_dbfed.report.attendance import attendance_table
from secure_dbfed.report.totals import across_runs
from secure_dbfed.report.wording import METRICS, Report, figure

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: str, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text), style)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> Table:
    """The first `left` columns are words, and the others figures."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for place, title in enumerate(header):
        grid.add_column(plain(title), justify="left" if place < left else "right", overflow="fold")
    for row in rows:
        grid.add_row(*map(plain, row))
    return grid


def heading(console: Console, title: str) -> None:
    console.print()
    console.print(plain(title, "bold"))


def show_bullets(console: Console, lines: Sequence[str], style: str = "") -> None:
    grid = Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for line in lines:
        grid.add_row(" -", plain(line, style))
    console.print(grid)


def show_report(console: Console, report: Report) -> None:
    console.print(plain(wording.setting(report), "bold"))
    for line in filter(
        None, (wording.schedule(report), learning.stopping(report), scores.cut_off(report))
    ):
        console.print(plain(line))
    if report.get("scores"):
        _show_scores(console, report)
    if target := report.get("fair_target"):
        _show_target(console, target)
    show_fairness(console, report)

    if report.get("sites_own_test_rows") and report.get("sites"):
        heading(console, "By site, on its own test rows")
        rows = [scores.site_row(site) for site in report["sites"]]
        console.print(table(["Site", "Rows", "Accuracy", "AUC"], rows))

    if attendance := attendance_table(report):
        heading(console, "Who took part")
        console.print(table(["When", "Sites"], attendance, 2))

    if own := report.get("metrics"):
        heading(console, "Your metrics")
        console.print(table(["", "On test rows"], [[n, figure(v)] for n, v in own.items()]))

    show_protections(console, report)


def show_protections(console: Console, report: Report) -> None:
    heading(console, "Privacy")
    console.print(plain(wording.privacy_meaning(report["privacy"])))
    for line in across_runs(report["privacy"]):
        console.print(plain(line))
    if report["privacy"]:
        if wording.has_drafted_schema(report["privacy"]):
            console.print(plain(wording.DRAFTED, "yellow"))
        console.print("ε does not cover:")
        show_bullets(console, report["privacy"]["not_covered"])
    if lifetime := report.get("federation", {}).get("lifetime"):
        console.print(plain(wording.lifetime_text(lifetime)))

    if encryption := report["encryption"]:
        heading(console, "Encryption")
        console.print(plain(encryption["threat_model"]))
        facts = wording.encryption_facts(encryption)
        show_bullets(console, [f"{title}: {fact}" for title, fact in facts.items()])


def _show_scores(console: Console, report: Report) -> None:
    heading(console, "Scores" + (", mean of sites" if "spread" in report else ""))
    if ranking := verdict.of_ranking(report):
        console.print(plain(f"{ranking.headline}. {ranking.detail}"))

    def cell(owner: Report, name: str) -> str:
        return f"{figure(scores.value(owner, name))}\n{scores.interval(owner, name)}".strip()

    rows = [[title, *(cell(o, n) for n in scores.SCORES)] for title, o in scores.owners(report)]
    console.print(table(["Group", *scores.SCORES.values()], rows))
    console.print(plain(scores.meaning(report), "dim"))


def show_fairness(console: Console, report: Report) -> None:
    heading(console, "Accuracy and fairness" + (", mean of sites" if "spread" in report else ""))
    rows = [
        [
            metric.title,
            figure(wording.metric_value(report, name), metric.digits),
            wording.uncertainty(report, name),
            figure(report["true_labels"].get(name, 1.0), metric.digits),
            metric.best,
        ]
        for name, metric in METRICS.items()
    ]
    uncertainty = wording.uncertainty_title(report)
    columns, usual = ["", "Model", uncertainty, "True labels", "Ideal"], len(wording.USUAL)
    console.print(table(columns, rows[:usual]))
    paper = rows[usual:]
    majority = (
        f"Always predicting the majority class scores {report['majority_class_accuracy']:.3f}."
    )
    console.print(plain(f"{majority} {wording.gap_meaning(report)}", "dim"))

    heading(console, f"By group, with rates for {report['positive_label']!r}")
    rates = ["accuracy", "base_rate", "selection_rate", "true_positive_rate", "false_positive_rate"]
    rows = [[g["name"], f"{g['rows']:,}", *(figure(g[r]) for r in rates)] for g in report["groups"]]
    header = ["Group", "Rows", "Accuracy", "Actual", "Predicted", "True pos.", "False pos."]
    console.print(table(header, rows))

    heading(console, "The DBFed paper's metrics")
    console.print(table(columns, paper))
    show_bullets(
        console, [f"{METRICS[n].title}: {line}" for n, line in wording.PAPER.items()], "dim"
    )


def _show_target(console: Console, target: Report) -> None:
    heading(console, "Fairness target")
    console.print(plain(wording.verdict(target)))
    rows = [
        [
            metric.title,
            *(figure(wording.metric_value(target[w], name)) for w in ("before", "after")),
        ]
        for name, metric in METRICS.items()
        if name == "accuracy" or name.endswith("_gap")
    ]
    console.print(table(["", "Before the rule", "After"], rows))
    show_bullets(console, wording.target_notes(target))


def _target_in_brief(report: Report) -> str:
    if not (target := report.get("fair_target")):
        return "none"
    one_class = ", one class" if target["one_class"] is not None else ""
    return f"{target['criterion']} ≤ {target['max_gap']:g}: {target['verdict']}{one_class}"


def show_comparison(console: Console, reports: Mapping[str, Report]) -> None:
    def epsilon(report: Report) -> str:
        return wording.epsilon_text(report["privacy"]["epsilon"]) if report["privacy"] else "none"

    def delta(report: Report) -> str:
        return wording.delta_text(report["privacy"]["delta"]) if report["privacy"] else "none"

    runs = list(reports.values())
    rows = [
        ["Method", *(title_of(run["method"]) for run in runs)],
        ["Data", *(run["data"]["name"] for run in runs)],
        ["Test rows", *(f"{run['data']['test_rows']:,}" for run in runs)],
        ["Positive label", *(run["positive_label"] for run in runs)],
        ["ε (lower is more private)", *map(epsilon, runs)],
        ["δ", *map(delta, runs)],
    ]
    if any(limits := [(run["privacy"] or {}).get("colluding_sites") for run in runs]):
        rows.append(["Most colluding sites that ε allows", *(str(one or "any") for one in limits)])
    if any(run.get("fair_target") for run in runs):
        rows.append(["Fairness target", *map(_target_in_brief, runs)])
    rows.append(["AUC", *(figure(scores.value(run, "auc")) for run in runs)])
    for name, metric in METRICS.items():
        # A run of adapt may have no groups.
        found = (run | {"fairness": run["fairness"] or dict.fromkeys(METRICS)} for run in runs)
        values = (figure(wording.metric_value(run, name), metric.digits) for run in found)
        rows.append([metric.title, *values])
        if name == "accuracy" and any("source_only_accuracy" in run for run in runs):
            plain_ones = (figure(run.get("source_only_accuracy")) for run in runs)
            rows.append(["Source-only accuracy", *plain_ones])
    console.print(table(["", *reports], rows))
    note = (
        "Higher AUC and accuracy are better; for the rest, lower. Runs on the same rows add up "
        "their ε, and one without ε leaves no guarantee. Show a run alone for its intervals and "
        "for what ε does not cover."
    )
    console.print(plain(note, "dim"))
    if any(run["encryption"] for run in runs):
        _compare_encryption(console, reports)


def _compare_encryption(console: Console, reports: Mapping[str, Report]) -> None:
    sections = [report["encryption"] for report in reports.values()]
    facts = [wording.encryption_facts(section) if section else {} for section in sections]
    rows = [[title, *(own.get(title, "none") for own in facts)] for title in max(facts, key=len)]
    heading(console, "Encryption")
    console.print(table(["", *reports], rows))
    for sentence in dict.fromkeys(section["threat_model"] for section in sections if section):
        console.print(plain(sentence, "dim"))
