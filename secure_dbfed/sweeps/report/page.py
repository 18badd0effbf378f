"""What a report of a sweep says, in the terminal and on its page."""

from collections import Counter
from collections.abc import Iterator, Mapping

from secure_dbfed.core.release import SCHEMA
from secure_dbfed.report import protection
from secure_dbfed.report.blocks import (
    Blocks,
    Bullets,
    Column,
    Folded,
    Heading,
    Image,
    Note,
    StackedBars,
    Table,
    Text,
    Tone,
    Verbatim,
    Verdict,
    Warnings,
    word_columns,
)
from secure_dbfed.report.fairness import by_group, target_verdict
from secure_dbfed.report.scores import BEFORE_THE_CLOSING
from secure_dbfed.report.sites import mix_of
from secure_dbfed.report.validation import validation_verdicts
from secure_dbfed.report.verdict import verdict_section
from secure_dbfed.report.wording import (
    GAPS,
    METRICS,
    budget_text,
    colluders_text,
    counted,
    figure,
)
from secure_dbfed.store.report import RunReport, Section
from secure_dbfed.sweeps.report.sections import (
    Recommendation,
    SettingResult,
    SweepReport,
)
from secure_dbfed.sweeps.report.summary import own_notices
from secure_dbfed.sweeps.report.tables import (
    alternatives_table,
    comparison_table,
    figure_text,
    is_noised,
    left_out_meaning,
    setting,
    spread_meaning,
)

_LEAKAGE = (
    "Leakage is how often an attacker who has the updates of all rounds tells a record that a site "
    "trained on from one that it did not, as the mean over the sites. With encryption it has only "
    "their sums, as another site does. Guessing gives 0.5. It comes "
    "from the training rows, so ε does not cover it, and a low figure is no proof of privacy."
)
_PARETO = (
    " ★ marks the Pareto front: no other setting is as good in accuracy, gap and ε, and better in "
    "one. It describes the test rows, and plays no part in a recommendation."
)


def describe_sweep(content: Section) -> Blocks:
    """For the terminal, where nothing is hidden."""
    report = SweepReport.model_validate(content)
    if not report.runs:
        yield Text("No run of this sweep has finished.")
        return
    yield Heading(setting(report), 1)
    yield from _tested_on(report)
    yield _guarantee(report)
    yield from _figures(report, {})
    yield Heading("Recommendation")
    yield from _choices(report)
    yield from _choice_meaning(report)
    yield from _privacy(report)


def sweep_page(report: SweepReport, config: str, plots: Mapping[str, bytes]) -> Blocks:
    """`report` is the shareable copy, and `plots` are its SVG files by name."""
    # Local runs send nothing to encrypt, so another speaks for the encryption of all.
    federated = next((run for run in report.runs if run.method != "local"), report.runs[0])
    verdicts = [*_tested_on(report), _guarantee(report), *_choices(report)]
    verdicts.append(protection.encryption_verdict(federated))
    yield Heading(setting(report), 1)
    yield from verdict_section(verdicts, report.notices, withholds=is_noised(report))
    yield from _choice_meaning(report)
    yield from _figures(report, plots)
    if "learning-curves" in plots:
        yield Heading("Learning curves")
        yield Image("svg+xml", plots["learning-curves"], _curves_meaning(report))
    if mix := first_mix(report):
        own = " This is the partition of one seed, and each has its own." * report.redraw
        yield Heading("The sites")
        yield Image("svg+xml", plots["sites"], mix.caption + own)
    if "leakage" in plots:
        caption = "Measured leakage against ε, beside accuracy and fairness."
        yield Heading("Leakage")
        yield from _plot(report, plots, "leakage", caption)
    yield from _groups(report, plots)
    yield from _privacy(report)
    yield from protection.encryption_section(federated)
    if federated.encryption:
        yield Note(f"The traffic and the time are those of one training, {federated.name}.")
    yield Heading("How to reproduce it")
    yield Verbatim("secure-dbfed sweep --config config.toml")
    yield Text(
        f"The first seed fixes the split{' and the partition' * (not report.redraw)} for all runs. "
        "The noise of differential privacy is never seeded, so private figures will differ a "
        "little, and a repeat on the same rows adds to ε. The sweep's config.toml:"
    )
    yield Verbatim(config)


def _tested_on(report: SweepReport) -> Iterator[Verdict]:
    """All runs have the same test rows, and that with the least noise shows the most drift."""

    def noise(run: RunReport) -> float:
        drift = run.tested_on and run.tested_on.drift
        return max(one.detectable for one in drift) if drift else 2

    return validation_verdicts(min(report.runs, key=noise), with_auc=False)


