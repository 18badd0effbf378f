"""An audit in the terminal: the summary first, and then the details."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console

from secure_dbfed.report.audit import findings as words
from secure_dbfed.report.audit.findings import Finding
from secure_dbfed.report.audit.summary import severity_text
from secure_dbfed.report.terminal import heading, plain, show_bullets, table


def show_audit(console: Console, audit: Mapping[str, Any]) -> None:
    console.print(plain(words.setting(audit), "bold"))
    console.print(plain(words.coverage(audit)))
    for entry in audit["summary"]:
        heading(console, f"{entry['what']} {severity_text(entry['severity'])}.")
        lines = [f"To whom: {entry['who']}.", entry["how_much"]]
        lines += [f"Worst at: {entry['client']}"] if entry["client"] else []
        lines += [f"Remedy: {entry['remedy']}"] if entry["remedy"] else []
        show_bullets(console, lines if entry["remedy"] else [entry["how_much"]])
    console.print()
    console.rule("Details")
    for title, findings in words.tables(audit):
        heading(console, f"{title}: {findings[0]['measure']}")
        if any(finding["score"] is not None for finding in words.counted(findings)):
            console.print(table(*words.details(findings)))
        for reason in words.reasons(findings):
            console.print(plain(reason, "dim"))
    heading(console, "How to read this")
    show_bullets(console, [words.TERMS, words.legend(audit), *audit["limits"]])


def show_verdicts(console: Console, audits: Mapping[str, Sequence[Finding]]) -> None:
    """Below one run's report, or below several side by side."""
    if not any(audits.values()):
        return
    heading(console, "Leakage audit")
    if len(audits) == 1:
        console.print(table(*words.overview(*audits.values()), left=4))
    else:
        each = [[f for f in findings if not f["same_as"]] for findings in audits.values()]
        rows = [
            [title, *(words.gravest(words.in_section(findings, section)) for findings in each)]
            for section, title in words.TITLES.items()
        ]
        console.print(table(["", *audits], rows))
    console.print(plain(f"Each cell gives its gravest verdict. {words.NO_PROOF}", "dim"))
