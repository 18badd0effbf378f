"""An audit's findings: how they are stored, counted and laid out in tables."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict

from secure_dbfed.migrations.audits import AUDIT
from secure_dbfed.report.blocks import Cell, Table, word_columns
from secure_dbfed.report.wording import epsilon_text
from secure_dbfed.storage import Document, read_document

Attack = Literal[
    "group-inference",
    "group-mix-over-rounds",
    "group-counts",
    "reconstruction",
    "membership",
    "membership-over-rounds",
    "trap-weights",
    "canary",
    "layer-canary",
    "pipeline",
]
View = Literal["coordinator", "participant", "colluding"]
Scenario = Literal["as-trained", "single-batch"]
Verdict = Literal["leak", "inconclusive", "no-leak-found", "not-applicable"]  # the gravest first
Severity = Literal["high", "low", "untested", "none-found"]  # likewise
Finding = Mapping[str, Any]

FORMAT_VERSION = 3
VIEWS: tuple[str, ...] = get_args(View)
SCENARIOS: tuple[str, ...] = get_args(Scenario)
TITLES = {
    "membership-over-rounds": "Membership over all rounds",
    "membership": "Membership in the final model",
    "known-row": "Membership in a single batch",
    "reconstruction": "Reconstruction",
    "group-inference": "Sensitive-group inference",
    "group-mix-over-rounds": "Mix of groups over all rounds",
    "group-counts": "Mix of groups from counts",
    "trap-weights": "Trap weights",
    "canary": "Canaries in the DP step",
    "layer-canary": "Canaries in each layer",
    "pipeline": "The pipeline on neighbouring files",
}
_IN_BOTH_SCENARIOS = ("group-inference", "reconstruction")
_BY_ROUND = (*_IN_BOTH_SCENARIOS, "known-row")
_MOST_SITES_SHOWN = 10
NO_PROOF = (
    "“No leak found” means that this attack failed here and worked without the defences. "
    "It is no proof of privacy: a stronger attack may succeed."
)
LIMITS = (
    NO_PROOF,
    "A leak is a signal that chance does not explain, however small. Under DP it need not "
    "contradict ε, which bounds what is learnt of one record and does not hide a site's mix of "
    "groups. Only the canaries and the neighbouring files test the promise of ε itself.",
    "The only tampering that it tries is trap weights. It does not try a site that poisons the "
    "model. It tells exact counts and test figures from noised ones, but does not measure their "
    "noise.",
    "Its figures come from the training rows, and ε does not cover them.",
)


class Judged(BaseModel):
    """All of a finding that may be shared. Its other fields are dropped."""

    attack: Attack
    view: View
    scenario: Scenario
    round: int | None = None
    verdict: Verdict
    client: str | None = None
    same_as: View | None = None


class Graded(BaseModel):
    """An entry of the summary, without its figures."""

    what: str
    severity: Severity


class _StoredAudit(Document):
    model_config = ConfigDict(extra="ignore")
    upgrades = AUDIT

    format_version: int = FORMAT_VERSION
    findings: list[Judged]
    summary: Sequence[Graded] = ()  # the first version had none


def read_audit(path: Path) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The verdicts and severities of an audit.json. A run that was not audited has none."""
    if not path.exists():
        return [], []
    stored = read_document(path, _StoredAudit, "Run `secure-dbfed attack` again, or delete it.")
    content = stored.model_dump(mode="json")
    return content["findings"], content["summary"]


def counted(findings: Iterable[Finding]) -> list[Finding]:
    """Each finding once, without those that cannot apply."""
    return [f for f in findings if not f["same_as"] and f["verdict"] != "not-applicable"]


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


def gravest(findings: Sequence[Finding]) -> Cell:
    """The gravest verdict, and how many of the findings have it."""
    counts = Counter(finding["verdict"] for finding in findings)
    worst = next((verdict for verdict in get_args(Verdict) if counts[verdict]), None)
    if worst is None:
        return Cell("not tested")
    share = f" ({counts[worst]} of {len(findings)})" if len(counts) > 1 else ""
    if worst == "leak" and all(finding.get("severity") == "low" for finding in findings):
        return Cell(worst + share, tone="caution")
    return _verdict_cell(worst, share)


def _verdict_cell(verdict: str, more: str = "") -> Cell:
    return Cell(verdict_text(verdict) + more, tone="bad" if verdict == "leak" else None)


