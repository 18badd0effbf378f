"""An audit's findings in words and in the terminal."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel
from rich.console import Console

from secure_dbfed.reporting.terminal import heading, plain, show_bullets, table
from secure_dbfed.reporting.wording import colluders_text, epsilon_text
from secure_dbfed.storage import read_document

Attack = Literal["group-inference", "reconstruction", "membership", "canary"]
View = Literal["coordinator", "participant", "colluding"]
Scenario = Literal["as-trained", "single-batch"]
Verdict = Literal["leak", "inconclusive", "no-leak-found"]  # the gravest first
Finding = Mapping[str, Any]

VIEWS: tuple[str, ...] = get_args(View)
SCENARIOS: tuple[str, ...] = get_args(Scenario)
TITLES = {
    "group-inference": "Sensitive-group inference",
    "reconstruction": "Reconstruction",
    "known-row": "Membership in a single batch",
    "membership": "Membership in the final model",
    "canary": "Canaries in the DP step",
}
_IN_BOTH_SCENARIOS = ("group-inference", "reconstruction")
NO_PROOF = (
    "“No leak found” means that this attack failed here and worked without the defences. "
    "It is no proof of privacy: a stronger attack may succeed."
)
LIMITS = (
    NO_PROOF,
    "A leak is a signal that chance does not explain, however small. Under DP it need not "
    "contradict ε, which hides one record and not a client's mix of groups, and which counts on "
    "nobody knowing which rows a batch holds. Only the canaries test ε itself.",
    "The audit is passive. A coordinator or a client that tampers with the model is outside it.",
    "It attacks one client's updates, a round at a time. It does not attack the counts that "
    "DBFed and FairFed also send, which are exact without DP.",
    "The canaries run on one linear layer, so they do not test how other layers are clipped.",
    "Its figures come from the training rows, and ε does not cover them.",
)


class _StoredFinding(BaseModel):
    attack: Attack
    view: View
    scenario: Scenario
    round: int | None = None
    verdict: Verdict


class _StoredAudit(BaseModel):
    format_version: int = 1
    findings: list[_StoredFinding]


def read_verdicts(path: Path) -> list[dict[str, Any]]:
    """The verdicts of an audit.json without its scores. A run that was not audited has none."""
    if not path.exists():
        return []
    stored = read_document(path, _StoredAudit, "Run `secure-dbfed attack` again, or delete it.")
    return [finding.model_dump() for finding in stored.findings]


def verdict_text(verdict: str) -> str:
    return verdict.replace("-", " ")


def score_text(score: float | None) -> str:
    return "n/a" if score is None else f"{score:.{1 if abs(score) >= 10 else 3}f}"


def section_of(finding: Finding) -> str:
    """A key of TITLES."""
    in_batch = (finding["attack"], finding["scenario"]) == ("membership", "single-batch")
    return "known-row" if in_batch else str(finding["attack"])


def in_section(findings: Iterable[Finding], section: str) -> list[Finding]:
    return [finding for finding in findings if section_of(finding) == section]


def summary(findings: Sequence[Finding]) -> str:
    """The gravest verdict, and how many of the findings have it."""
    counts = Counter(finding["verdict"] for finding in findings)
    gravest = next((verdict for verdict in get_args(Verdict) if counts[verdict]), None)
    if gravest is None:
        return "not tested"
    share = f" ({counts[gravest]} of {len(findings)})" if len(counts) > 1 else ""
    return verdict_text(gravest) + share


def overview(findings: Sequence[Finding]) -> tuple[list[str], list[list[str]]]:
    """A header and rows: each attack and scenario by view, over the first and the last round."""
    rows = []
    for section, title in TITLES.items():
        for scenario in SCENARIOS:
            if own := [f for f in in_section(findings, section) if f["scenario"] == scenario]:
                views = ([f for f in own if f["view"] == view] for view in VIEWS)
                name = f"{title}, {scenario}" if section in _IN_BOTH_SCENARIOS else title
                rows.append([name, *(summary(seen) if seen else "" for seen in views)])
    return ["", *(view.capitalize() for view in VIEWS)], rows


def details(findings: Sequence[Finding]) -> tuple[list[str], list[list[str]], int]:
    """A header and rows for the findings of one attack, and how many columns are words."""

    def scores(finding: Finding) -> list[str]:
        return [score_text(finding[name]) for name in ("score", "null_score", "control_score")]

    first, figures = findings[0], ["Score", "Null", "Control"]
    if first["attack"] == "canary":
        claimed = first["claimed_epsilon"]
        row = [verdict_text(first["verdict"]), epsilon_text(claimed) if claimed else "none"]
        return ["Verdict", "Claimed ε", "Bound at 95%", *figures[1:]], [row + scores(first)], 1
    if section_of(first) == "membership":
        rows = [
            [
                group.get("name", "All rows"),
                verdict_text(group["verdict"]),
                *scores(group),
                score_text(group.get("true_positive_rate")),
            ]
            for group in (first, *first.get("groups", ()))
        ]
        return ["Group", "Verdict", *figures, "TPR at 1% FPR"], rows, 2

    def beside(finding: Finding) -> str:
        if finding["attack"] == "group-inference":
            return score_text(finding.get("plain_head_score"))
        if finding["attack"] == "membership":
            return score_text(finding.get("true_positive_rate"))
        rank = finding.get("lineup_rank")
        return "n/a" if rank is None else f"{rank:.0f}/{finding['lineup_size']}"

    rows = [
        [
            f["scenario"],
            str(f["round"] or ""),
            f["view"],
            verdict_text(f["verdict"]),
            *scores(f),
            beside(f),
        ]
        for f in findings
    ]
    last = {"group-inference": "Plain", "membership": "TPR"}.get(first["attack"], "Rank")
    return ["Scenario", "Round", "View", "Verdict", *figures, last], rows, 4


def reasons(findings: Iterable[Finding]) -> list[str]:
    given = (f for finding in findings for f in (finding, *finding.get("groups", ())))
    texts = (
        f"{verdict_text(f['verdict']).capitalize()}: {f['reason']}" for f in given if f["reason"]
    )
    return list(dict.fromkeys(texts))


def setting(audit: Mapping[str, Any]) -> str:
    privacy = f"ε = {epsilon_text(audit['epsilon'])}" if audit["epsilon"] else "no DP"
    privacy += colluders_text(audit)
    return (
        f"Audit of {audit['client']}: {privacy}, "
        f"{'encrypted' if audit['encrypted'] else 'not encrypted'}, "
        f"single batch of {audit['batch_size']}"
    )


def legend(audit: Mapping[str, Any]) -> str:
    return (
        "Null: the same attack on updates from other rows. Control: the same rows without DP. "
        "Plain: with one head for all groups. Rank: the true row's median place in a line-up. "
        "TPR: the members found when at most 1% of non-members are accused. "
        f"All {len(audit['findings'])} verdicts together are at the {audit['significance']:.0%} "
        "level."
    )


def show_audit(console: Console, audit: Mapping[str, Any]) -> None:
    console.print(plain(setting(audit), "bold"))
    for section, title in TITLES.items():
        findings = in_section(audit["findings"], section)
        heading(console, f"{title}: {findings[0]['measure']}")
        console.print(table(*details(findings)))
        for reason in reasons(findings):
            console.print(plain(reason, "dim"))
    heading(console, "How to read this")
    show_bullets(console, [legend(audit), *audit["limits"]])


def show_verdicts(console: Console, audits: Mapping[str, Sequence[Finding]]) -> None:
    """Below one run's report, or below several side by side."""
    if not any(audits.values()):
        return
    heading(console, "Leakage audit")
    if len(audits) == 1:
        console.print(table(*overview(*audits.values()), left=4))
    else:
        rows = [
            [title, *(summary(in_section(findings, section)) for findings in audits.values())]
            for section, title in TITLES.items()
        ]
        console.print(table(["", *audits], rows))
    console.print(plain(f"Each cell gives its gravest verdict. {NO_PROOF}", "dim"))
