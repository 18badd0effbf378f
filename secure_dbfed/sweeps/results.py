"""What a sweep leaves: its report, tables, plots and page."""

import shutil
from collections.abc import Sequence

from secure_dbfed.data.examples import Dataset
from secure_dbfed.notices import Code, Notice
from secure_dbfed.report.wording import Report
from secure_dbfed.storage import to_json, write_atomically
from secure_dbfed.store.folder import make_folder
from secure_dbfed.sweeps.folder import SweepFolder
from secure_dbfed.sweeps.plan import SweepPlan
from secure_dbfed.sweeps.report import summary
from secure_dbfed.sweeps.report.choice import recommendations
from secure_dbfed.sweeps.report.comparison import paired_differences
from secure_dbfed.sweeps.report.files import LATEX, PAGE, PLOTS, TABLES, sweep_files
from secure_dbfed.sweeps.spending import composed_privacy


def origin_note(plan: SweepPlan) -> Notice:
    """For each run's own report, which may be read apart from the sweep's."""
    return Notice.of(
        Code.PART_OF_SWEEP,
        "This run is part of a sweep, whose other runs on the same rows add to any ε stated here. "
        f"Its rows were split with seed {plan.seeds[0]}, and {100 * plan.validation:g}% of the "
        "training rows were set aside for validation. To reproduce it, repeat the sweep.",
    )


def write_results(
    folder: SweepFolder,
    plan: SweepPlan,
    dataset: Dataset,
    runs: Sequence[Report],
    failures: Sequence[Report],
) -> None:
    privacy, no_guarantee = composed_privacy(folder, plan.trainings, dataset)
    if privacy and plan.redraw and len(plan.seeds) > 1:
        privacy, no_guarantee = (
            None,
            (
                "Its seeds moved rows between sites, so no site's ledgers add up to what a row has "
                "spent. A run's own ε speaks for that run alone."
            ),
        )
    settings = summary.summarise(runs, plan.criteria)
    criterion = plan.criteria[0]
    goal = min((target.max_gap for target in plan.targets), default=None)
    validation_rows = len(dataset.validation or ())
    notices = summary.sweep_notices(runs, failures)
    report = {
        "format_version": 1,
        "kind": "sweep",
        "data": runs[0]["data"] | {"validation_rows": validation_rows} if runs else None,
        "seeds": list(plan.seeds),
        "redraw": plan.redraw,
        "criteria": plan.criteria,
        "privacy": privacy,
        "no_guarantee": no_guarantee,
        "goal": {"criterion": criterion, "max_gap": goal},
        "recommendations": recommendations(runs, criterion, goal),
        "settings": settings,
        "comparisons": paired_differences(runs),
        "failures": list(failures),
        "warnings": list(map(str, notices)),
        "notices": [notice.content() for notice in notices],
        "runs": list(runs),
    }
    _write(folder, plan, report)


def add_leakage(folder: SweepFolder, plan: SweepPlan) -> Report:
    """Write the results again with what an audit has measured. No run is trained or retried."""
    _write(folder, plan, folder.read_report())
    return folder.read_report()


def _write(folder: SweepFolder, plan: SweepPlan, report: Report) -> None:
    def leakage(run: str) -> Report:
        training = plan.training_of(run)
        found = folder.read_leakage(training.name) if training else None
        return {"leakage": found.model_dump(exclude={"format_version"})} if found else {}

    runs = [run | leakage(run["name"]) for run in report["runs"]]
    measured = {run["name"]: run.get("leakage", {}).get("auc") for run in runs}
    settings = [
        row | {"leakage": summary.spread([measured[name] for name in row["runs"]])}
        for row in report["settings"]
    ]
    report = report | {"runs": runs, "settings": settings}
    for name, content in (sweep_files(report, plan.to_toml()) if runs else {}).items():
        make_folder((folder.path / name).parent)
        write_atomically(folder.path / name, content)
    write_atomically(folder.report, to_json(report))


def remove_results(folder: SweepFolder) -> None:
    for name in (folder.report.name, PAGE, LATEX, *TABLES):
        (folder.path / name).unlink(missing_ok=True)
    shutil.rmtree(folder.path / PLOTS, ignore_errors=True)
