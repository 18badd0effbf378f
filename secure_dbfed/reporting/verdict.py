"""What someone who signs a model off reads first. No line claims more than was measured."""

from typing import Literal, NamedTuple

from secure_dbfed.reporting import wording
from secure_dbfed.reporting.wording import METRICS, Report, delta_text, epsilon_text, figure

Tone = Literal["good", "caution", "bad", "neutral"]


class Verdict(NamedTuple):
    topic: str
    tone: Tone
    headline: str
    detail: str


def of_run(report: Report, audit: Report | None) -> list[Verdict]:
    return [
        _accuracy(report),
        _fairness(report),
        _privacy(report["privacy"]),
        of_encryption(report),
        _audit(audit),
    ]


def _accuracy(report: Report) -> Verdict:
    accuracy, majority = report["accuracy"], report["majority_class_accuracy"]
    worst = min((g for g in report["groups"] if g["rows"]), key=lambda g: g["accuracy"])
    detail = (
        f"Always predicting the majority class scores {majority:.1%}. The group served worst is "
        f"{worst['name']!r}, at {worst['accuracy']:.1%}."
    )
    if accuracy <= majority:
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


def _privacy(privacy: Report | None) -> Verdict:
    if privacy is None:
        detail = "The model and the clients' updates can reveal training rows."
        return Verdict("Privacy", "bad", "No differential privacy", detail)
    return Verdict(
        "Privacy",
        "neutral",
        f"ε = {epsilon_text(privacy['epsilon'])}, δ = {delta_text(privacy['delta'])}",
        "For each client's training records, over this whole run. Lower is more private. "
        "Read below what it leaves out.",
    )


def of_encryption(report: Report) -> Verdict:
    if report["encryption"]:
        detail = "The coordinator adds the clients' updates without being able to read them."
        return Verdict("Encryption", "good", "Updates are encrypted", detail)
    if report["method"] == "pooled":
        return Verdict("Encryption", "bad", "Rows are pooled", "One site holds everyone's rows.")
    if report["method"] == "local":
        return Verdict("Encryption", "neutral", "Not needed", "No client sends a model update.")
    detail = "The coordinator can read each client's update."
    return Verdict("Encryption", "caution", "Updates are not encrypted", detail)


def _audit(audit: Report | None) -> Verdict:
    if not audit or not audit["findings"]:
        return Verdict("Audit", "neutral", "Not audited", "The run's folder holds no audit.")
    findings = audit["findings"]
    leaks = [finding for finding in findings if finding["verdict"] == "leak"]
    if leaks:
        as_trained = sum(leak["scenario"] == "as-trained" for leak in leaks)
        detail = f"{as_trained} of them on the updates as they were sent in training."
        return Verdict("Audit", "bad", f"Leaks found: {len(leaks)}", detail)
    detail = "A failed attack is no proof of safety: a stronger one may succeed."
    if unsure := sum(finding["verdict"] != "no-leak-found" for finding in findings):
        headline = f"{unsure} of {len(findings)} attacks are inconclusive or could not be tried"
        return Verdict("Audit", "caution", headline, detail)
    return Verdict("Audit", "good", "No leak found", detail)