def first_mix(report: SweepReport) -> StackedBars | None:
    """A run without DP has counted its training rows, and the first seed's comes first."""
    runs = sorted(report.runs, key=lambda run: not run.training_mix)
    return next(filter(None, map(mix_of, runs)), None)


def _plot(report: SweepReport, plots: Mapping[str, bytes], name: str, caption: str) -> Blocks:
    if name in plots:
        yield Image("svg+xml", plots[name], f"{caption} {spread_meaning(report)}")


def _figures(report: SweepReport, plots: Mapping[str, bytes]) -> Blocks:
    chosen = {choice.run for choice in report.recommendations}
    columns = {"auc": Column("AUC"), "accuracy": Column("Accuracy")}
    columns |= {n: Column(METRICS[n].title, page_only=n not in report.gaps) for n in GAPS}
    if report.is_audited:
        columns["leakage"] = Column("Leakage")
    rows = [
        [
            row.setting.budget,
            row.setting.model + (" ★" if row.pareto else " (one class)" * row.one_class),
            str(len(row.runs)),
            *(figure_text(row, name) for name in columns),
            _outcomes(row),
        ]
        for row in report.settings
    ]
    seeds, target = Column("Seeds", page_only=True), Column("Its target", True, page_only=True)
    marked = [place for place, row in enumerate(report.settings) if chosen & set(row.runs)]
    shaded = " Shaded rows hold a recommended run." * bool(marked and plots)
    yield Heading("Accuracy and fairness")
    caption = "Accuracy against the gap at each budget. The best lie at the top left."
    yield from _plot(report, plots, "tradeoff", caption)
    header = [*word_columns("Budget", "Model"), seeds, *columns.values(), target]
    yield Table(header, rows, dense=True, marked=marked)
    gap = "A gap is the highest group's rate minus the lowest's."
    front = _PARETO * any(row.pareto for row in report.settings)
    yield Note(f"{spread_meaning(report)}{front}{shaded} {gap}{left_out_meaning(report)}")
    if report.is_audited:
        yield Note(_LEAKAGE)
    yield from _plot(report, plots, "accuracy", "Accuracy against ε.")
    yield from _plot(report, plots, "gap", "The gap against ε. Lower is fairer.")
    if report.comparisons:
        meaning, table = comparison_table(report)
        yield Heading("Differences between methods")
        yield table
        yield Note(meaning)
    if report.alternatives:
        meaning, table = alternatives_table(report)
        yield Heading("What dropping inputs costs and gains")
        yield table
        yield Note(meaning)


def _outcomes(row: SettingResult) -> str:
    """How the seeds of a setting fared against their target."""
    tally = Counter(row.verdicts).items()
    counts = [f"{count}\N{NO-BREAK SPACE}{verdict}" for verdict, count in tally]
    return ", ".join([*counts, *["predicts one class"] * row.one_class])


def _curves_meaning(report: SweepReport) -> str:
    rows = "the validation" if _has_validation_rows(report) else "a sample of the test"
    partition = "and the partition" if report.redraw else "but not the partition"
    bands = (
        " A line is the mean over seeds, until the first of them stops. A band is one standard "
        f"deviation between seeds, which covers the start, the batches and the noise, {partition}."
    )
    return (
        f"The shared model by round, on {rows} rows. {BEFORE_THE_CLOSING} A round of one method "
        f"may hold more training than that of another.{bands * (len(report.seeds) > 1)}"
    )


def _has_validation_rows(report: SweepReport) -> bool:
    return bool(report.data and report.data.validation_rows)


def _groups(report: SweepReport, plots: Mapping[str, bytes]) -> Blocks:
    lost = "What each group loses to differential privacy"
    yield Heading("By group")
    if "accuracy-lost" in plots:
        how = (
            "its accuracy without it, less its accuracy with it, for the same method, rule and seed"
        )
        yield from _plot(report, plots, "accuracy-lost", f"{lost}: {how}.")
    else:
        needs = "a finished run with an ε and one with --dp-epsilon none"
        yield Text(f"{lost} is not shown. That takes {needs}.")
    for choice in report.recommendations:
        run, chosen = report.run(choice.run), choice.setting
        yield Heading(
            f"Recommended with {chosen.budget}: {chosen.model}, seed {run.training.seed}", 3
        )
        if run.fair_target:
            yield Text(target_verdict(run.fair_target).detail)
        yield from by_group(run)
    if own := own_notices(report.runs):
        lists = [one for name in own for one in (Heading(name, 3), Warnings(own[name]))]
        yield Folded("Warnings of single runs", lists)


