"""`secure-dbfed evaluate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import require_new, show, tell_saved, warn_of, write_new
from secure_dbfed.config.settings import option
from secure_dbfed.errors import InputError

_PRIVATE = ("dp_delta", "person", "budget", "lifetime_epsilon", "private_out")


@options.with_settings([*options.READING, *_PRIVATE])
def evaluate(
    run: options.RunPath,
    data: Annotated[
        Path,
        typer.Option(
            help="Rows that the model was not trained on, with the target and the groups."
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(help="A folder for report.html and report.json.")
    ] = None,
    dp_epsilon: Annotated[
        float | None,
        typer.Option(help="Protect these rows too, so that the folder may be handed on."),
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
    asked = options.stated(given | {"sensitive": sensitive, "bins": bins, "accept": accept})
    if dp_epsilon is not None:
        exact = {"importance": importance, "client": client, "sensitive": sensitive, "bins": bins}
        if name := next(filter(exact.get, exact), None):
            raise InputError(f"{option(name)} needs exact figures. Leave out it or --dp-epsilon.")
        _validate(
            run, options.stated(given) | {"data": data, "dp_epsilon": dp_epsilon}, out, as_json
        )
        return
    if name := next(filter(asked.get, _PRIVATE), None):
        raise InputError(f"{option(name)} needs --dp-epsilon here. Add it.")
    if out:
        require_new(out / "report.json")
        require_new(out / "report.html")
    from secure_dbfed.inference.loading import load
    from secure_dbfed.progress import showing_progress
    from secure_dbfed.results.pages import describe_report, page_of
    from secure_dbfed.storage import to_json
    from secure_dbfed.store.folder import RunFolder

    loaded = load(run, device=device or "auto")
    with showing_progress(importance):
        report = loaded.evaluate(data, client=client, importance=importance, **asked)
    if out:
        write_new(out / "report.json", to_json(report))
        write_new(out / "report.html", page_of(RunFolder(out)))
    show(report, as_json, describe_report)
    warn_of(report)


def _validate(run: Path, settings: dict[str, Any], out: Path | None, as_json: bool) -> None:
    from secure_dbfed.results.pages import describe_report
    from secure_dbfed.runs.validating import validate
    from secure_dbfed.store.folder import fresh_path

    out = out or fresh_path("validate")
    report = validate(run, settings, out=out)
    show(report, as_json, describe_report)
    warn_of(report)
    tell_saved(out, settings.get("private_out"))
