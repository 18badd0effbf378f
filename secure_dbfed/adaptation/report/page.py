"""What a report of `adapt` says, in the terminal and on its page."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from secure_dbfed.adaptation.report.sections import (
    AdaptReport,
    BothModels,
    Comparison,
    OnTarget,
)
from secure_dbfed.parts import Figure, Hidden, Interval
from secure_dbfed.registry import ADAPT_TITLES
from secure_dbfed.report import protection
from secure_dbfed.report.audit.findings import Finding
from secure_dbfed.report.audit.sections import audit_verdict
from secure_dbfed.report.blocks import Blocks, Cell, Heading, Image, Table, Text, Tone, Verdict
from secure_dbfed.report.fairness import appendix, fairness
from secure_dbfed.report.html import page
from secure_dbfed.report.run import importance, origin
from secure_dbfed.report.shareable import shareable
from secure_dbfed.report.verdict import accuracy_tone, verdict_section
from secure_dbfed.report.wording import (
    GAPS,
    METRICS,
    count_text,
    figure,
    interval_text,
    share_text,
    size_text,
)
from secure_dbfed.store.report import Section

# In the PNG's description. An older plot lacks it, and has a dot for each record.
MEANS = "Each dot is the mean of at least ten records."

_PARTS = {
    "extracted": "Extracted, before the split",
    "invariant": "Invariant",
    "specific": "Specific",
    "random": "Random, the left-over",
}
_NO_PROTECTION = "No ε and no encryption covers this run."
_FIRST_RELEASE = Verdict(
    "Privacy",
    "bad",
    _NO_PROTECTION,
    "The first release made it, and its coordinator read each site's feature rows, which reveal "
    "records. All its figures are in the report.html and the report.json of its own folder.",
)


def describe_adaptation(content: Section) -> Blocks:
    report = AdaptReport.model_validate(content)
    yield _setting(report)
    if not _is_of_first_release(report):
        if report.signs_of_harm is not None:
            yield _model_verdict(report, report.signs_of_harm)
        yield from _results(report)
        yield from _protections(report)
        return
    if report.data.evaluated:
        yield from _results(report)
    else:
        yield Text(f"Accuracy on the target: {figure(report.accuracy)}.")
    yield _FIRST_RELEASE


def adapt_page(
    content: Section, config: str | None, plot: bytes | None, audit: Sequence[Finding] = ()
) -> str:
    """`config` is the text of config.toml, and `plot` the content of features.png."""
    report = shareable(AdaptReport.model_validate(content))
    if _is_of_first_release(report):
        return page("Adaptation report", [_setting(report), _FIRST_RELEASE])
    verdicts = [*_verdicts(report)]
    if report.comparison:  # the folder of a single model cannot be attacked
        verdicts.append(audit_verdict(audit, is_private=bool(report.privacy)))
    opening = verdict_section(verdicts, report.notices, withholds=report.withholds)
    blocks = [_setting(report), *opening, *_results(report)]
    if plot and MEANS.encode() in plot:
        caption = (
            "The invariant, the specific and the random features, coloured by domain. Each dot is "
            "the mean of at least ten held-out records. Two components can hide a difference that "
            "the probes find."
        )
        blocks.append(Image("png", plot, caption))
    blocks += [*importance(report), *_protections(report), *origin(report, "adapt", config)]
    return page("Adaptation report", [*blocks, *(appendix(report) if report.fairness else ())])


def _is_of_first_release(report: AdaptReport) -> bool:
    return any(domain.sent.feature_rows for domain in report.data.clients)


def _setting(report: AdaptReport) -> Heading:
    data = report.data
    sources, targets = (", ".join(data.names(role)) for role in ("source", "target"))
    task = f"{ADAPT_TITLES[report.method]} model for {data.target}"
    where = f" Evaluated on {data.name}." if data.evaluated else ""
    if report.federation and not data.evaluated:
        where = f" The figures are of the rows of {report.federation.site} alone."
    return Heading(f"{task}. Source: {sources}. Target: {targets}.{where}", 1)


def _results(report: AdaptReport) -> Blocks:
    yield Heading("Accuracy")
    if report.comparison:
        yield _both_models(report, report.comparison)
    elif report.accuracy is not None:
        accuracy = _within(report.accuracy, report.interval("accuracy"))
        rows = count_text(report.data.test_rows)
        yield Table(["", "Rows", "Accuracy"], [["Scored", rows, accuracy]])
    yield Text(_scoring(report))
    if report.comparison:
        yield from map(Text, _comparison_notes(report, report.comparison))
    yield from _ranking(report)
    yield from _class_mix(report)
    if report.fairness:
        yield Heading("Fairness on the target")
        yield from fairness(report)
    if both := report.models:
        yield from _gaps(*both) if report.fairness else _parity(*both, report.positive_label)
    yield from _disentanglement(report)


def _both_models(report: AdaptReport, both: Comparison) -> Table:
    cases = [] if report.data.held_out_only else [("Target", both.target)]
    if len(both.by_target) > 1:
        cases += [(f"- {one.name}", one) for one in both.by_target]
    cases += [
        ("Target, held out", both.target_held_out),
        ("Source, held out", both.source_held_out),
    ]
    rows: list[list[str | Cell]] = [
        [
            name,
            count_text(one.rows),
            _within(one.accuracy, one.accuracy_interval),
            _within(one.source_only_accuracy, one.source_only_accuracy_interval),
            _gain(one),
        ]
        for name, one in cases
        if one.rows
    ]
    return Table(["", "Rows", "Adapted", "Source-only", "Gain, points"], rows)


def _comparison_notes(report: AdaptReport, both: Comparison) -> Iterator[str]:
    assert report.training is not None
    own, rounds = report.source_only_rounds or 0, report.training.rounds
    baseline = "had as many rounds as the adapted one"
    if 2 * own <= rounds:
        baseline = "is from the first rounds, so the gain overstates what adapting adds"
    elif own < rounds:
        baseline = (
            f"is a whole training of {own} of the {rounds} rounds. Adapting took the rest of the "
            "budget, with which the source-only model might have been a little better"
        )
    yield (
        f"Training never saw the held-out fifth of each domain. The source-only model {baseline}. "
        "Brackets are 95% intervals over rows; another --seed varies the training too."
    )
    if report.privacy and both.source_held_out.rows:
        yield (
            "A table's source rows are scored around the sources' mean. The adapted model uses the "
            "targets' mean, so use the source-only model for source rows."
        )
    if report.data.person:
        yield "One row of each person is scored."


def _ranking(report: AdaptReport) -> Blocks:
    if report.balanced_accuracy is None and report.auc is None:
        return
    names = ADAPT_TITLES if report.models else [report.method]
    models = zip(names, report.models or [report], strict=True)
    rows = [[ADAPT_TITLES[n], figure(m.balanced_accuracy), figure(m.auc)] for n, m in models]
    yield Heading("On the target")
    yield Table(["Model", "Balanced accuracy", "AUC"], rows)
    yield Text(
        "Balanced accuracy is the mean over the classes of the share that is found. AUC is for "
        f"{report.positive_label!r} against the rest. Neither rewards always naming one class."
    )


def _class_mix(report: AdaptReport) -> Blocks:
    if not (mix := report.class_mix):
        return
    rows = [[n, share_text(v), share_text(mix.target_estimate[n])] for n, v in mix.source.items()]
    weighed = not (report.training and report.training.same_class_mix)
    yield Heading("Mix of classes")
    yield Table(["Class", "Sources", "Target, estimated"], rows)
    yield Text(
        "The estimate comes from the source-only model's predictions, and is drawn about halfway "
        "towards the sources' mix. It uses no target label."
        + " Training weighs the classes by it, if one differs by over ten points."
        * weighed
    )


def _gaps(*both: OnTarget) -> Blocks:
    rows: list[list[str | Cell]] = [
        [METRICS[name].title, *(_within(one.metric(name), one.interval(name)) for one in both)]
        for name in GAPS
    ]
    yield Heading("Gaps on the target")
    yield Table(["", "Adapted", "Source-only"], rows)
    yield Text("Adaptation sets no fairness target, and can widen a gap or narrow it.")


def _parity(adapted: OnTarget, plain: OnTarget, positive: str) -> Blocks:
    if not (adapted.parity and plain.parity):
        return
    rows: list[list[str | Cell]] = [
        [
            f"{own.name} ({count_text(own.rows)} rows)",
            figure(own.selection_rate),
            figure(other.selection_rate),
        ]
        for own, other in zip(adapted.parity.groups, plain.parity.groups, strict=True)
    ]
    gaps = (_within(p.demographic_parity_gap, p.interval) for p in (adapted.parity, plain.parity))
    yield Heading("Parity on the target")
    yield Table(["Group", "Adapted", "Source-only"], [*rows, ["Parity gap", *gaps]])
    yield Text(
        f"How often each group is predicted as {positive!r}. The gap is the "
        "highest rate minus the lowest, for the worst class. The other metrics need labels."
    )


def _disentanglement(report: AdaptReport) -> Blocks:
    if (probes := report.probes) is None or (rebuilt := report.reconstruction) is None:
        return
    yield Heading("Disentanglement" + " in the adapted model" * bool(report.adapted))
    yield Table(
        ["Features", "Domain guessed right"],
        [[title, _within(probes[n].accuracy, probes[n].interval)] for n, title in _PARTS.items()],
    )
    yield Text(
        f"Fresh classifiers guessed the domain of {probes['specific'].rows:,} held-out rows, "
        f"as many from each, so chance is {probes['specific'].chance:.3f}. Lower is better for "
        "the invariant part, and higher for the specific one. The specific and random parts come "
        "from each site's own networks, which can mark a domain even where the data are alike."
    )
    yield Text(
        f"The reconstructor explains {share_text(rebuilt.variance_explained)} of the extracted "
        "features' variance within a domain. Its mean squared error is "
        f"{rebuilt.mean_squared_error:.4f}."
    )


def _protections(report: AdaptReport) -> Blocks:
    rows = [
        [
            f"{one.name} ({one.role})",
            f"{one.rows:,}",
            f"{one.sent.updates:,} ({size_text(one.sent.update_bytes)})",
        ]
        for one in report.data.clients
    ]
    yield Heading("What left each site")
    yield Table(["Site", f"Training {report.data.counted}", "Weight updates"], rows)
    if not (report.privacy or report.encryption):
        yield Text(_NO_PROTECTION)
    yield Text(
        "Only sums leave a site: one batch's gradients in each round, and sums of its inputs, its "
        "predictions and its features. Sizes are before any encryption."
        + " Without --dp-epsilon, such a sum can reveal the rows in it."
        * (not report.privacy)
    )
    noisy = "noisy " * bool(report.privacy and report.privacy.extra_epsilon)
    yield Text(f"The sites also share their {noisy}row counts and the schema.")
    if len(rows) == 2:
        yield Text("With two sites, each can work out the other's part of a sum.")
    if report.input_recovery:
        rows = [
            [
                one.name,
                f"{one.rows:,}",
                *map(
                    share_text, (one.variance_explained, one.identified, one.identified_by_chance)
                ),
            ]
            for one in report.input_recovery
        ]
        yield Heading("What the feature rows give away, if you export them")
        yield Table(["Site", "Held-out rows", "Variance rebuilt", "Singled out", "By chance"], rows)
        yield Text(
            "A decoder, fitted on other rows of the site, rebuilt inputs from the feature rows. "
            "Guessing the mean row rebuilds 0%. A record is singled out when its rebuilt row "
            "points to it among the held-out rows. A stronger attacker may do better."
        )
    yield from protection.privacy_section(report)
    yield from protection.encryption_section(report)


def _verdicts(report: AdaptReport) -> Iterator[Verdict]:
    yield _accuracy_verdict(report)
    if report.signs_of_harm is not None:
        yield _model_verdict(report, report.signs_of_harm)
    yield protection.privacy_verdict(report.privacy)
    encryption = protection.encryption_verdict(report)
    detail = (
        "The coordinator alone can read nothing, and every sum is verified. But some sums hold "
        "only the sources or only the targets, so other sites can read what a lone one sent."
    )
    yield (
        replace(encryption, tone="caution", detail=detail)
        if encryption.tone == "good"
        else encryption
    )


def _model_verdict(report: AdaptReport, signs: list[str]) -> Verdict:
    served = ADAPT_TITLES[report.method].lower()
    if report.recommended != served:  # the run began with an earlier release
        detail = " ".join(
            [*signs, "This is the adapted one. The folder source-only has the other."]
        )
        return Verdict("Model", "bad", "The source-only model is recommended", detail)
    headline = f"This run serves the {served} model"
    if report.chosen_by_labels:
        detail = "The target's labelled rows show that it is the better one, beyond chance."
        return Verdict("Model", "neutral", headline, detail)
    if signs:
        return Verdict("Model", "caution", f"{headline}: adapting may do harm", " ".join(signs))
    detail = "There is no sign that adapting did harm. Only labelled target rows can rule it out."
    if report.privacy:
        detail += " With few rows, the noise can hide the signs."
    return Verdict("Model", "neutral", headline, detail)


def _accuracy_verdict(report: AdaptReport) -> Verdict:
    if report.accuracy is None:
        return Verdict("Accuracy", "caution", "Unknown on the target", _scoring(report))
    headline = f"{'About ' * report.withholds}{report.accuracy:.1%} of the target rows are right"
    usual = accuracy_tone(report)
    if not (report.comparison and (ends := report.comparison.target.gain_interval)):
        return Verdict("Accuracy", usual, headline, _scoring(report))
    (low, high), gain = ends, _gain(report.comparison.target)
    own, other = (-high, -low) if report.adapted else (low, high)  # the served model's lead
    tone: Tone = "bad" if other < 0 or usual == "bad" else "good" if own > 0 else "caution"
    outcome = "helped" if low > 0 else "did harm" if high < 0 else "made no clear difference"
    rival = f"The source-only model has {report.source_only_accuracy:.1%}"
    if report.adapted:
        rival = f"The adapted model has {share_text(report.comparison.target.accuracy)}"
    detail = f"{rival}, so adaptation {outcome}"
    detail += f": {gain.text} {gain.below} points." if gain.below else "."
    return Verdict("Accuracy", tone, headline, detail)


def _scoring(report: AdaptReport) -> str:
    if report.accuracy is None:
        if report.federation and report.federation.site in report.data.names("source"):
            return "This site is a source. Only a target site has the figures of the target's rows."
        if report.withholds:
            return (
                "Once the run has finished, the targets' labelled held-out rows are counted with "
                "noise. There are none or too few, so the accuracy is withheld. Run evaluate on "
                "labelled rows that you hold."
            )
        return (
            "The target has no labels to score, so the accuracy there cannot be measured. "
            "Label some of its rows, and run evaluate on them."
        )
    majority = (
        f"Always predicting the majority class scores {figure(report.majority_class_accuracy)}."
    )
    if report.data.evaluated:
        return majority
    rows = "Every labelled target row is scored"
    if report.withholds:
        rows = "Only held-out rows are scored, from noised counts, and the intervals include that"
    elif report.data.held_out_only:
        rows = "Only held-out rows are scored, since ε would not cover exact figures of the others"
    chose = ", but they chose between the two models" * report.chosen_by_labels
    return f"{rows}. Those labels had no part in training{chose}. {majority}"


def _within(value: Figure, ends: Interval) -> Cell:
    has_interval = ends and not isinstance(value, Hidden)
    return Cell(figure(value), f"({interval_text(ends)})" if has_interval else "")


def _gain(both: BothModels) -> Cell:
    if not (isinstance(both.gain, float) and both.gain_interval):
        return Cell(figure(both.gain))
    low, high = both.gain_interval
    return Cell(f"{100 * both.gain:+.1f}", f"({100 * low:+.1f} to {100 * high:+.1f})")
