"""What a sweep leaves: its report, tables, plots and page."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from secure_dbfed.data.examples import Dataset
from secure_dbfed.notices import Code, Notice
from secure_dbfed.storage import to_json, write_atomically
from secure_dbfed.store.private import make_folder
from secure_dbfed.store.report import Section
from secure_dbfed.sweeps.folder import SweepFolder
from secure_dbfed.sweeps.plan import SweepPlan
from secure_dbfed.sweeps.report import summary
from secure_dbfed.sweeps.report.choice import recommendations
from secure_dbfed.sweeps.report.files import LATEX, PAGE, PLOTS, TABLES, sweep_files
from secure_dbfed.sweeps.report.sections import (
    Failure,
    Goal,
    Leakage,
    SweepData,
    SweepReport,
    SweptRun,
)
from secure_dbfed.sweeps.spending import spent_privacy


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
    finished: Sequence[Section],
    failed: Sequence[Section],
    has_test_file: bool,
) -> None:
    runs = [SweptRun.model_validate(run) for run in finished]
    failures = [Failure.model_validate(failure) for failure in failed]
    privacy, no_guarantee = spent_privacy(folder, plan, dataset, has_test_file=has_test_file)
    criterion = plan.criteria[0]
    of_it = (target for target in plan.targets if target.criterion == criterion)
    strictest = max(of_it, key=lambda target: target.excess(0.5), default=None)
    goal = Goal(criterion=criterion, **(strictest.bounds if strictest else {"max_gap": None}))
    validation_rows = len(dataset.validation or ())
    if counted := dataset.survey.total:  # under DP, what the noisy training rows suggest
        validation_rows = math.ceil(counted * plan.validation / (1 - plan.validation))
    notices = summary.sweep_notices(runs, failures)
    report = SweepReport(
        format_version=1,
        kind="sweep",
        data=SweepData(**runs[0].data.content(), validation_rows=validation_rows) if runs else None,
        seeds=list(plan.seeds),
        redraw=plan.redraw,
        criteria=list(plan.criteria),
        privacy=privacy,
        no_guarantee=no_guarantee,
        goal=goal,
        recommendations=recommendations(runs, criterion, strictest),
        settings=summary.summarise(runs, plan.criteria),
        comparisons=summary.paired_differences(runs),
        failures=failures,
        warnings=list(map(str, notices)),
        notices=notices,
        runs=runs,
    )
    if alternatives := summary.alternatives(runs):
        report.alternatives = alternatives
    if not folder.is_shareable:  # the leakage is an exact figure of the rows
        _note_leakage(folder, plan, report)
    _write(folder.path, plan, report)


def add_leakage(folder: SweepFolder, plan: SweepPlan) -> Section:
    """Write the results again with what an audit has measured. No run is trained or retried."""
    report = SweepReport.model_validate(folder.read_report())
    _note_leakage(folder, plan, report)
    _write(folder.audited, plan, report)
    return report.content()


def _note_leakage(folder: SweepFolder, plan: SweepPlan, report: SweepReport) -> None:
    measured = {}
    for run in report.runs:
        if (training := plan.training_of(run.name)) and (own := folder.read_leakage(training.name)):
            run.leakage = Leakage(**own.model_dump(exclude={"format_version"}))
        measured[run.name] = run.leakage.auc if run.leakage else None
    for row in report.settings:
        row.leakage = summary.spread([measured[name] for name in row.runs])


def _write(to: Path, plan: SweepPlan, report: SweepReport) -> None:
    for name, content in (sweep_files(report, plan.to_toml()) if report.runs else {}).items():
        make_folder((to / name).parent)
        write_atomically(to / name, content)
    write_atomically(to / "report.json", to_json(report.content()))


def remove_results(folder: SweepFolder) -> None:
    for name in (folder.report.name, PAGE, LATEX, *TABLES):
        (folder.path / name).unlink(missing_ok=True)
    shutil.rmtree(folder.path / PLOTS, ignore_errors=True)
