"""`secure-dbfed report`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import show, warn, warn_of, write_new
from secure_dbfed.errors import InputError


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[Path | None, typer.Option(help="A folder to write the report to.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show a run again, or several side by side."""
    from rich.console import Console

    from secure_dbfed.adaptation.report.terminal import show_any_report
    from secure_dbfed.report.audit.findings import read_verdicts
    from secure_dbfed.report.audit.terminal import show_verdicts
    from secure_dbfed.report.terminal import plain, show_comparison
    from secure_dbfed.report.totals import total_text
    from secure_dbfed.results.totals import total_of_reports
    from secure_dbfed.storage import to_json
    from secure_dbfed.store.folder import RunFolder
    from secure_dbfed.store.report import notices_in
    from secure_dbfed.sweeps.folder import SweepFolder

    if len(runs) == 1 and SweepFolder(runs[0]).manifest.exists():
        _report_sweep(runs[0], out, as_json)
        return
    short = [path.resolve().name for path in runs]
    names = short if len(set(short)) == len(runs) else [str(path) for path in runs]
    if len(set(names)) < len(runs):
        raise InputError("A run is given twice. Name each folder once.")
    reports = {name: RunFolder(path).read_report() for name, path in zip(names, runs, strict=True)}
    audits = {n: read_verdicts(RunFolder(path).audit) for n, path in zip(names, runs, strict=True)}
    for name, verdicts in audits.items():
        if verdicts:
            reports[name]["audit"] = verdicts
    first = reports[names[0]]
    result: dict[str, Any]
    result = first if len(runs) == 1 else {"format_version": 1, "runs": list(reports.values())}

    def render(console: Console, _: object) -> None:
        if len(runs) == 1:
            show_any_report(console, first)
        else:
            show_comparison(console, reports)
        if total := result.get("total_privacy"):
            console.print(plain(f"If these runs used the same rows: {total_text(total)}"))
        show_verdicts(console, audits)

    try:  # a trial, so that nothing of a damaged report is printed or written
        if len(runs) > 1 and any(one["privacy"] for one in reports.values()):
            result["total_privacy"] = total_of_reports(
                dict(zip(runs, reports.values(), strict=True))
            )
        render(Console(quiet=True), result)
        text = to_json(result)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        where = " or ".join(str(RunFolder(path).report) for path in runs)
        remedies = " ".join(RunFolder(path).remedy(RunFolder(path).report) for path in runs)
        raise InputError(f"{where} lacks or garbles a field ({error}). {remedies}") from error
    if out:
        write_new(out / "report.json", text)
        if len(runs) == 1:
            write_new(out / "report.html", _page(runs[0], first, audits[names[0]]))
    show(result, as_json, render)
    for name, one in reports.items():
        warn(own if len(runs) == 1 else own.of_one(name) for own in notices_in(one))


def _page(path: Path, report: dict[str, Any], verdicts: list[dict[str, Any]]) -> str:
    from secure_dbfed.adaptation.report.page import adapt_page
    from secure_dbfed.adaptation.report.words import is_adaptation
    from secure_dbfed.report.html import run_page
    from secure_dbfed.store.folder import RunFolder

    folder = RunFolder(path)
    config = folder.config.read_text("utf-8")
    if is_adaptation(report):
        return adapt_page(report, config, folder.read_feature_plot(), {"findings": verdicts})
    if "card" not in report:
        from secure_dbfed.results.card import found_in

        report = report | {"card": found_in(folder)}
    return run_page(report, config, {"findings": verdicts})


def _report_sweep(path: Path, out: Path | None, as_json: bool) -> None:
    from secure_dbfed.storage import to_json
    from secure_dbfed.sweeps.folder import SweepFolder
    from secure_dbfed.sweeps.report.terminal import show_sweep

    result = SweepFolder(path).read_report()
    if out:
        write_new(out / "report.json", to_json(result))
        if result["runs"]:  # drawn anew, since an older page may show small cells
            from secure_dbfed.sweeps.report.files import PAGE, shared_files

            config = SweepFolder(path).config.read_text("utf-8")
            write_new(out / PAGE, str(shared_files(result, config)[PAGE]))
    show(result, as_json, show_sweep)
    warn_of(result)
