"""What an audit found, for a reader who must decide: what leaks, to whom, how much, and the remedy.

It quotes no record, no count of people and no figure for a group, so it may be shared.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from secure_dbfed.report.audit.findings import Finding, Severity, counted, read_audit, section_of

SEVERITIES = get_args(Severity)
FAILS_HERE = "The attack fails here, and it works without the defences."
_WHO = {
    "coordinator": "the coordinator",
    "participant": "any other site",
    "colluding": "the coordinator together with a site",
}
_WHO_OF_SEVERAL = {  # where shared noise withstands several sites, and so many attack together
    "participant": "any {} other sites together",
    "colluding": "the coordinator together with {} sites",
}
_TIMES_CHANCE, _CLEAR_RANKING = 5, 0.7  # of true positives and of the AUC, for a high severity
_CLEAR_LIKENESS = 0.2  # how much better than on strangers a reconstruction scores, likewise

Audit = Mapping[str, Any]


@dataclass(frozen=True)
class _Topic:
    what: str
    holds: Callable[[Finding], bool]
    is_grave: Callable[[Finding], bool]
    how_much: Callable[[Finding], str]
    remedy: Callable[[Audit, bool], str]  # the latter says whether the sites' sum leaks too
    who: str | None = None
    tells_each: bool = False  # of its leaks, and not only the worst


def summary_of(audit: Audit) -> list[dict[str, Any]]:
    entries = (_entry(topic, own, audit) for topic, own in _by_topic(audit["findings"]))
    return sorted(entries, key=lambda entry: SEVERITIES.index(entry["severity"]))


def graded(findings: Sequence[Finding], summary: Sequence[Mapping[str, Any]]) -> list[Finding]:
    """Each finding with the severity that the audit's summary gives its question."""
    stated = {entry["what"]: entry["severity"] for entry in summary}
    each = (next((t.what for t in _TOPICS if t.holds(one)), "") for one in findings)
    return [{**one, "severity": stated.get(w)} for one, w in zip(findings, each, strict=True)]


def read_graded(path: Path) -> list[Finding]:
    return graded(*read_audit(path))


def severities(findings: Sequence[Finding]) -> dict[str, str]:
    """By question, of `graded` findings. A leak that an earlier audit did not grade is serious."""
    found = {}
    for topic, own in _by_topic(findings):
        if leak := next((one for one in own if one["verdict"] == "leak"), None):
            found[topic.what] = "low" if leak.get("severity") == "low" else "high"
        else:
            found[topic.what] = "untested" if _is_untested(own) else "none-found"
    return found


def _by_topic(findings: Sequence[Finding]) -> list[tuple[_Topic, list[Finding]]]:
    applying = [one for one in findings if one["verdict"] != "not-applicable"]
    return [(topic, own) for topic in _TOPICS if (own := [*filter(topic.holds, applying)])]


def _is_untested(with_copies: Sequence[Finding]) -> bool:
    findings = counted(with_copies) or with_copies
    return 2 * sum(one["verdict"] == "inconclusive" for one in findings) >= len(findings)


def _parties(audit: Audit) -> dict[str, str]:
    colluders = audit.get("colluding_sites") or 1
    several = {view: text.format(colluders) for view, text in _WHO_OF_SEVERAL.items()}
    return _WHO | several if colluders > 1 else _WHO


