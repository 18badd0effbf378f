"""`secure-dbfed report`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import show, warn, warn_of, write_new
from secure_dbfed.errors import InputError


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Folders of train, adapt or evaluate.")
    ],
    out: Annotated[Path | None, typer.Option(help="A folder to write the report to.")] = None,
    private_out: options.PrivateOut = None,
    as_json: options.Json = False,
) -> None:
    """Show a run or an evaluation again, or several side by side."""
    from secure_dbfed.report.audit.findings import read_audit
    from secure_dbfed.report.audit.sections import (
        audit_verdict,
        verdicts_compared,
        verdicts_section,
    )
    from secure_dbfed.report.audit.summary import graded
    from secure_dbfed.report.blocks import Text
    from secure_dbfed.report.comparison import describe_comparison
    from secure_dbfed.report.protection import total_text
    from secure_dbfed.results.pages import describe_report, page_of
    from secure_dbfed.results.totals import total_of_reports
    from secure_dbfed.storage import to_json
    from secure_dbfed.store.folder import RunFolder, is_sweep
    from secure_dbfed.store.report import Noticed

    if len(runs) == 1 and is_sweep(runs[0]):
        _report_sweep(runs[0], out, as_json)
        return
    short = [path.resolve().name for path in runs]
    names = short if len(set(short)) == len(runs) else [str(path) for path in runs]
    if len(set(names)) < len(runs):
        raise InputError("A run is given twice. Name each folder once.")
    folders = {name: RunFolder(path, private_out) for name, path in zip(names, runs, strict=True)}
    reports = {name: folder.read_report() for name, folder in folders.items()}
    if private_out and not any(folder.has_private for folder in folders.values()):
        folders[names[0]].require_private()
    stored = {n: read_audit(f.audit) if f.has_private else ([], []) for n, f in folders.items()}
    audits = {name: verdicts for name, (verdicts, _) in stored.items()}
    for name, verdicts in audits.items():
        if verdicts and not folders[name].is_split:
            reports[name]["audit"] = verdicts
    first = reports[names[0]]
    result: dict[str, Any]
    result = first if len(runs) == 1 else {"format_version": 1, "runs": list(reports.values())}

    try:  # so that nothing of a damaged report is printed or written
        if len(runs) == 1:
            found = graded(*stored[names[0]])
            blocks = [*describe_report(first), *verdicts_section(found)]
            blocks += [audit_verdict(found)] * bool(found)
        else:
            blocks = list(describe_comparison(reports))
            if any(one["privacy"] for one in reports.values()):
                total = total_of_reports(dict(zip(runs, reports.values(), strict=True)))
                result["total_privacy"] = total.content()
                blocks.append(Text(f"If these runs used the same rows: {total_text(total)}"))
            blocks += verdicts_compared({name: graded(*one) for name, one in stored.items()})
        text = to_json(result)
        page = page_of(folders[names[0]]) if out and len(runs) == 1 else None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        where = " or ".join(str(folder.report) for folder in folders.values())
        remedies = " ".join(folder.remedy(folder.report) for folder in folders.values())
        raise InputError(f"{where} lacks or garbles a field ({error}). {remedies}") from error
    if out:
        write_new(out / "report.json", text)
        if page:
            write_new(out / "report.html", page)
    # A private run's verdicts come from exact rows, so they are shown but never written.
    for name, verdicts in audits.items():
        if verdicts:
            reports[name]["audit"] = verdicts
    show(result, as_json, lambda _: blocks)
    for name, one in reports.items():
        notices = Noticed.model_validate(one).notices
        warn(notices if len(runs) == 1 else [own.of_one(name) for own in notices])


def _report_sweep(path: Path, out: Path | None, as_json: bool) -> None:
    from secure_dbfed.storage import to_json
    from secure_dbfed.sweeps.folder import SweepFolder
    from secure_dbfed.sweeps.report.page import describe_sweep

    result = SweepFolder(path).read_report()
    if out:
        write_new(out / "report.json", to_json(result))
        if result["runs"]:  # drawn anew, since an older page may show small cells
            from secure_dbfed.sweeps.report.files import PAGE, shared_files
            from secure_dbfed.sweeps.report.sections import SweepReport

            config = SweepFolder(path).config.read_text("utf-8")
            write_new(
                out / PAGE, str(shared_files(SweepReport.model_validate(result), config)[PAGE])
            )
    show(result, as_json, describe_sweep)
    warn_of(result)
