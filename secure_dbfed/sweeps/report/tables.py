"""The cells, tables and captions that a sweep's page and its LaTeX table share."""

from secure_dbfed.errors import listing
from secure_dbfed.registry import title_of
from secure_dbfed.report.blocks import (
    Column,
    Table,
    word_columns,
)
from secure_dbfed.report.wording import (
    GAPS,
    METRICS,
    counted,
    figure,
    sizes,
)
from secure_dbfed.sweeps.report.sections import (
    Difference,
    SettingResult,
    SweepReport,
)


def setting(report: SweepReport) -> str:
    assert report.data is not None
    run = max(report.runs, key=lambda one: len(one.data.clients))  # not a pooled one
    data, partition = report.data, run.training.partition
    training, test = sizes(data)
    sites = counted(len(run.data.clients), "site") + f" ({partition})" * (partition != "iid")
    return (
        f"{counted(len(report.runs), 'run')} on {data.name}: {data.target} by "
        f"{' and '.join(data.sensitive)}. {sites}, {training}, {data.validation_rows:,} "
        f"validation rows, {test}, {counted(len(report.seeds), 'seed')}."
        + " Under DP, these counts are approximate." * is_noised(report)
        + _held_back(report)
    )


def _held_back(report: SweepReport) -> str:
    if not (runs := [run for run in report.runs if run.data.held_back]):
        return ""
    data, which = runs[0].data, "the runs" if len(runs) == len(report.runs) else "some runs"
    others = [run.data.training_rows for run in report.runs if not run.data.held_back]
    return (
        f" To aim for the recall without DP, {which} held back {data.held_back:.0%} of the rows, "
        f"and trained on {data.training_rows:,}"
        + (f" where the others had about {others[0]:,}." if others else ".")
    )


def figure_text(row: SettingResult, metric: str) -> str:
    spread = row.spread(metric)
    deviation = "" if spread.deviation is None else f" ± {figure(spread.deviation)}"
    return figure(spread.mean) + deviation + " †" * (metric in row.unmeasured_groups)


def left_out_meaning(report: SweepReport) -> str:
    each = (names for row in report.settings for names in row.unmeasured_groups.values())
    if not (groups := listing(dict.fromkeys(name for names in each for name in names), 20)):
        return ""
    return (
        f" † marks a gap that may be larger, since it leaves out some of the groups {groups}, "
        "which have too few test rows to measure."
    )


def difference_text(difference: Difference) -> str:
    if not isinstance(difference.mean, float):
        return figure(difference.mean)
    ends = " to ".join(f"{end:+z.3f}" for end in difference.interval or ())
    return f"{difference.mean:+z.3f}" + f" ({ends})" * bool(ends)


def spread_meaning(report: SweepReport) -> str:
    if len(report.seeds) == 1:
        return "With one seed there are no error bars: each run's own report has intervals."
    partition = "and the partition, but not" if report.redraw else "but not the partition or"
    return (
        "Figures are means over seeds on test rows. ± and error bars are one standard deviation "
        f"between seeds. They cover the start, the batches and the noise, {partition} the choice "
        "of test rows: each run's own report has intervals for that."
    )


def is_noised(report: SweepReport) -> bool:
    return any(run.privacy and run.privacy.extra_epsilon for run in report.runs)


def comparison_table(report: SweepReport) -> tuple[str, Table]:
    """With a sentence that explains it. A sweep of one method has none."""
    metrics = ["accuracy", *report.gaps]
    meaning = (
        f"Each method less {title_of(report.comparisons[0].baseline)} with the same seed, as the "
        "mean over seeds. From two seeds up, the brackets hold its 95% interval, which covers what "
        "the error bars cover. An interval that includes 0 shows no difference."
        + " It is never narrower than the noised counts allow."
        * is_noised(report)
    )
    rows = [
        [
            row.setting.budget,
            row.setting.model,
            *(difference_text(getattr(row, n)) for n in metrics),
        ]
        for row in report.comparisons
    ]
    titles = [METRICS[name].title for name in metrics]
    return meaning, Table([*word_columns("Budget", "Model"), *titles], rows, dense=True)


def alternatives_table(report: SweepReport) -> tuple[str, Table]:
    """With a sentence that explains it. All gaps are shown, since one may grow as another falls."""
    meaning = (
        "Each model less the same one with those inputs, as the mean over seeds. A negative change "
        "is a cost in accuracy and AUC, and a gain in a gap. From two seeds up, the brackets hold "
        "its 95% interval, which covers what the error bars cover, and an interval that includes 0 "
        "shows no change. Other inputs may stand in for a dropped one."
    )
    titles = {"accuracy": Column("Accuracy"), "auc": Column("AUC", page_only=True)}
    titles |= {n: Column(METRICS[n].title, page_only=n not in report.gaps) for n in GAPS}
    rows = [
        [row.setting.budget, row.setting.model, *(difference_text(getattr(row, n)) for n in titles)]
        for row in report.alternatives
    ]
    return meaning, Table([*word_columns("Budget", "Model"), *titles.values()], rows, dense=True)