def overview(findings: Sequence[Finding]) -> Table:
    """Each attack and scenario by view, over all sites and rounds."""
    rows: list[list[str | Cell]] = []
    shown = [view for view in VIEWS if any(finding["view"] == view for finding in findings)]
    for section, title in TITLES.items():
        for scenario in SCENARIOS:
            if own := [f for f in in_section(findings, section) if f["scenario"] == scenario]:
                views = ([f for f in own if f["view"] == view] for view in shown)
                name = f"{title}, {scenario}" if section in _IN_BOTH_SCENARIOS else title
                rows.append([name, *(gravest(seen) if seen else "" for seen in views)])
    return Table(word_columns("", *(view.capitalize() for view in shown)), rows)


def tally(findings: Sequence[Finding]) -> str:
    counts = Counter(finding["verdict"] for finding in counted(findings))
    each = (f"{counts[one]} {verdict_text(one)}" for one in get_args(Verdict) if counts[one])
    return f"{counts.total()} findings: {', '.join(each)}."


def tables(every: Sequence[Finding]) -> Iterator[tuple[str, list[Finding]]]:
    """A title and the findings of each table. Of many sites, those with leaks are shown first."""
    for section, title in TITLES.items():
        findings = counted(in_section(every, section))
        leaking = [finding["client"] for finding in findings if finding["verdict"] == "leak"]
        sites = [*dict.fromkeys([*leaking, *(finding["client"] for finding in findings)])]
        shown = sites[:_MOST_SITES_SHOWN]
        if section in _BY_ROUND or (section == "membership" and sites != [None]):
            for site in shown:
                yield f"{title} at {site}", [f for f in findings if f["client"] == site]
        elif findings:
            note = f", at {len(shown)} of {len(sites)} sites" * (shown != sites)
            yield title + note, [f for f in findings if f["client"] in shown]


def details(findings: Sequence[Finding]) -> Table:
    """Of the findings of one attack."""

    def scores(finding: Finding) -> list[str]:
        return [score_text(finding[name]) for name in ("score", "null_score", "control_score")]

    first, figures = findings[0], ["Score", "Null", "Control"]
    if first["attack"] == "canary":
        claimed = first["claimed_epsilon"]
        row = _verdict_cell(first["verdict"]), epsilon_text(claimed) if claimed else "none"
        return Table(
            ["Verdict", "Claimed ε", "Bound at 95%", *figures[1:]], [[*row, *scores(first)]]
        )
    if section_of(first) == "membership":
        rows: list[list[str | Cell]] = [
            [
                group.get("name", "All rows"),
                _verdict_cell(group["verdict"]),
                *scores(group),
                score_text(group.get("true_positive_rate")),
            ]
            for group in (first, *first.get("groups", ()))
        ]
        return Table([*word_columns("Group", "Verdict"), *figures, "TPR at 1% FPR"], rows)

    def beside(finding: Finding) -> list[str]:
        if first["attack"] == "reconstruction":
            rank = finding.get("lineup_rank")
            return ["n/a" if rank is None else f"{rank:.0f}/{finding['lineup_size']}"]
        return [score_text(finding.get(field)) for field in more.values()]

    more = {
        "reconstruction": {"Rank": "lineup_rank"},
        "group-inference": {"Plain": "plain_head_score"},
        "membership": {"TPR": "true_positive_rate"},
        "membership-over-rounds": {"TPR": "true_positive_rate"},
        "trap-weights": {"Whole": "recovered_share"},
    }.get(first["attack"], {})
    by_round = section_of(first) in _BY_ROUND
    where = {"Scenario": "scenario", "Round": "round"} if by_round else {"Site": "client"}
    where = {"Check": "check"} if "check" in first else where | {"View": "view"}
    rows = [
        [
            *(str(f[field] or "") for field in where.values()),
            _verdict_cell(f["verdict"], " *" * f.get("informed", False)),
            *scores(f),
            *beside(f),
        ]
        for f in findings
    ]
    return Table([*word_columns(*where, "Verdict"), *figures, *more], rows)


def reasons(findings: Sequence[Finding]) -> list[str]:
    """Each once, with the attacks of which it is said."""
    attacks: dict[str, dict[str, None]] = {}
    for finding in findings:
        for part in (finding, *finding.get("groups", ())):
            if part["reason"]:
                text = f"{verdict_text(part['verdict']).capitalize()}: {part['reason']}"
                attacks.setdefault(text, {})[TITLES[section_of(finding)]] = None
    return [f"{text} ({'; '.join(titles)})" for text, titles in attacks.items()]