def _privacy(report: SweepReport) -> Blocks:
    guarantee = _guarantee(report)
    yield Heading("Privacy")
    yield Text(f"{guarantee.headline}. {guarantee.detail}")
    if report.privacy:
        yield Text("Rules that share a training share its budget, which is counted once.")
        yield from _drafted_once(report)
        yield from protection.what_was_spent(report.privacy)
    elif private := next(filter(None, (run.privacy for run in report.runs)), None):
        yield from _drafted_once(report)
        yield Heading("A single run's ε does not cover", 3)
        yield Bullets(private.not_covered)


def _drafted_once(report: SweepReport) -> Blocks:
    private = [run.privacy for run in report.runs if run.privacy]
    if any(one.what == SCHEMA for own in private for one in own.clients[0].releases):
        yield Text(
            "The schema was drafted once, at the smallest ε of the sweep, and all runs use it. A "
            "run with a larger ε or none may therefore score lower than it would by itself. A "
            "schema that you declare with --schema avoids that."
        )


def _guarantee(report: SweepReport) -> Verdict:
    if not (spent := report.privacy):
        headline = "The sweep as a whole has no privacy guarantee"
        return Verdict("Privacy", "bad", headline, report.no_guarantee or "")
    budget = budget_text(spent.epsilon, spent.delta) + colluders_text(spent.colluding_sites)
    sentences = [
        f"For a {protection.unit_of(spent)} at one site, over "
        f"{counted(spent.trainings, 'training')}, any that failed included.",
        "Quote this, in place of its own ε, for a model picked from the sweep.",
        *protection.noise_assumption(spent.colluding_sites, spent.epsilon_alone),
        *protection.across_runs(spent),
    ]
    if (total := spent.total) and total.epsilon is not None:
        budget += f"; with the schema, {budget_text(total.epsilon, total.delta)}"
    return protection.guarantee_verdict(spent, f"Composed {budget}", sentences)


def _choice_meaning(report: SweepReport) -> Blocks:
    if not report.recommendations:
        return
    gap, goal = METRICS[report.goal.metric].title.lower(), report.goal.target
    wanted = (
        "the most accurate run, however unfair, since no fairness target was set"
        if goal is None
        else f"a run fitted for the strictest target, {gap} {goal.bound:g}: the most "
        "accurate within that bound, or else nearest it"
    )
    yield Note(
        f"For each ε the sweep recommends {wanted}. It chooses on validation rows"
        + (", from noised counts under DP." if is_noised(report) else ", by their exact figures.")
    )


def _choices(report: SweepReport) -> Iterator[Verdict]:
    yield from (_recommended(report, choice) for choice in report.recommendations)
    served = {choice.setting.budget for choice in report.recommendations}
    budgets = dict.fromkeys(row.setting.budget for row in report.settings)
    reasons = {one: _why_none(report, one) for one in budgets if one not in served}
    is_one = not served and len(set(reasons.values())) == 1
    for budget, reason in list(reasons.items())[: 1 if is_one else None]:
        yield Verdict(
            "Choice" if is_one else f"At {budget}", "caution", "No run is recommended", reason
        )


def _why_none(report: SweepReport, budget: str) -> str:
    if not _has_validation_rows(report):
        return "No rows were set aside for validation, and test rows must not choose a model."
    if any(row.validation_withheld for row in report.settings if row.setting.budget == budget):
        return (
            "The validation rows are too few for the noise, so accuracy on them is withheld. That "
            "says nothing against the models. Add rows, or raise --validation or --dp-epsilon."
        )
    return "On the validation rows, no shared model is seen to beat guessing."


def _recommended(report: SweepReport, choice: Recommendation) -> Verdict:
    run, chosen = report.run(choice.run), choice.setting
    criterion, goal, gap = report.goal.criterion, report.goal.target, choice.validation_gap
    metric, detail = report.goal.metric, f"Accuracy on test rows: {figure(run.accuracy)}. "
    tone: Tone = "neutral"
    if run.fair_target:
        verdict = target_verdict(run.fair_target)
        tone, detail = verdict.tone, f"{detail}{verdict.headline} "
    if chosen.fair != criterion:
        detail += f"{METRICS[metric].title}: {figure(run.metric(metric))}. "
    if goal and choice.within_goal is False:
        tone = "bad" if tone == "bad" else "caution"
        detail += (
            f"The validation rows do not show it within the goal of {goal.bound:g} for all groups: "
            f"its figure there is {'unknown' if gap is None else figure(gap)}. "
            if chosen.target == goal
            else f"It was not fitted for the goal of {goal.bound:g}: no such run gave a useful "
            "model. "
        )
    topic = f"Best at {chosen.budget}" if chosen.dp_epsilon else "Best without DP"
    return Verdict(topic, tone, chosen.model, f"{detail}Folder: runs/{run.name}")
