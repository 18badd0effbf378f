"""What someone who signs a model off reads first. No line claims more than was measured."""

from typing import Literal, NamedTuple

from secure_dbfed.fairness.assessment import RARE_SHARE
from secure_dbfed.report import scores, wording
from secure_dbfed.report.audit.findings import (
    TITLES,
    counted,
    is_about_what_was_sent,
    section_of,
)
from secure_dbfed.report.hidden import Hidden
from secure_dbfed.report.totals import across_runs
from secure_dbfed.report.wording import METRICS, Report, delta_text, epsilon_text, figure

Tone = Literal["good", "caution", "bad", "neutral"]


class Verdict(NamedTuple):
    topic: str
    tone: Tone
    headline: str
    detail: str


def of_run(report: Report, audit: Report | None) -> list[Verdict]:
    return [
        of_ranking(report) or _accuracy(report),
        _fairness(report),
        of_privacy(report["privacy"]),
        of_encryption(report),
        of_audit(audit),
    ]


def of_ranking(report: Report) -> Verdict | None:
    """Accuracy says little of a rare outcome, or where a cut-off trades it away on purpose."""
    majority, auc = report["majority_class_accuracy"], scores.value(report, "auc")
    rare = isinstance(majority, Hidden) or majority > 1 - RARE_SHARE
    if auc is None or not (rare or scores.cut_off(report)):
        return None
    if isinstance(auc, Hidden):
        return Verdict("Ranking", "caution", "Too few cases to judge", "Test on more rows.")
    why = "for a rare outcome" if rare else "with a chosen cut-off"
    detail = (
        f"Average precision is {figure(scores.value(report, 'average_precision'))}, and the "
        f"calibration error {figure(scores.value(report, 'calibration_error'))}. Accuracy says "
        f"little {why}: it is {report['accuracy']:.1%}, and the majority class scores "
        f"{majority:.1%}."
    )
    if report.get("one_class") is not None:
        detail += " Nearly everyone gets the same label, so the labels are of little use."
    if not (ends := (report["scores"]["intervals"] or {}).get("auc")):
        return Verdict("Ranking", "caution", f"AUC {auc:.3f}, with no interval", detail)
    found = f"AUC {auc:.3f} ({scores.interval(report, 'auc')})"
    if ends[0] <= 0.5:
        return Verdict("Ranking", "bad", f"{found}: not shown to beat chance", detail)
    tone: Tone = "neutral" if report.get("one_class") is None else "caution"
    return Verdict("Ranking", tone, f"{found}: the scores rank better than chance", detail)


def beats_guessing(report: Report) -> bool:
    """Where a hidden figure leaves it open, the report's own warning tells."""
    accuracy, majority = report["accuracy"], report["majority_class_accuracy"]
    if isinstance(accuracy, Hidden) or isinstance(majority, Hidden):
        doubts = ("no more accurate", "has collapsed")
        return not any(doubt in warning for warning in report["warnings"] for doubt in doubts)
    return bool(accuracy > majority)


def _accuracy(report: Report) -> Verdict:
    accuracy = report["accuracy"]
    detail = f"Always predicting the majority class scores {report['majority_class_accuracy']:.1%}."
    groups = [group for group in report["groups"] if group["rows"]]
    if any(isinstance(group["accuracy"], Hidden) for group in groups):
        detail += " Some groups' accuracy is hidden, and may be lower."
    elif known := [group for group in groups if group["accuracy"] is not None]:
        worst = min(known, key=lambda group: group["accuracy"])
        detail += f" The group served worst is {worst['name']!r}, at {worst['accuracy']:.1%}."
    if accuracy == Hidden():
        return Verdict("Accuracy", "caution", "Too few test rows to show it", detail)
    if not beats_guessing(report):
        return Verdict("Accuracy", "bad", f"{accuracy:.1%}: no better than guessing", detail)
    return Verdict("Accuracy", "neutral", f"{accuracy:.1%} of test rows are right", detail)


def of_target(target: Report) -> Verdict:
    tones: dict[str, Tone] = {"met": "good", "inconclusive": "caution", "missed": "bad"}
    tone = tones[target["verdict"]] if target["one_class"] is None else "bad"
    return Verdict(
        "Fairness", tone, wording.verdict(target), " ".join(wording.target_notes(target))
    )


