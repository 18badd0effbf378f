"""The sentences about a sweep that its page and the terminal share."""

from collections import Counter

from secure_dbfed.fairness.criteria import metric_of
from secure_dbfed.registry import title_of
from secure_dbfed.report import wording
from secure_dbfed.report.hidden import Hidden
from secure_dbfed.report.learning import BEFORE_THE_CLOSING
from secure_dbfed.report.totals import across_runs
from secure_dbfed.report.verdict import Tone, Verdict, of_target, with_schema
from secure_dbfed.report.wording import METRICS, Report, delta_text, epsilon_text, figure
from secure_dbfed.sweeps.report.comparison import difference_text
from secure_dbfed.sweeps.report.summary import Setting

LEAKAGE = (
    "Leakage is how often an attacker who has the updates of all rounds tells a record that a site "
    "trained on from one that it did not, as the mean over the sites. Guessing gives 0.5. It comes "
    "from the training rows, so ε does not cover it, and a low figure is no proof of privacy."
)
PARETO = (
    "★ marks the Pareto front: no other setting is as good in accuracy, gap and ε, and better in "
    "one. It describes the test rows, and plays no part in a recommendation."
)


_QUOTE = "Quote this, in place of its own ε, for a model picked from the sweep."


def setting(report: Report) -> str:
    run = max(report["runs"], key=lambda one: len(one["data"]["clients"]))  # not a pooled one
    data, partition = report["data"], run["training"].get("partition", "iid")
    training, test = wording.sizes(data)
    sites = counted(len(run["data"]["clients"]), "site") + f" ({partition})" * (partition != "iid")
    return (
        f"{counted(len(report['runs']), 'run')} on {data['name']}: {data['target']} by "
        f"{' and '.join(data['sensitive'])}. {sites}, "
        f"{training}, {data['validation_rows']:,} validation rows, "
        f"{test}, {counted(len(report['seeds']), 'seed')}."
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def mean_text(spread: Report) -> str:
    deviation = "" if spread["deviation"] is None else f" ± {figure(spread['deviation'])}"
    return figure(spread["mean"]) + deviation


def outcomes(row: Report) -> str:
    """How the seeds of a setting fared against their target."""
    tally: Counter[str] = Counter(row["verdicts"])
    counts = [f"{count}\N{NO-BREAK SPACE}{verdict}" for verdict, count in tally.items()]
    return ", ".join([*counts, *(["predicts one class"] if row["one_class"] else [])])


def spread_meaning(report: Report) -> str:
    if len(report["seeds"]) == 1:
        return "With one seed there are no error bars: each run's own report has intervals."
    partition = "and the partition, but not" if report.get("redraw") else "but not the partition or"
    return (
        "Figures are means over seeds on test rows. ± and error bars are one standard deviation "
        f"between seeds. They cover the start, the batches and the noise, {partition} the choice "
        "of test rows: each run's own report has intervals for that."
    )


def curves_meaning(report: Report) -> str:
    rows = "the validation" if report["data"].get("validation_rows") else "a sample of the test"
    partition = "and the partition" if report.get("redraw") else "but not the partition"
    bands = (
        "A line is the mean over seeds, until the first of them stops. A band is one standard "
        f"deviation between seeds, which covers the start, the batches and the noise, {partition}."
    )
    return (
        f"The shared model by round, on {rows} rows. {BEFORE_THE_CLOSING} A round of one method "
        f"may hold more training than that of another. {bands * (len(report['seeds']) > 1)}"
    ).strip()


def comparison_table(report: Report) -> tuple[str, list[str], list[list[str]]] | None:
    """A sentence, a header and rows. A sweep of one method has none."""
    if not (found := report.get("comparisons")):
        return None
    shown = ["accuracy", *map(metric_of, report["criteria"])]
    meaning = (
        f"Each method less {title_of(found[0]['baseline'])} with the same seed, as the mean over "
        "seeds. From two seeds up, the brackets hold its 95% interval, which covers what the error "
        "bars cover. An interval that includes 0 shows no difference."
    )
    rows = [
        [Setting.of_row(row).budget, Setting.of_row(row).model]
        + [difference_text(row[name]) for name in shown]
        for row in found
    ]
    return meaning, ["Budget", "Model", *(METRICS[name].title for name in shown)], rows


def choice_meaning(report: Report) -> str:
    goal = report["goal"]
    gap = METRICS[metric_of(goal["criterion"])].title.lower()
    wanted = (
        "the most accurate run, however unfair, since no fairness target was set"
        if goal["max_gap"] is None
        else f"a run fitted for the strictest target, {gap} {goal['max_gap']:g}: the most accurate "
        "within that gap, or else nearest it"
    )
    return (
        f"For each ε the sweep recommends {wanted}. It chooses on validation rows, whose exact "
        "figures lie outside ε, as do those of the test rows."
    )


def verdicts(report: Report) -> list[Verdict]:
    chosen = [_recommended(report, one) for one in report["recommendations"]]
    if not chosen:
        return [_nothing_recommended(report, "Choice"), privacy(report)]
    served = {Setting.of_row(one).budget for one in report["recommendations"]}
    budgets = dict.fromkeys(Setting.of_row(row).budget for row in report["settings"])
    unserved = [_nothing_recommended(report, f"At {one}") for one in budgets if one not in served]
    return [*chosen, *unserved, privacy(report)]


def privacy(report: Report) -> Verdict:
    spent = report["privacy"]
    if spent is None:
        headline = "The sweep as a whole has no privacy guarantee"
        return Verdict("Privacy", "bad", headline, report["no_guarantee"])
    composed = Verdict(
        "Privacy",
        "neutral",
        f"Composed ε = {epsilon_text(spent['epsilon'])}, δ = {delta_text(spent['delta'])}"
        + wording.colluders_text(spent),
        f"For a {'person' if wording.protects_people(spent) else 'row'} at one site, over "
        f"{counted(spent['trainings'], 'training')}, any that failed included. "
        + " ".join(filter(None, [_QUOTE, wording.noise_assumption(spent), *across_runs(spent)])),
    )
    return with_schema(composed, spent)


def _recommended(report: Report, choice: Report) -> Verdict:
    run = next(run for run in report["runs"] if run["name"] == choice["run"])
    criterion, goal = report["goal"]["criterion"], report["goal"]["max_gap"]
    chosen, metric = Setting.of_row(choice), metric_of(criterion)
    detail = f"Accuracy on test rows: {figure(run['accuracy'])}. "
    tone: Tone = "neutral"
    if target := run.get("fair_target"):
        tone = of_target(target).tone
        detail += f"{wording.verdict(target)} "
    if chosen.fair != criterion:
        detail += f"{METRICS[metric].title}: {figure(run['fairness'][metric])}. "
    if choice["within_goal"] is False:
        tone = "bad" if tone == "bad" else "caution"
        hidden = isinstance(run["fairness"][metric], Hidden)
        there = Hidden() if hidden else choice["validation_gap"]
        detail += (
            f"The validation rows do not show it within the goal of {goal:g} for all groups: "
            f"its gap there is {figure(there)}. "
            if chosen.target == (criterion, goal)
            else f"It was not fitted for the goal of {goal:g}: no such run gave a useful model. "
        )
    topic = f"Best at {chosen.budget}" if chosen.dp_epsilon else "Best without DP"
    return Verdict(topic, tone, chosen.model, f"{detail}Folder: runs/{run['name']}")


def _nothing_recommended(report: Report, topic: str) -> Verdict:
    reason = (
        "On the validation rows, no shared model beats guessing and has a gap that can be measured."
        if report["data"]["validation_rows"]
        else "No rows were set aside for validation, and test rows must not choose a model."
    )
    return Verdict(topic, "caution", "No run is recommended", reason)