def _entry(topic: _Topic, with_copies: Sequence[Finding], audit: Audit) -> dict[str, Any]:
    findings = counted(with_copies) or list(with_copies)
    leaks = [finding for finding in with_copies if finding["verdict"] == "leak"]
    unsure = [finding for finding in findings if finding["verdict"] == "inconclusive"]
    seen_by = {finding["view"] for finding in leaks or with_copies}
    if not audit["encrypted"]:  # whatever a site can read in a sum, the coordinator can too
        seen_by.add("coordinator")
    if seen_by & {"coordinator", "participant"}:
        seen_by.discard("colluding")
    parties = _parties(audit)
    who = topic.who or " and ".join(text for view, text in parties.items() if view in seen_by)
    entry = {"what": topic.what, "who": who, "client": None, "remedy": None}
    if leaks:
        worst = max(leaks, key=lambda leak: (topic.is_grave(leak), *_weight(leak)))
        told = [*map(topic.how_much, leaks if topic.tells_each else [worst])]
        # A sum shows less than one site's update, so each party gets the figures of its own view.
        in_sums = [f for f in counted(leaks) if f["view"] == "participant" != worst["view"]]
        if in_sums and not topic.who:
            other = topic.how_much(max(in_sums, key=_weight))
            first, *rest = re.split(r"(?<=\.) ", other)
            other = " ".join([first, *(sentence for sentence in rest if sentence not in told[0])])
            told = [
                f"For {parties[worst['view']]}: {told[0]}",
                f"For {parties['participant']}, from the sum: {other}",
            ]
        return entry | {
            "severity": "high" if topic.is_grave(worst) else "low",
            # To name the site would tell every reader that it has a very small group.
            "client": None if worst.get("exposes_small_group") else worst["client"],
            "how_much": " ".join(told),
            "remedy": topic.remedy(audit, "participant" in seen_by),
        }
    tally = f"{len(unsure)} of its {len(findings)} findings are inconclusive."
    if _is_untested(with_copies):
        how_much = f"{unsure[0]['reason']} {tally}" if len(findings) > 1 else unsure[0]["reason"]
        if refusal := next((one["reason"] for one in findings if one.get("refused")), None):
            how_much = f"{refusal} What a site that colludes could add is not shown."
        return entry | {"severity": "untested", "how_much": how_much}
    return entry | {
        "severity": "none-found",
        "how_much": f"{FAILS_HERE} {tally}" if unsure else FAILS_HERE,
    }


def _weight(leak: Finding) -> tuple[bool, float]:
    """What an outsider learns comes first."""
    return not leak.get("informed"), _margin(leak)


def _margin(finding: Finding) -> float:
    chance = 0.5 if finding["measure"] == "AUC" else finding["null_score"] or 0
    return float((finding["score"] or 0) - chance)


def _most_exposed(finding: Finding) -> Finding:
    """One group can be exposed where the rows as a whole are not."""
    groups = [group for group in finding.get("groups", ()) if group["verdict"] == "leak"]
    return max([finding, *groups], key=lambda part: part["true_positive_rate"])


def _singles_out(finding: Finding) -> bool:
    part = _most_exposed(finding)
    many = part["true_positive_rate"] >= _TIMES_CHANCE * part["false_positive_rate"]
    return bool(many or part["score"] >= _CLEAR_RANKING)


def _members_found(finding: Finding) -> str:
    """Each figure stands beside what guessing gives and what ε allows, in its own measure."""

    def allowed(bound: float | None, unit: str) -> str:
        is_telling = bound is not None and bound < 0.99
        return f" and ε allows at most {math.ceil(1000 * (bound or 0)) / 10:g}{unit}" * is_telling

    found, accused = (100 * finding[f"{kind}_positive_rate"] for kind in ("true", "false"))
    return (
        "Given the records of one person who took part and one who did not, an attacker tells "
        f"which is which {finding['score']:.0%} of the time, where guessing gives 50%"
        f"{allowed(finding.get('score_bound'), '%')}. While wrongly naming {accused:.2g} of 100 "
        f"others, it picks out {found:.1f} of 100 people who took part, where guessing gives "
        f"{accused:.2g}{allowed(finding.get('true_positive_bound'), '')}."
        + " At least one group is more exposed than that."
        * (_most_exposed(finding) is not finding)
    )


def _mix_found(finding: Finding) -> str:
    text = (
        f"The guessed mix matches the true one to {finding['score']:.0%}, against "
        f"{finding['null_score']:.0%} for a guess from other data."
    )
    if finding.get("informed"):
        text += " That takes an attacker who holds all else of every row."
    if finding.get("exposes_small_group"):
        text += " The counts are exact, so they can show a very small group."
    else:
        text += " A mix says little about one person, unless nearly all at the site share a group."
    return text


def _records_found(finding: Finding) -> str:
    if finding["score"] is None:
        return str(finding["reason"])
    if finding.get("recovered_share"):
        return f"{finding['recovered_share']:.0%} of a batch of {finding['rows']} comes out whole."
    score, null = finding["score"], finding["null_score"]
    text = f"The rebuilt records score {score:.2f} in {finding['measure']}, against {null:.2f}."
    if finding["measure"].startswith("share of"):
        text = (
            f"The rebuilt records have {score:.0%} of their values right, against {null:.0%} "
            "when they are held against other people."
        )
    if finding.get("informed"):
        text += " That takes an attacker who holds every other record behind the update."
    return text


