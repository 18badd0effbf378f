"""What a report of `adapt` says. The terminal and the page show the same sections."""

from collections.abc import Sequence
from typing import NamedTuple

from secure_dbfed.registry import ADAPT_TITLES
from secure_dbfed.report import scores
from secure_dbfed.report.hidden import Hidden
from secure_dbfed.report.verdict import Tone, Verdict, beats_guessing, of_encryption, of_privacy
from secure_dbfed.report.wording import METRICS, Report, figure, size_text

PARTS = {
    "extracted": "Extracted, before the split",
    "invariant": "Invariant",
    "specific": "Specific",
    "random": "Random, the left-over",
}
NO_PROTECTION = "No ε and no encryption covers this run."


class Section(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str]


def is_adaptation(report: Report) -> bool:
    return report["method"] in ADAPT_TITLES


def sent_feature_rows(report: Report) -> bool:
    """Only the first release did."""
    return any(client["sent"]["feature_rows"] for client in report["data"]["clients"])


def setting(report: Report) -> str:
    data = report["data"]

    def names(role: str) -> str:
        return ", ".join(client["name"] for client in data["clients"] if client["role"] == role)

    task = f"{ADAPT_TITLES[report['method']]} model for {data['target']}"
    where = f" Evaluated on {data['name']}." if data.get("evaluated") else ""
    return f"{task}. Source: {names('source')}. Target: {names('target')}.{where}"


def accuracy_section(report: Report) -> Section:
    title, data = "Accuracy", report["data"]
    notes = [_unscored(report) if report["accuracy"] is None else _scored(report)]
    if not (comparison := report.get("comparison")):
        if report["accuracy"] is None:
            return Section(title, (), (), notes)
        row = [
            f"{data['test_rows']:,}",
            _within(report["accuracy"], report["intervals"]["accuracy"]),
        ]
        return Section(title, ["", "Rows", "Accuracy"], [["Scored", *row]], notes)
    cases = [] if data.get("held_out_only") else [("Target", comparison["target"])]
    if len(comparison["by_target"]) > 1:
        cases += [(f"- {one['name']}", one) for one in comparison["by_target"]]
    cases += [
        ("Target, held out", comparison["target_held_out"]),
        ("Source, held out", comparison["source_held_out"]),
    ]
    rows = [
        [
            name,
            f"{one['rows']:,}",
            _within(one["accuracy"], one["accuracy_interval"]),
            _within(one["source_only_accuracy"], one["source_only_accuracy_interval"]),
            _gain(one),
        ]
        for name, one in cases
        if one["rows"]
    ]
    baseline = "is the network as it was before the targets joined in"
    if sent_feature_rows(report):
        baseline = "has the same network, inputs and rounds"
    elif report["privacy"]:
        baseline += ". It had only a part of the budget, so the gain overstates what adapting adds"
    notes.append(
        f"Training never saw the held-out fifth of each domain. The source-only model {baseline}. "
        "Brackets are 95% intervals over rows; another --seed varies the training too."
    )
    if report["privacy"] and comparison["source_held_out"]["rows"]:
        notes.append(
            "A table's source rows are scored around the sources' mean. The saved model uses the "
            "targets' mean, so use the source-only model for source rows."
        )
    if data.get("person"):
        notes.append("One row of each person is scored.")
    return Section(title, ["", "Rows", "Adapted", "Source-only", "Gain, points"], rows, notes)


def ranking_section(report: Report) -> Section | None:
    if report.get("balanced_accuracy") is None:
        return None
    models = [(report["method"], report), ("source-only", report.get("source_only"))]
    rows = [
        [ADAPT_TITLES[name], figure(one["balanced_accuracy"]), figure(scores.value(one, "auc"))]
        for name, one in models
        if one
    ]
    note = (
        "Balanced accuracy is the mean over the classes of the share that is found. AUC is for "
        f"{report['positive_label']!r} against the rest. Neither rewards always naming one class."
    )
    return Section("On the target", ["Model", "Balanced accuracy", "AUC"], rows, [note])


