"""An audit as blocks: its own report, and its verdicts within a run's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from secure_dbfed.parts import Part, Shared, only_shared
from secure_dbfed.report.audit import findings as words
from secure_dbfed.report.audit.findings import TITLES, Finding
from secure_dbfed.report.audit.summary import FAILS_HERE, SEVERITIES, graded, severities
from secure_dbfed.report.blocks import (
    Block,
    Blocks,
    Bullets,
    Callout,
    Cell,
    Heading,
    Note,
    Table,
    Text,
    Tone,
    Verdict,
    word_columns,
)
from secure_dbfed.report.wording import colluders_text, epsilon_text

_SEVERITIES: dict[str, tuple[Tone, str]] = {
    "high": ("bad", "Yes, and it is serious"),
    "low": ("caution", "Yes, but it is less serious"),
    "untested": ("neutral", "Not shown either way"),
    "none-found": ("good", "No leak found"),
}
_HEADLINES = {
    "high": "Leaks found, and at least one is serious",
    "low": "Leaks found, but less serious ones",
    "untested": "No leak found, but some attacks were inconclusive",
    "none-found": "No leak found",
}
_NOT_AUDITED = Verdict(
    "Audit",
    "neutral",
    "Not audited",
    "To attack this run and add the verdict here, run: secure-dbfed attack RUN, where RUN is its "
    "folder. That needs the data that it was trained on.",
)
_ELSEWHERE = Verdict(
    "Audit",
    "neutral",
    "Ask the data's owner for it",
    "An audit reads exact rows, so a private run's card does not say whether there was one. The "
    "owner runs secure-dbfed attack RUN, where RUN is this run's folder, and can then give you "
    "audit-shareable.html from its private folder.",
)
_TERMS = (
    "The coordinator is the server that adds up the sites' updates, and an update is the change to "
    "the model that a site sends in a round. Differential privacy (DP) adds noise to it, and ε "
    "says how much one person can still show through: lower is more private. A canary is a record "
    "that is made to test that promise."
)


class _Entry(Part):
    what: Shared[str]
    severity: Shared[str]
    who: Shared[str]
    client: Shared[str | None]
    how_much: Shared[str]
    remedy: Shared[str | None]


class _Audit(Part):
    """What the summary is drawn from. Of each finding, that is its verdict alone."""

    summary: Shared[list[_Entry]]
    client: Shared[str]
    clients: Shared[list[str]]
    clients_in_depth: Shared[list[str]]
    epsilon: Shared[float | None]
    colluding_sites: Shared[int | None] = None
    federated: Shared[bool]
    encrypted: Shared[bool]
    masked: Shared[bool]
    findings: Shared[list[words.Judged]]
    limits: Shared[list[str]]


def describe_audit(content: Mapping[str, Any], records: Iterable[Block] = ()) -> Blocks:
    """Every score, also those of small groups. They are not for a page that is shared."""
    audit = only_shared(_Audit.model_validate(content))
    yield from _summary(audit)
    yield from _details(content)
    yield from records
    yield from _limits(audit)


def shareable_audit(content: Mapping[str, Any]) -> Blocks:
    """It holds no record and no figure for a group."""
    audit = only_shared(_Audit.model_validate(content))
    findings = graded([f.model_dump() for f in audit.findings if not f.same_as], content["summary"])
    yield from _summary(audit)
    yield Heading("Verdicts")
    yield words.overview(findings)
    yield Note("Each cell gives its gravest verdict over all sites and rounds.")
    yield from _limits(audit)


def _summary(audit: _Audit) -> Blocks:
    findings = [finding.model_dump() for finding in audit.findings]
    privacy = f"ε = {epsilon_text(audit.epsilon)}" if audit.epsilon else "no DP"
    privacy += colluders_text(audit.colluding_sites)
    whose = f"{len(audit.clients)} sites" if len(audit.clients) > 1 else audit.client
    yield Heading(f"Audit of {whose}: {privacy}, {'not ' * (not audit.encrypted)}encrypted", 1)
    worst = audit.summary[0].severity if audit.summary else "untested"
    extent = f"{words.tally(findings)} {_coverage(audit, findings)}"
    yield Verdict("Summary", _SEVERITIES[worst][0], _HEADLINES[worst], extent)
    unharmed = []
    for entry in audit.summary:
        tone, answer = _SEVERITIES[entry.severity]
        lines = [entry.how_much]
        if entry.remedy:
            site = [f"Worst at: {entry.client}"] if entry.client else []
            lines = [f"To whom: {entry.who}.", *lines, *site, f"Remedy: {entry.remedy}"]
        if entry.severity == "none-found":
            unharmed.append(entry.what + entry.how_much.removeprefix(FAILS_HERE))
        else:
            yield Callout(tone, f"{entry.what} {answer}.", lines)
    if unharmed:
        title = "No leak found: these attacks fail here, and work without the defences."
        yield Callout("good", title, unharmed)


def _limits(audit: _Audit) -> Blocks:
    together = (
        "Masks hide each update, so even together they see only the sum of the other sites."
        if audit.masked
        else "Together they can read one site's update."
    )
    if (colluders := audit.colluding_sites or 1) > 1:
        together += (
            f" Both views are of {colluders} sites that collude, as the shared noise allows."
        )
    yield Heading("Limits")
    yield Bullets(audit.limits)
    yield Note(
        f"{_TERMS} A participant, which is any other site, sees the sum of the updates, and may "
        f"collude with the coordinator. {together} A party that sees the same as another is listed "
        "once."
    )


def _coverage(audit: _Audit, findings: Sequence[Finding]) -> str:
    sites, in_depth = len(audit.clients), len(audit.clients_in_depth)
    if not audit.federated:
        return "This run sends no updates, so only its model and any DP step were attacked."
    text = (
        f"The audit repeated the training of {'one site' if sites == 1 else 'every site'}, and "
        "attacked messages like those that were sent."
    )
    over_rounds = words.in_section(findings, "membership-over-rounds")
    if sites > 1 and any(
        (f["client"], f["verdict"]) == (audit.client, "leak") for f in over_rounds
    ):
        text += f" {audit.client} is the most exposed."
    if in_depth < sites:
        text += (
            f" The slower attacks covered {in_depth} of the {sites} sites. A longer --time-budget "
            "covers more."
        )
    return text


def _details(audit: Mapping[str, Any]) -> Blocks:
    yield Heading("Details")
    for title, findings in words.tables(audit["findings"]):
        if any(finding["score"] is not None for finding in findings):
            yield Heading(f"{title}: {findings[0]['measure']}", 3)
            yield words.details(findings)
    if reasons := words.reasons(audit["findings"]):
        yield Heading("Reasons", 3)
        yield Bullets(reasons)
    yield Heading("How to read the tables", 3)
    yield Text(
        "Null: the same attack on updates from other rows. Control: the same rows without DP. "
        "For a placement it is a split by position, and for files the private folder. "
        "Plain: with one head for all groups. Rank: the true row's median place in a line-up. "
        "TPR: the members found when 1% of non-members are accused, or one of them where there "
        "are under a hundred. Whole: the rows recovered "
        "exactly. *: by an informed attacker, who holds every other row, or all but the groups. "
        "On groups, the test is whether the guesses rise and fall with the true mix, which they "
        "can do at a low overlap. "
        f"A single batch has {audit['batch_size']} rows. All verdicts together are at the "
        f"{audit['significance']:.0%} level."
    )


def audit_verdict(verdicts: Sequence[Finding], *, is_private: bool = False) -> Verdict:
    """Of `graded` findings, with the severity that the audit's own page gives."""
    if not verdicts:
        return _ELSEWHERE if is_private else _NOT_AUDITED
    found = severities(verdicts)
    worst = min(found.values(), key=SEVERITIES.index, default="untested")
    told = ("high", "low") if worst in ("high", "low") else ("untested",)
    answers = [f"{what} {_SEVERITIES[s][1]}." for s in told for what in found if found[what] == s]
    last = (
        "audit-shareable.html says who can learn how much, and what would help."
        if "high" in told
        else "A failed attack is no proof of safety: a stronger one may succeed."
    )
    return Verdict("Audit", _SEVERITIES[worst][0], _HEADLINES[worst], " ".join([*answers, last]))


def verdicts_section(verdicts: Sequence[Finding]) -> Blocks:
    if verdicts:
        yield Heading("Leakage audit")
        yield words.overview(verdicts)
        yield Note(
            "Each cell gives its gravest verdict over all sites and rounds. An attack that could "
            f"not be tried is inconclusive. {words.NO_PROOF} Scores and recovered records are left "
            "out here, since they come from private rows. The verdicts too lie outside ε."
        )


def verdicts_compared(audits: Mapping[str, Sequence[Finding]]) -> Blocks:
    if any(audits.values()):
        each = [[f for f in findings if not f["same_as"]] for findings in audits.values()]
        rows: list[list[str | Cell]] = [
            [title, *(words.gravest(words.in_section(findings, section)) for findings in each)]
            for section, title in TITLES.items()
        ]
        yield Heading("Leakage audit")
        yield Table(word_columns("", *audits), rows)
        yield Note(f"Each cell gives its gravest verdict. {words.NO_PROOF}")
