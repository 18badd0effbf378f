"""The report of `train` and of `evaluate`, and the model card around it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from secure_dbfed.registry import title_of
from secure_dbfed.report import protection, scores, sites, verdict
from secure_dbfed.report.audit.findings import Finding
from secure_dbfed.report.audit.sections import audit_verdict, verdicts_section
from secure_dbfed.report.blocks import (
    Blanks,
    Blocks,
    Facts,
    Heading,
    Note,
    PageOnly,
    Table,
    Text,
    Verbatim,
    Verdict,
)
from secure_dbfed.report.effects import effects_section
from secure_dbfed.report.fairness import appendix, by_attribute, fairness, target_verdict
from secure_dbfed.report.html import page
from secure_dbfed.report.inputs import inputs_and_groups
from secure_dbfed.report.shareable import shareable
from secure_dbfed.report.validation import drift_section, validation_verdicts
from secure_dbfed.report.wording import counted, figure, setting, with_unit
from secure_dbfed.store.report import Report, RunReport, Section

_NETWORKS = {
    "additive": "an additive model, which has a curve for each column and no interactions",
    "linear": "a linear model, which cannot learn what inputs do only together",
    "mlp": "a neural network with hidden layers",
    "cnn": "a small convolutional network",
    "custom": "a network that was passed in Python",
}
_MONITORED = {"loss": "log loss", "accuracy": "accuracy", "auc": "AUC"}
_UNKNOWN = "Not recorded"
_OF_OTHER_ROWS = (
    "These figures measure a finished model on the rows of another file. They hold only if the "
    "model was not trained on those rows."
)
_SMALL_CELLS = "The figures are exact, and this page only hides those that rest on a few people."


def describe_run(content: Section) -> Blocks:
    """For the terminal, where nothing is hidden."""
    report = RunReport.model_validate(content)
    yield Heading(setting(report), 1)
    yield from [Text(_OF_OTHER_ROWS)] * (report.is_evaluation and not report.tested_on)
    yield from protection.of_sweep(report.privacy)
    yield from map(Text, _schedule(report))
    yield from validation_verdicts(report)
    if ranking := verdict.of_ranking(report):
        yield ranking
    if report.fair_target:
        yield target_verdict(report.fair_target)
    yield from _results(report)


def run_page(content: Section, config: str | None, audit: Sequence[Finding] = ()) -> str:
    """`content` is that of report.json, and `config` the text of any config.toml beside it."""
    report = shareable(RunReport.model_validate(content))
    if report.is_evaluation:
        return page("Validation" if report.is_validation else "Evaluation", _evaluation(report))
    return page("Model card", _card(report, config, audit))


def _results(report: RunReport) -> Blocks:
    if report.method == "local" and report.withholds:
        yield Text(
            "Each test row is scored by the model of one site, picked at random. The figures are "
            "those of that mixture, and no site's own model is measured."
        )
    yield from drift_section(report)
    yield from scores.scores(report)
    yield Heading("Accuracy and fairness" + ", mean of the sites' own models" * bool(report.spread))
    if cut_off := scores.cut_off(report):
        yield Text(cut_off)
    yield from fairness(report)
    if own := report.metrics:
        yield Heading("Your metrics", 3)
        yield Table(["Metric", "On test rows"], [[name, figure(v)] for name, v in own.items()])
    yield from inputs_and_groups(report)
    yield from effects_section(report)
    yield from sites.by_site(report)
    left_out = report.tested_on.site if report.tested_on else None
    yield from sites.checks(report, left_out)
    yield from scores.learning_curves(report)
    names = [site.name for site in report.data.clients]
    if report.federation and (attendance := sites.attendance(report.federation, names)):
        yield Heading("Who took part")
        yield attendance
    if report.is_validation:
        yield from protection.validation_section(report)
    else:
        yield from protection.privacy_section(report)
    if report.federation or not report.is_validation:
        yield from protection.encryption_section(report)


def evaluation_sections(report: Report) -> Blocks:
    """What `evaluate` adds to any kind of report."""
    for attribute in report.by_attribute:
        yield from by_attribute(attribute)
    yield from importance(report)


def importance(report: Report) -> Blocks:
    def drop(mean: float | None, deviation: float | None) -> str:
        return figure(None) if mean is None else f"{mean:z.4f} ± {deviation:.4f}"

    if report.importance is not None:
        rows = [
            [
                one.column,
                drop(one.auc_drop, one.auc_drop_deviation),
                drop(one.accuracy_drop, one.accuracy_drop_deviation),
            ]
            for one in report.importance
        ]
        yield Heading("Importance: the loss when a column is shuffled")
        yield Table(["Column", "AUC", "Accuracy"], rows)
        yield Note(
            "Each figure is the mean and the deviation over several shuffles. It shows what the "
            "model relies on, not what causes the outcome. Columns that carry the same information "
            "hide each other."
        )


def _evaluation(report: RunReport) -> Blocks:
    yield Heading(setting(report), 1)
    yield from [Text(_OF_OTHER_ROWS)] * (not report.tested_on)
    yield from protection.of_sweep(report.privacy)
    yield Facts(_fingerprint(report))
    yield from verdict.verdict_section(
        run_verdicts(report), report.notices, withholds=report.withholds
    )
    yield from _results(report)
    yield from importance(report)
    yield from appendix(report)


def _fingerprint(report: RunReport) -> dict[str, str]:
    found = report.card.model_sha256 or _UNKNOWN
    return {"Model fingerprint": f"{found}\nSHA-256 of model.safetensors"}


def run_verdicts(report: RunReport) -> list[Verdict]:
    privacy = protection.privacy_verdict(report.privacy)
    if report.is_validation and report.privacy:
        privacy = replace(privacy, headline=f"{privacy.headline} that was validated on")
        if report.tested_on and not report.tested_on.model_epsilon:
            detail = f"{privacy.detail} No ε covers the rows that the model was trained on."
            privacy = replace(privacy, tone="caution", detail=detail)
    elif report.is_evaluation:
        privacy = Verdict("Privacy", "caution", "No ε covers the evaluated rows", _SMALL_CELLS)
    return [
        *validation_verdicts(report),
        verdict.of_ranking(report) or verdict.of_accuracy(report),
        verdict.of_fairness(report),
        privacy,
        *[protection.encryption_verdict(report)] * bool(report.training or report.federation),
    ]


def _card(report: RunReport, config: str | None, audit: Sequence[Finding]) -> Blocks:
    card = report.card
    unstated = f"It predicts {report.data.target or 'a class'}. Its intended use is not stated."
    yield Heading(setting(report), 1)
    yield from protection.of_sweep(report.privacy)
    yield Facts(
        {
            "Purpose": card.purpose or unstated,
            "Date (UTC)": card.date or _UNKNOWN,
            "Version": f"secure-dbfed {card.version}" if card.version else _UNKNOWN,
            **_fingerprint(report),
        }
    )
    if not card.purpose:
        yield Blanks(["Intended use"])
    verdicts = [*run_verdicts(report), audit_verdict(audit, is_private=bool(report.privacy))]
    yield from verdict.verdict_section(verdicts, report.notices, withholds=report.withholds)
    yield Heading("The model")
    yield _model(report)
    yield from _results(report)
    yield from verdicts_section(audit)
    approval = [
        Heading("Approval"),
        Text(
            "This decision covers only the model with the fingerprint "
            f"{card.model_sha256 or '(not recorded)'}, for the purpose stated above."
        ),
        Text("☐ Approved \u2003 ☐ Approved with conditions \u2003 ☐ Not approved"),
        Blanks(["Conditions", "Name and role", "Date and signature", "Review by"]),
    ]
    yield PageOnly(approval, on_one_sheet=True)
    yield PageOnly(list(origin(report, "train", config)), on_one_sheet=True)
    yield from appendix(report)


def _model(report: RunReport) -> Facts:
    data, training, target = report.data, report.training, report.fair_target
    method = title_of(report.method)
    if training:
        method += f", on {_NETWORKS.get(training.model, f'the network {training.model}')}"
    decision = "The label is the likeliest class."
    if target and target.applied:
        decision = "A fairness rule chooses the label, which need not be the likeliest class."
    elif report.cut_off:
        decision = "A cut-off on the score decides who gets the positive label."
    inputs = ", ".join(with_unit(c.name, c.unit) for c in report.card.inputs or ()) or (
        "See schema.toml." if data.target else "Tensors that were passed in Python."
    )
    classes = "".join(f"“{name}”, " for name in report.classes)
    meanings = "\n".join(
        f"{column}: {'; '.join(f'“{value}” means {text}' for value, text in own.items())}"
        for column, own in (report.card.meanings or {}).items()
    )
    return Facts(
        {
            "Method": f"{method}.",
            "Output": f"A score for each of {classes}and a label. The positive label is "
            f"“{report.positive_label}”. {decision}",
            "Inputs": "Images." if training and training.image_size else inputs,
            **({"Labels": meanings} if meanings else {}),
            "Groups compared": (" and ".join(data.sensitive) or "Numbered groups")
            + ", which the fairness rule reads"
            * bool(target and target.applied and target.known_group),
            "Sites": _sites(report),
            "Training": " ".join(_schedule(report)) or _UNKNOWN,
        }
    )


def _sites(report: RunReport) -> str:
    names = [site.name for site in report.data.clients]
    numbered = names == [f"client-{number}" for number in range(len(names))]
    listed = ", ".join(names)
    if numbered and len(names) > sites.MOST_LISTED:
        listed = f"{names[0]} to {names[-1]}"
    if report.federation:
        return f"{listed}. Each ran on its own."
    return f"{listed}. They were simulated on one machine, which held all rows."


def _schedule(report: RunReport) -> Iterator[str]:
    if not (training := report.training):
        return
    rounds, steps = counted(training.rounds, "round"), training.local_steps
    if training.schedule == "summed-step":
        yield f"One summed step a round, for {rounds}: all sites take the same step."
    else:
        each = counted(steps, "step") if steps else counted(training.local_epochs or 1, "epoch")
        then = "and nothing is" if report.method == "local" else "before models are"
        yield (
            f"Local training, for {rounds}: each site trains alone for {each} a round, "
            f"{then} combined."
        )
    if stop := report.early_stopping:
        early = stop.last_round != training.rounds
        ended = f"stopped after round {stop.last_round:,}" if early else "did not stop early"
        is_noised = any(curve.noise for curve in (report.learning_curves or {}).values())
        noised = ", as far as the noise lets one tell" * is_noised
        charged = " ε is that of all planned rounds, since the time to stop depends on the rows."
        yield (
            f"Training {ended}. The model is that of round {stop.best_round:,}, which had the best "
            f"{_MONITORED[stop.monitor]} on the validation rows{noised}."
            + charged
            * bool(early and report.privacy)
        )


def origin(report: Report, command: str, config: str | None) -> Blocks:
    if config is None:
        return
    if federation := report.federation:
        yield Heading("How it was made")
        yield Text(
            f"This is the part of {federation.site} in the run {federation.run}, which "
            f"{', '.join(site.name for site in report.data.clients)} trained together with "
            "secure-dbfed join. It cannot be repeated without them. This site's config.toml:"
        )
    else:
        seeded = (
            "The noise of differential privacy is never seeded, so the figures will differ a "
            "little, and a repeat on the same rows adds its ε to this run's."
            if report.privacy
            else "The seed fixes the split, the initial weights and the batches."
        )
        yield Heading("How to reproduce it")
        yield Verbatim(f"secure-dbfed {command} --config config.toml")
        yield Text(
            f"{seeded} Data or a network that was passed in Python must be passed there again, "
            "and a run of a sweep is reproduced by its sweep. The run's config.toml:"
        )
    yield Verbatim(config)