def _fairness(report: Report) -> Verdict:
    if target := report.get("fair_target"):
        return of_target(target)
    names = [name for name in METRICS if name.endswith("_gap")]
    gaps = "; ".join(f"{METRICS[n].title.lower()} {figure(report['fairness'][n])}" for n in names)
    detail = f"Measured on test rows: {gaps}. A gap of 0 means equal rates."
    return Verdict("Fairness", "caution", "No target was set", detail)


def of_privacy(privacy: Report | None) -> Verdict:
    if privacy is None:
        detail = "The model and the sites' updates can reveal training rows."
        return Verdict("Privacy", "bad", "No differential privacy", detail)
    unit, covers = "a row", "A person with several rows has less protection than that."
    if wording.protects_people(privacy):
        unit, covers = "a person", "It covers all of a person's training rows at one site."
    headline = (
        f"ε = {epsilon_text(privacy['epsilon'])}, δ = {delta_text(privacy['delta'])} for {unit}"
        + wording.colluders_text(privacy)
    )
    covers = " ".join(filter(None, [covers, wording.noise_assumption(privacy)]))
    detail = f"Over this whole run, and lower is more private. {covers}"
    detail = " ".join([detail, *across_runs(privacy), "Read below what it leaves out."])
    if total := privacy.get("total"):
        # The model carries what its first weights knew, so this run's own ε would flatter it.
        if total["epsilon"] is None:
            return Verdict("Privacy", "bad", "No ε covers this model's first weights", detail)
        headline = (
            f"ε = {epsilon_text(total['epsilon'])}, δ = {delta_text(total['delta'])} for {unit}, "
            f"with earlier runs{wording.colluders_text(total)}; "
            f"this run alone has ε = {epsilon_text(privacy['epsilon'])}"
        )
    return with_schema(Verdict("Privacy", "neutral", headline, detail), privacy)


def with_schema(verdict: Verdict, privacy: Report) -> Verdict:
    if not wording.has_drafted_schema(privacy):
        return verdict
    headline = f"{verdict.headline}, but not for the schema"
    return Verdict(verdict.topic, "caution", headline, f"{verdict.detail} {wording.DRAFTED}")


def of_encryption(report: Report) -> Verdict:
    if report["encryption"]:
        detail = "The coordinator adds the sites' updates without being able to read them."
        if report["encryption"].get("keys", "unmasked") in ("unmasked", "key-file"):
            detail += " That can fail if any one site gives it the key that the sites share."
            return Verdict("Encryption", "caution", "Updates are encrypted, under one key", detail)
        detail += " Masks hide each update even if other sites help it, and every sum is verified."
        return Verdict("Encryption", "good", "Updates are encrypted", detail)
    if report["method"] == "pooled":
        return Verdict("Encryption", "bad", "Rows are pooled", "One site holds everyone's rows.")
    if report["method"] == "local":
        return Verdict("Encryption", "neutral", "Not needed", "No site sends a model update.")
    detail = "The coordinator can read each site's update."
    return Verdict("Encryption", "caution", "Updates are not encrypted", detail)


def of_audit(audit: Report | None) -> Verdict:
    if not audit or not audit["findings"]:
        return Verdict("Audit", "neutral", "Not audited", "The run's folder holds no audit.")
    findings = counted(audit["findings"])
    if leaks := [finding for finding in findings if finding["verdict"] == "leak"]:
        kinds = {section_of(leak): TITLES[section_of(leak)].lower() for leak in leaks}
        sent = {section_of(leak) for leak in leaks if is_about_what_was_sent(leak)}
        detail = (
            f"They are: {', '.join(kinds.values())}. {len(sent)} of them succeeded on what the "
            "sites really sent. The audit's own page says how serious each is."
        )
        return Verdict("Audit", "bad", f"Leaks found by {len(kinds)} of the attacks", detail)
    detail = "A failed attack is no proof of safety: a stronger one may succeed."
    if unsure := sum(finding["verdict"] != "no-leak-found" for finding in findings):
        headline = f"{unsure} of {len(findings)} attacks are inconclusive or could not be tried"
        return Verdict("Audit", "caution", headline, detail)
    return Verdict("Audit", "good", "No leak found", detail)
