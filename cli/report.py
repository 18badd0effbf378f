"""`secure-dbfed report`."""

from pathlib import Path
from typing import Annotated

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import show, warn, write_new
from secure_dbfed.errors import InputError


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders that train wrote.")],
    out: Annotated[Path | None, typer.Option(help="A folder to write report.json to.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show a run again, or several side by side."""
    from secure_dbfed.reporting.terminal import show_comparison, show_report
    from secure_dbfed.runs.folder import DAMAGED, RunFolder
    from secure_dbfed.storage import to_json

    distinct = len({path.name for path in runs}) == len(runs)
    reports = {path.name if distinct else str(path): RunFolder(path).read_report() for path in runs}
    first = next(iter(reports.values()))
    result = first if len(runs) == 1 else {"format_version": 1, "runs": list(reports.values())}
    try:
        if out:
            write_new(out / "report.json", to_json(result))
        if len(runs) == 1:
            show(result, as_json, show_report)
            warn(first["warnings"])
        else:
            show(result, as_json, lambda console, _: show_comparison(console, reports))
            warn(f"{name}: {text}" for name, one in reports.items() for text in one["warnings"])
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"A report.json lacks or garbles {error}. {DAMAGED}") from error
