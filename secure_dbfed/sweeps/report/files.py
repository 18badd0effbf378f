"""The tables, plots and page of a sweep, all made from its report."""

from base64 import b64encode

from secure_dbfed.report import scores, verdict
from secure_dbfed.report.drawing import image
from secure_dbfed.report.html import render
from secure_dbfed.report.shareable import shareable
from secure_dbfed.report.wording import METRICS, Report, metric_value
from secure_dbfed.storage import to_csv
from secure_dbfed.store.report import notices_in
from secure_dbfed.sweeps.report import plots, words
from secure_dbfed.sweeps.report.comparison import paired_differences
from secure_dbfed.sweeps.report.latex import summary_table
from secure_dbfed.sweeps.report.summary import GAPS, Setting, figures_by_setting, own_notices

PAGE, PLOTS, LATEX = "report.html", "plots", "summary.tex"
_PARTS = ("mean", "deviation")


def sweep_files(report: Report, config: str) -> dict[str, str | bytes]:
    """Each file's content, by its path in the folder. `config` is the text of config.toml."""
    files: dict[str, str | bytes] = {}
    for name, rows_of in TABLES.items():
        # Last, so that the other columns keep their places.
        rows = [
            dict(sorted(row.items(), key=lambda cell: cell[0] == "variant"))
            for row in rows_of(report)
        ]
        files[name] = to_csv(list(rows[0]), (list(row.values()) for row in rows))
    return files | shared_files(report, config)


def shared_files(report: Report, config: str) -> dict[str, str | bytes]:
    """The page and the plots, from runs whose small cells are hidden."""
    runs = [shareable(run) for run in report["runs"]]
    pairs = zip(report["settings"], figures_by_setting(runs), strict=True)
    report = report | {
        "runs": runs,
        "settings": [exact | shown for exact, shown in pairs],
        "comparisons": paired_differences(runs),
        "notices": notices_in(report),
    }
    files: dict[str, str | bytes] = {LATEX: summary_table(report)}
    drawings = {}
    for name, figure in plots.figures(report).items():
        drawn = {kind: image(figure, kind) for kind in ("png", "svg", "pdf")}
        files |= {f"{PLOTS}/{name}.{kind}": content for kind, content in drawn.items()}
        drawings[name] = b64encode(drawn["svg"]).decode()
    verdicts = [*words.verdicts(report), verdict.of_encryption(_federated(report))]
    files[PAGE] = render(
        "sweep.html",
        report=report,
        config=config,
        verdicts=verdicts,
        drawings=drawings,
        federated=_federated(report),
        runs={run["name"]: run for run in report["runs"]},
        words=words,
        mix=plots.first_mix(report),
        setting_of=Setting.of_row,
        gaps=GAPS,
        own_warnings=own_notices(report["runs"]),
    )
    return files


def _federated(report: Report) -> Report:
    """A run that speaks for the encryption of all: local runs send nothing to encrypt."""
    runs: list[Report] = report["runs"]
    return next((run for run in runs if run["method"] != "local"), runs[0])


def _runs(report: Report) -> list[Report]:
    recommended = {choice["run"] for choice in report["recommendations"]}
    on_front = {name for row in report["settings"] if row["pareto"] for name in row["runs"]}
    return [
        {
            "name": run["name"],
            **Setting.of_run(run)._asdict(),
            "seed": run["training"]["seed"],
            "epsilon_spent": run["privacy"] and run["privacy"]["epsilon"],
            **{name: metric_value(run, name) for name in METRICS},
            "verdict": (run.get("fair_target") or {}).get("verdict"),
            "one_class": (run.get("fair_target") or {}).get("one_class"),
            **{
                f"validation_{name}": run["validation"] and metric_value(run["validation"], name)
                for name in ("accuracy", *GAPS)
            },
            "pareto": run["name"] in on_front,
            "recommended": run["name"] in recommended,
            "auc": scores.value(run, "auc"),
            "leakage": run.get("leakage", {}).get("auc"),
        }
        for run in report["runs"]
    ]


def _settings(report: Report) -> list[Report]:
    return [
        Setting.of_row(row)._asdict()
        | {"seeds": len(row["runs"])}
        | _spreads(row, "accuracy", *GAPS)
        | {"pareto": row["pareto"]}
        | _spreads(row, "auc", "leakage")
        for row in report["settings"]
    ]


def _groups(report: Report) -> list[Report]:
    return [
        Setting.of_row(row)._asdict()
        | {"group": group["name"], "rows": group["rows"]}
        | _spreads(group, "accuracy", "accuracy_lost_to_dp", "auc")
        for row in report["settings"]
        for group in row["groups"]
    ]


def _spreads(row: Report, *names: str) -> Report:
    return {f"{name}_{part}": row[name][part] for name in names for part in _PARTS}


TABLES = {"runs.csv": _runs, "summary.csv": _settings, "groups.csv": _groups}