def mix_section(report: Report) -> Section | None:
    if not (mix := report.get("class_mix")):
        return None
    rows = [
        [name, _share(own), _share(mix["target_estimate"][name])]
        for name, own in mix["source"].items()
    ]
    note = (
        "The estimate comes from the source-only model's predictions, and is drawn about halfway "
        "towards the sources' mix. It uses no target label."
    )
    if not report["training"]["same_class_mix"]:
        note += " Training weighs the classes by it, if one differs by over ten points."
    return Section("Mix of classes", ["Class", "Sources", "Target, estimated"], rows, [note])


def fairness_section(report: Report) -> Section | None:
    """The adapted model's gaps beside the source-only model's."""
    if "source_only" not in report or not report["parity"]:
        return None
    if not report["fairness"]:
        return _parity_section(report)
    rows = [
        [
            metric.title,
            *(
                _within(one["fairness"][name], one["intervals"][name])
                for one in (report, report["source_only"])
            ),
        ]
        for name, metric in METRICS.items()
        if name.endswith("_gap")
    ]
    note = "Adaptation sets no fairness target, and can widen a gap or narrow it."
    return Section("Gaps on the target", ["", "Adapted", "Source-only"], rows, [note])


def _parity_section(report: Report) -> Section:
    both = report["parity"], report["source_only"]["parity"]
    rows = [
        [
            f"{own['name']} ({own['rows']:,} rows)",
            *(figure(g["selection_rate"]) for g in (own, other)),
        ]
        for own, other in zip(*(one["groups"] for one in both), strict=True)
    ]
    gaps = (_within(one["demographic_parity_gap"], one["interval"]) for one in both)
    note = (
        f"How often each group is predicted as {report['positive_label']!r}. The gap is the "
        "highest rate minus the lowest, for the worst class. The other metrics need labels."
    )
    header = ["Group", "Adapted", "Source-only"]
    return Section("Parity on the target", header, [*rows, ["Parity gap", *gaps]], [note])


def feature_section(report: Report) -> Section | None:
    if "probes" not in report:
        return None
    probes, rebuilt = report["probes"], report["reconstruction"]
    rows = [
        [title, _within(probes[part]["accuracy"], probes[part]["interval"])]
        for part, title in PARTS.items()
    ]
    notes = [
        f"Fresh classifiers guessed the domain of {probes['specific']['rows']:,} held-out rows, "
        f"as many from each, so chance is {probes['specific']['chance']:.3f}. Lower is better for "
        "the invariant part, and higher for the specific one. The specific and random parts come "
        "from each site's own networks, which can mark a domain even where the data are alike.",
        f"The reconstructor explains {_share(rebuilt['variance_explained'])} of the extracted "
        f"features' variance within a domain. Its mean squared error is "
        f"{rebuilt['mean_squared_error']:.4f}.",
    ]
    return Section("Disentanglement", ["Features", "Domain guessed right"], rows, notes)


def privacy_sections(report: Report) -> list[Section]:
    clients, has_rows = report["data"]["clients"], sent_feature_rows(report)
    kinds = {"Feature rows": ("feature_rows", "feature_bytes")} if has_rows else {}
    kinds["Weight updates"] = "updates", "update_bytes"
    rows = [
        [
            f"{client['name']} ({client['role']})",
            f"{client['rows']:,}",
            *(
                f"{client['sent'][n]:,} ({size_text(client['sent'][size])})"
                for n, size in kinds.values()
            ),
        ]
        for client in clients
    ]
    sent = (
        "A feature row is one record's extracted and invariant part, and a record is sent many "
        "times. An update is one batch's gradient."
        if has_rows
        else "Only sums leave a site: one batch's gradient in each round, and sums of its "
        "inputs, its predictions and its features. Sizes are before any encryption."
    )
    notes = [sent, "The sites also share their row counts and the schema."]
    if not report["privacy"]:
        notes[0] += " Without --dp-epsilon, such a sum can reveal the rows in it."
    if not (report["privacy"] or report["encryption"]):
        notes.insert(0, NO_PROTECTION)
    if len(clients) == 2:
        notes.append("With two sites, each can work out the other's part of a sum.")
    counted = report["data"].get("counted", "rows")
    sections = [
        Section("What left each site", ["Site", f"Training {counted}", *kinds], rows, notes)
    ]
    if recovery := report.get("input_recovery"):
        rows = [
            [
                one["name"],
                f"{one['rows']:,}",
                _share(one["variance_explained"]),
                _share(one["identified"]),
                _share(one["identified_by_chance"]),
            ]
            for one in recovery
        ]
        header = ["Site", "Held-out rows", "Variance rebuilt", "Singled out", "By chance"]
        note = (
            "A decoder, fitted on other rows of the site, rebuilt inputs from the feature rows. "
            "Guessing the mean row rebuilds 0%. A record is singled out when its rebuilt row "
            "points to it among the held-out rows. A stronger attacker may do better."
        )
        title = "What the feature rows give away" + ("" if has_rows else ", if you export them")
        sections.append(Section(title, header, rows, [note]))
    return sections