def _rebuilds_records(finding: Finding) -> bool:
    is_clear = _margin(finding) >= _CLEAR_LIKENESS * abs(finding["null_score"])
    return is_clear and not finding.get("informed")


def _batch_found(finding: Finding) -> str:
    if finding["attack"] == "membership":
        told = f"A known record is told from a stranger's {finding['score']:.0%} of the time"
        told += ", where guessing gives 50%."
    else:
        told = (_records_found if finding["attack"] == "reconstruction" else _mix_found)(finding)
    return f"{told} This is a worst case, and not what the run sent."


def _more_privacy(audit: Audit, sum_leaks: bool = False) -> str:
    if audit["epsilon"] is None:
        return "Train with --dp-epsilon. A value of 1 gives strong protection."
    return "Lower --dp-epsilon, if even this much is unacceptable."


def _encryption(audit: Audit, sum_leaks: bool) -> str:
    if audit["encrypted"]:
        return ""
    if sum_leaks:
        return " --encrypt would hide it from the coordinator, but not from the other sites."
    return " Add --encrypt, so that only the sites' sum can be read."


def _hide_updates(audit: Audit, sum_leaks: bool) -> str:
    return _more_privacy(audit) + _encryption(audit, sum_leaks)


def _hide_mix(audit: Audit, sum_leaks: bool) -> str:
    text = "--dp-epsilon hides each person, but not a site's mix." + _encryption(audit, sum_leaks)
    return text + " More sites in the sum blur it." * (sum_leaks or audit["encrypted"])


def _stop_tampering(audit: Audit, sum_leaks: bool) -> str:
    if audit["encrypted"]:
        return f"A site that colludes can help to forge a sum. {_more_privacy(audit)}"
    return f"Add --encrypt, under which the sites refuse a forged sum. {_more_privacy(audit)}"


def _of(*sections: str, scenario: str = "as-trained") -> Callable[[Finding], bool]:
    return lambda finding: section_of(finding) in sections and finding["scenario"] == scenario


_TOPICS = (
    _Topic(
        "Do a site's updates show that a known person is in its data?",
        _of("membership-over-rounds"),
        _singles_out,
        _members_found,
        _hide_updates,
    ),
    _Topic(
        "Can people's records be rebuilt from a site's updates?",
        _of("reconstruction"),
        _rebuilds_records,
        _records_found,
        _hide_updates,
    ),
    _Topic(
        "Does the final model show that a known person was trained on?",
        _of("membership"),
        _singles_out,
        _members_found,
        _more_privacy,
        "anyone who has the model",
    ),
    _Topic(
        "Do a site's messages show its mix of sensitive groups?",
        _of("group-inference", "group-mix-over-rounds", "group-counts"),
        lambda finding: bool(finding.get("exposes_small_group")),
        _mix_found,
        _hide_mix,
    ),
    _Topic(
        "Can people's records be read by tampering with the model?",
        _of("trap-weights", scenario="single-batch"),
        lambda finding: finding["score"] is None or finding["recovered_share"] > 0.01,
        _records_found,
        _stop_tampering,
    ),
    _Topic(
        "Would an update from one very small batch show records or their groups?",
        _of("reconstruction", "group-inference", "known-row", scenario="single-batch"),
        lambda finding: False,
        _batch_found,
        _hide_updates,
    ),
    _Topic(
        "Does a fault in the clipping or the noise let out more than ε allows?",
        _of("canary", "layer-canary"),
        lambda finding: True,
        lambda finding: str(finding["reason"]),
        lambda *_: "Do not rely on this run's ε, and report the fault.",
    ),
    _Topic(
        "Does the run folder show anything of a person that ε does not cover?",
        _of("pipeline"),
        lambda finding: not finding.get("declared"),
        lambda finding: str(finding["reason"]),
        lambda *_: (
            "Read what the report lists as not covered before you hand the folder on. Train again "
            "with this release and without --exact-test-counts. If the leak stays, report it."
        ),
        "anyone who has the run folder",
        tells_each=True,
    ),
)
