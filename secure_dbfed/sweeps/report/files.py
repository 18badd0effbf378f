"""The tables, plots and page of a sweep, all made from its report."""

from collections.abc import Iterator

from secure_dbfed.parts import Hidden, Part, only_shared
from secure_dbfed.report.drawing import image
from secure_dbfed.report.html import page
from secure_dbfed.report.shareable import shareable
from secure_dbfed.report.wording import METRICS, USUAL
from secure_dbfed.storage import to_csv
from secure_dbfed.sweeps.report import plots
from secure_dbfed.sweeps.report.latex import summary_table
from secure_dbfed.sweeps.report.page import sweep_page
from secure_dbfed.sweeps.report.sections import SweepReport
from secure_dbfed.sweeps.report.summary import alternatives, figures_by_setting, paired_differences

PAGE, PLOTS, LATEX = "report.html", "plots", "summary.tex"

_Row = dict[str, object]


def sweep_files(report: SweepReport, config: str) -> dict[str, str | bytes]:
    """Each file's content, by its path in the folder. `config` is the text of config.toml."""
    files: dict[str, str | bytes] = {}
    for name, rows_of in TABLES.items():
        if not (rows := list(rows_of(report))):
            continue
        for row in rows:
            row["variant"] = row.pop("variant")  # last, so that the other columns keep their places
        files[name] = to_csv(list(rows[0]), (list(row.values()) for row in rows))
    return files | shared_files(report, config)


def shared_files(exact: SweepReport, config: str) -> dict[str, str | bytes]:
    """The page, the plots and the table for LaTeX."""
    report = shareable_sweep(exact)
    files: dict[str, str | bytes] = {LATEX: summary_table(report)}
    drawings = {}
    for name, figure in plots.figures(report).items():
        drawn = {kind: image(figure, kind) for kind in ("png", "svg", "pdf")}
        files |= {f"{PLOTS}/{name}.{kind}": content for kind, content in drawn.items()}
        if any(map(plots.has_points, figure.axes)):
            drawings[name] = drawn["svg"]
    return files | {PAGE: page("Sweep report", sweep_page(report, config, drawings))}


def shareable_sweep(exact: SweepReport) -> SweepReport:
    """Its figures are worked out again, from runs whose small cells are hidden."""
    report = only_shared(exact)
    report.runs = list(map(shareable, exact.runs))
    settings = figures_by_setting(report.runs)
    for row, stated in zip(settings, report.settings, strict=True):
        row.pareto, row.leakage = stated.pareto, stated.leakage
        row.validation_withheld = stated.validation_withheld
    report.settings, report.comparisons = settings, paired_differences(report.runs)
    report.alternatives = alternatives(report.runs)
    for choice in report.recommendations:
        if isinstance(report.run(choice.run).metric(report.goal.metric), Hidden):
            choice.validation_gap = Hidden()
    return only_shared(report)


def _runs(report: SweepReport) -> Iterator[_Row]:
    recommended = {choice.run for choice in report.recommendations}
    on_front = {name for row in report.settings if row.pareto for name in row.runs}
    for run in report.runs:
        yield {
            "name": run.name,
            **run.setting._asdict(),
            "seed": run.training.seed,
            "epsilon_spent": run.privacy and run.privacy.epsilon,
            **{name: run.metric(name) for name in METRICS},
            "verdict": run.fair_target and run.fair_target.verdict,
            "one_class": run.fair_target and run.fair_target.one_class,
            **{f"validation_{n}": run.validation and run.validation.metric(n) for n in USUAL},
            "pareto": run.name in on_front,
            "recommended": run.name in recommended,
            "auc": run.auc,
            "leakage": run.leakage and run.leakage.auc,
        }


def _settings(report: SweepReport) -> Iterator[_Row]:
    for row in report.settings:
        yield {
            **row.setting._asdict(),
            "seeds": len(row.runs),
            **_spreads(row, *USUAL),
            "pareto": row.pareto,
            **_spreads(row, "auc", "leakage"),
        }


def _groups(report: SweepReport) -> Iterator[_Row]:
    for row in report.settings:
        for group in row.groups:
            spreads = _spreads(group, "accuracy", "accuracy_lost_to_dp", "auc")
            yield {**row.setting._asdict(), "group": group.name, "rows": group.rows, **spreads}


def _alternatives(report: SweepReport) -> Iterator[_Row]:
    for row in report.alternatives:
        found: _Row = {
            **row.setting._asdict(),
            "dropped": ", ".join(row.dropped),
            "seeds": row.seeds,
        }
        for name in (*USUAL, "auc"):
            low, high = (change := getattr(row, name)).interval or (None, None)
            found |= {f"{name}_change": change.mean, f"{name}_low": low, f"{name}_high": high}
        yield found


def _spreads(row: Part, *names: str) -> _Row:
    return {f"{name}_{part}": value for name in names for part, value in getattr(row, name)}


TABLES = {
    "runs.csv": _runs,
    "summary.csv": _settings,
    "groups.csv": _groups,
    "alternatives.csv": _alternatives,
}