def verdicts(report: Report) -> list[Verdict]:
    if not sent_feature_rows(report):
        protections = of_privacy(report["privacy"]), _encryption_verdict(report)
        return [_accuracy_verdict(report), *_harm_verdict(report), *protections]
    detail = "The coordinator read each site's feature rows and updates, which reveal records."
    if shares := [one["identified"] or 0 for one in report.get("input_recovery", ())]:
        detail += f" From one site's feature rows, a decoder singled out {max(shares):.0%} of them."
    return [_accuracy_verdict(report), Verdict("Privacy", "bad", NO_PROTECTION[:-1], detail)]


def _encryption_verdict(report: Report) -> Verdict:
    usual = of_encryption(report)
    if usual.tone != "good":
        return usual
    detail = (
        "The coordinator alone can read nothing, and every sum is verified. But some sums hold "
        "only the sources or only the targets, so other sites can read what a lone one sent."
    )
    return usual._replace(tone="caution", detail=detail)


def _harm_verdict(report: Report) -> list[Verdict]:
    if "signs_of_harm" not in report:
        return []
    if signs := report["signs_of_harm"]:
        return [Verdict("Harm", "bad", "The source-only model is recommended", " ".join(signs))]
    detail = "These signs need no target labels. Only labelled rows can show that there is none."
    if report.get("federation"):
        detail += " A site can check only some of them, since it holds only one side's rows."
    return [Verdict("Harm", "neutral", "No sign that adapting did harm", detail)]


def _accuracy_verdict(report: Report) -> Verdict:
    if report["accuracy"] is None:
        return Verdict("Accuracy", "caution", "Unknown on the target", _unscored(report))
    headline = f"{report['accuracy']:.1%} of the target rows are right"
    guessing = not beats_guessing(report)
    if "comparison" not in report:
        return Verdict("Accuracy", "bad" if guessing else "neutral", headline, _scored(report))
    target = report["comparison"]["target"]
    low, high = target["gain_interval"]
    tone: Tone = "bad" if high < 0 or guessing else "good" if low > 0 else "caution"
    outcome = "helped" if low > 0 else "did harm" if high < 0 else "made no clear difference"
    detail = (
        f"The source-only model has {report['source_only_accuracy']:.1%}, so adaptation {outcome}"
    ) + ("." if isinstance(target["gain"], Hidden) else f": {_gain(target)} points.")
    return Verdict("Accuracy", tone, headline, detail)


def _scored(report: Report) -> str:
    majority = (
        f"Always predicting the majority class scores {report['majority_class_accuracy']:.3f}."
    )
    if report["data"].get("evaluated"):
        return majority
    rows = "Every labelled target row is scored"
    if report["data"].get("held_out_only"):
        rows = "Only held-out rows are scored, since ε would not cover exact figures of the others"
    return f"{rows}. Those labels had no part in training. {majority}"


def _unscored(report: Report) -> str:
    site = report.get("federation", {}).get("site")
    if any((one["name"], one["role"]) == (site, "source") for one in report["data"]["clients"]):
        return "This site is a source. Only a target site has the figures of the target's rows."
    return (
        "The target has no labels to score, so the accuracy there cannot be measured. "
        "Label some of its rows, and run evaluate on them."
    )


def _within(value: float | None, ends: Sequence[float] | None) -> str:
    if isinstance(value, Hidden):
        return figure(value)
    return figure(value) + (f" ({ends[0]:.3f} to {ends[1]:.3f})" if ends else "")


def _gain(comparison: Report) -> str:
    if isinstance(comparison["gain"], Hidden):
        return figure(comparison["gain"])
    low, high = comparison["gain_interval"]
    return f"{100 * comparison['gain']:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def _share(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1%}"
