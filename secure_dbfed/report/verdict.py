"""What someone who signs a model off reads first. No line claims more than was measured."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from secure_dbfed.fairness.assessment import RARE_SHARE
from secure_dbfed.fairness.criteria import RATIO
from secure_dbfed.notices import Code, Notice
from secure_dbfed.parts import Hidden, shown
from secure_dbfed.report.blocks import Blocks, Heading, Note, Tone, Verdict, Warnings
from secure_dbfed.report.fairness import WITHHELD, gaps_text, target_verdict, unmeasured
from secure_dbfed.report.scores import cut_off
from secure_dbfed.report.wording import (
    GAPS,
    METRICS,
    figure,
    interval_text,
    measured_on,
    share_text,
)
from secure_dbfed.store.report import Report, RunReport

_ALL = 0.9995  # which is shown as 100.0%
_HIDDEN = (
    "A figure is hidden where it could give away a count of under ten people, alone or with "
    "other figures. ≥ marks the least that it can be, and a hidden gap is given by its bounds. "
    "Whoever holds report.json can read them all there. Without --person, each row counts as a "
    "person."
)


def verdict_section(
    verdicts: Iterable[Verdict], notices: Sequence[Notice], *, withholds: bool = False
) -> Blocks:
    """How every page of results begins."""
    yield Heading("Verdict")
    yield from verdicts
    if notices:
        yield Heading("Warnings", 3)
        yield Warnings(notices)
    yield Note(WITHHELD if withholds else _HIDDEN)


def of_ranking(report: RunReport) -> Verdict | None:
    """Accuracy says little of a rare outcome, or where a cut-off trades it away on purpose."""
    majority, scores = report.majority_class_accuracy, report.scores
    rare = isinstance(majority, Hidden) or (majority or 0) > 1 - RARE_SHARE
    if not scores or scores.auc is None or not (rare or cut_off(report)):
        return None
    if isinstance(scores.auc, Hidden):
        return Verdict("Ranking", "caution", "Too few cases to judge", "Test on more rows.")
    why = "for a rare outcome" if rare else "with a chosen cut-off"
    detail = (
        f"Average precision is {figure(scores.average_precision)}, and the calibration error "
        f"{figure(scores.calibration_error)}. Accuracy says little {why}: it is "
        f"{share_text(report.accuracy)}, and the majority class scores {share_text(majority)}."
    )
    if report.one_class is not None:
        detail += " Nearly everyone gets the same label, so the labels are of little use."
    if not (ends := scores.interval("auc")):
        return Verdict("Ranking", "caution", f"AUC {scores.auc:.3f}, with no interval", detail)
    found = f"AUC {scores.auc:.3f} ({interval_text(ends)})"
    if ends[0] <= 0.5:
        return Verdict("Ranking", "bad", f"{found}: not shown to beat chance", detail)
    tone: Tone = "neutral" if report.one_class is None else "caution"
    return Verdict("Ranking", tone, f"{found}: the scores rank better than chance", detail)


def accuracy_tone(report: Report) -> Tone:
    """Bad if it is no better than guessing. Where a figure is hidden, the notices tell."""
    accuracy, majority = shown(report.accuracy), shown(report.majority_class_accuracy)
    if accuracy is not None and majority is not None:
        return "neutral" if accuracy > majority else "bad"
    codes = {notice.code for notice in report.notices}
    if codes & {Code.COLLAPSED, Code.NO_BETTER_THAN_GUESSING}:
        return "bad"
    return "caution" if codes & {Code.EARLIER_RELEASE, Code.RARE_OUTCOME} else "neutral"


def of_accuracy(report: RunReport) -> Verdict:
    accuracy = report.accuracy
    if report.withholds:
        return _of_noised_accuracy(report)
    detail = f"Always predicting the majority class scores {report.majority_class_accuracy:.1%}."
    groups = [group for group in report.groups if group.rows and group.accuracy is not None]
    if any(isinstance(group.accuracy, Hidden) for group in groups):
        detail += " Some groups' accuracy is hidden, and may be lower."
    elif groups:
        worst = min(groups, key=lambda group: shown(group.accuracy) or 0)
        detail += f" The group served worst is {worst.name!r}, at {worst.accuracy:.1%}."
    if accuracy == Hidden():
        return Verdict("Accuracy", "caution", "Too few test rows to show it", detail)
    if (tone := accuracy_tone(report)) == "bad":
        return Verdict("Accuracy", tone, f"{accuracy:.1%}: no better than guessing", detail)
    return Verdict("Accuracy", tone, f"{accuracy:.1%} of test rows are right", detail)


def _of_noised_accuracy(report: RunReport) -> Verdict:
    ends, majority = report.interval("accuracy"), shown(report.majority_class_accuracy)
    if not isinstance(ends, list):
        detail = "The noise would outweigh it. Add rows, or raise --dp-epsilon."
        return Verdict("Accuracy", "caution", "Too few test rows to measure it", detail)
    found = f"About {report.accuracy:.1%} of test rows are right ({ends[0]:.1%} to {ends[1]:.1%})"
    if ends[1] >= _ALL:  # noise can carry an estimate to either end, where it says nothing
        found = f"Probably at least {ends[0]:.1%} of test rows are right"
    elif ends[0] <= 1 - _ALL:
        found = f"Probably at most {ends[1]:.1%} of test rows are right"
    if majority is None:
        return Verdict("Accuracy", "caution", found, "The noise hides what guessing would score.")
    detail = f"Always predicting the majority class scores about {majority:.1%}."
    if majority >= _ALL:
        detail = "Always predicting the majority class may be right for nearly all of them."
    if ends[0] > majority:
        return Verdict("Accuracy", "neutral", found, detail)
    tone: Tone = "bad" if accuracy_tone(report) == "bad" else "caution"
    return Verdict("Accuracy", tone, f"{found}: not shown to beat guessing", detail)


def of_fairness(report: RunReport) -> Verdict:
    if report.fair_target:
        found = target_verdict(report.fair_target)
        return replace(found, detail=" ".join([*measured_on(report), found.detail]))
    detail = f"Measured on test rows: {gaps_text(report.fairness)}. A gap of 0 means equal rates."
    if report.withholds:
        gaps = (
            f"{METRICS[name].title.lower()} "
            + (f"{figure(report.metric(name))} ({interval_text(ends)})" if ends else "withheld")
            for name, ends in zip(GAPS, map(report.interval, GAPS), strict=True)
        )
        detail = f"Estimated on test rows: {'; '.join(gaps)}. A gap of 0 means equal rates."
    if (ratio := shown(report.metric(RATIO))) is not None:
        ends = interval_text(report.interval(RATIO))
        detail += f" The lowest selection rate is {ratio:.2f} of the highest"
        detail += f" ({ends})." if report.withholds else "."
    detail = " ".join([detail, *unmeasured(report)])
    return Verdict("Fairness", "caution", "No target was set", detail)
