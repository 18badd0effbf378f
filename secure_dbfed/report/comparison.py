"""Several runs side by side."""

from collections.abc import Mapping

from secure_dbfed.registry import title_of
from secure_dbfed.report.blocks import Blocks, Heading, Note, Table
from secure_dbfed.report.protection import encryption_facts
from secure_dbfed.report.wording import METRICS, count_text, delta_text, epsilon_text, figure
from secure_dbfed.store.report import Report, Section


def describe_comparison(contents: Mapping[str, Section]) -> Blocks:
    runs = [Report.model_validate(content) for content in contents.values()]
    spent = [run.privacy for run in runs]
    rows = [
        ["Method", *(title_of(run.method) for run in runs)],
        ["Data", *(run.data.name for run in runs)],
        ["Test rows", *(count_text(run.data.test_rows) for run in runs)],
        ["Positive label", *(run.positive_label for run in runs)],
        ["ε (lower is more private)", *(epsilon_text(p.epsilon) if p else "none" for p in spent)],
        ["δ", *(delta_text(one.delta) if one else "none" for one in spent)],
    ]
    if any(limits := [one and one.colluding_sites for one in spent]):
        rows.append(["Most colluding sites that ε allows", *(str(one or "any") for one in limits)])
    if any(run.fair_target for run in runs):
        rows.append(["Fairness target", *map(_target_in_brief, runs)])
    rows.append(["AUC", *(figure(run.auc) for run in runs)])
    for name, metric in METRICS.items():
        rows.append([metric.title, *(figure(run.metric(name), metric.digits) for run in runs)])
        if name == "accuracy" and any(run.method == "adapt" for run in runs):
            unadapted = (figure(run.source_only_accuracy) for run in runs)
            rows.append(["Source-only accuracy", *unadapted])
    yield Table(["", *contents], rows)
    if any(run.withholds for run in runs):
        yield Note(
            "A private run's figures are noised, and its gaps leave out the groups that it could "
            "not measure. A difference between runs may be noise alone."
        )
    yield Note(
        "Higher AUC, accuracy, selection rate ratio and recall are better; for the rest, lower. "
        "Runs on the same rows add up their ε, and one without ε leaves no guarantee. Show a run "
        "alone for its intervals and for what ε does not cover."
    )
    facts = [encryption_facts(run.encryption) if run.encryption else {} for run in runs]
    if titles := max(facts, key=len):
        yield Heading("Encryption")
        rows = [[title, *(own.get(title, "none") for own in facts)] for title in titles]
        yield Table(["", *contents], rows)
        threats = (run.encryption.threat_model for run in runs if run.encryption)
        yield from map(Note, dict.fromkeys(threats))


def _target_in_brief(report: Report) -> str:
    if not (target := report.fair_target):
        return "none"
    one_class = ", one class" if target.one_class is not None else ""
    aim, unruled = target.target, "" if target.applied else ", no rule applied"
    sign = "≥" if aim.is_floor else "≤"
    return f"{aim.name} {sign} {aim.bound:g}: {target.verdict}{one_class}{unruled}"
