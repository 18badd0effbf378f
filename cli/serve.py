"""`secure-dbfed serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.deploying import KitPath, narrating, require_flare, warn_briefly
from secure_dbfed.cli.output import show, tell, warn
from secure_dbfed.config.groups import (
    SHARED_GROUPS,
    AdaptationSettings,
    ColumnSettings,
    HoldOutSettings,
    names_in,
)
from secure_dbfed.errors import InputError, SecureDbfedError, command


@options.with_settings(
    set(names_in(*SHARED_GROUPS, AdaptationSettings, ColumnSettings, HoldOutSettings))
    - {"noise_test_counts", "early_source_only"}
)
def serve(
    kit: KitPath,
    config: Annotated[
        Path | None, typer.Option(help="A TOML file as for train; options override it.")
    ] = None,
    schema: Annotated[Path | None, typer.Option(help="The schema that every site has.")] = None,
    describe: Annotated[
        bool,
        typer.Option("--describe", help="Train nothing: agree on a schema, and describe the rows."),
    ] = False,
    validate: Annotated[
        Path | None,
        typer.Option(
            metavar="RUN", help="Train nothing: measure the model of this run, or earlier serve."
        ),
    ] = None,
    site: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Who takes part. Default: all.")
    ] = None,
    wait: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="How long a site may be away.")
    ] = 600,
    go_on_after: Annotated[
        int,
        typer.Option(
            min=1, metavar="SECONDS", help="When to go on without a site, if enough are left."
        ),
    ] = 60,
    step_timeout: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="How long a site may take for a round.")
    ] = 3600,
    resume: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Continue the run in this folder.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A folder. Default: under runs/.")] = None,
    as_json: options.Json = False,
    **settings: Any,
) -> None:
    """Coordinate a federation across machines, to the end of one run."""
    given = options.stated(settings | {"schema": schema, "job": "describe" if describe else None})
    given |= {"job": "validate"} if validate and not describe else {}
    require_flare()
    from secure_dbfed.config.stated import settings_of
    from secure_dbfed.deploy import serving
    from secure_dbfed.deploy.kit import COORDINATOR, Kit
    from secure_dbfed.deploy.record import Record, offer_of, record_for
    from secure_dbfed.report.federation import describe_federation

    own = Kit.read(kit, COORDINATOR)
    warn(own.expiry_warnings())
    has_options = given.keys() - {"accept"} or config or site or validate
    if resume is None:
        offer = offer_of(settings_of(config) | given, own.card.sites, site or (), validate)
        folder = out or Path("runs", f"{offer.run}-{COORDINATOR}")
        record = record_for(offer, folder)
    elif has_options or (out and out.resolve() != resume.resolve()):
        raise InputError("A resumed run keeps its plan and its folder. Give --resume and --kit.")
    else:
        folder, record = resume, Record.read(resume).accepting(given.get("accept", ()))

    result = record.result
    again = f"Continue with: {command('serve', '--kit', kit, '--resume', folder)}"
    if result:
        tell(f"The run in {folder} had already finished. Nothing more was spent.")
    else:
        waits = serving.Waits(wait, go_on_after, step_timeout)
        try:
            with narrating(again) as narrate:
                result = serving.serve(own, record, folder, waits, narrate)
        except InputError:
            raise
        except SecureDbfedError as error:
            raise SecureDbfedError(f"{error} {again}") from error
    show(result, as_json, describe_federation)
    if report := result.get("report"):
        warn_briefly(report)
    if "schema" in result:
        schema = folder / "schema.toml"
        tell(f"Fill in the units and meanings in {schema}, and give it to serve as --schema.")
    tell(f"Saved in {folder}" + f". Open {folder / 'report.html'}" * bool(report))
