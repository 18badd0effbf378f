"""`secure-dbfed evaluate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import require_new, show, warn_of, write_new


@options.with_settings(options.READING)
def evaluate(
    run: options.RunPath,
    data: Annotated[
        Path,
        typer.Option(
            help="Rows that the model was not trained on, with the target and the groups."
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(help="A folder for report.json; report draws its page.")
    ] = None,
    sensitive: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="Compare the groups of any column; repeat to cross. Default: those of training.",
        ),
    ] = None,
    bins: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=CUTS", help="Cut a numeric group, as in age=30,50; repeats."),
    ] = None,
    importance: Annotated[
        bool, typer.Option("--importance", help="Rank the input columns by shuffling each.")
    ] = False,
    accept: options.Accept = None,
    client: options.Client = None,
    device: options.Device = None,
    as_json: options.Json = False,
    **given: Any,
) -> None:
    """Measure a run's accuracy and fairness on labelled rows that it was not trained on."""
    if out:
        require_new(out / "report.json")
    from secure_dbfed.inference.loading import load
    from secure_dbfed.progress import showing_progress
    from secure_dbfed.results.pages import describe_report
    from secure_dbfed.storage import to_json

    loaded = load(run, device=device or "auto")
    asked = options.stated(given | {"sensitive": sensitive, "bins": bins, "accept": accept})
    with showing_progress(importance):
        report = loaded.evaluate(data, client=client, importance=importance, **asked)
    if out:
        write_new(out / "report.json", to_json(report))
    show(report, as_json, describe_report)
    warn_of(report)
