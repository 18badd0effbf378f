"""`secure-dbfed train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import show, tell_saved, warn, warn_of
from secure_dbfed.config.groups import GROUPS, names_in
from secure_dbfed.errors import InputError

_SITES_CONFIG = (
    "This config is one site's. train simulates a federation on that site's rows alone, and no "
    "policy or lifetime ledger counts what it spends."
)


@options.with_settings(names_in(*GROUPS))
def train(
    config: options.Config = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Finish a run, or rebuild its results.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: under runs/.")] = None,
    as_json: options.Json = False,
    **given: Any,
) -> None:
    """Simulate a federation on one machine, and report fairness and privacy together."""
    from secure_dbfed.config.settings import TrainConfig
    from secure_dbfed.config.stated import settings_of
    from secure_dbfed.results.pages import describe_report
    from secure_dbfed.store.folder import RunFolder

    settings = settings_of(config) | options.stated(given)
    if resume is None:
        stated = TrainConfig(**settings)  # refuse a bad call before torch takes seconds to load
        if out is not None:
            RunFolder(out, stated.private_out).prepare(split=stated.dp_epsilon is not None)
    elif out is not None and out.resolve() != resume.resolve():
        raise InputError("A resumed run stays in its folder. Leave out --out.")

    if config and RunFolder(config.parent).membership.exists():
        warn([_SITES_CONFIG])

    from secure_dbfed.runs import training

    if resume is None:
        run = training.train(settings, out=out, progress=True)
    else:
        run = training.resume(resume, settings, progress=True)
    show(run.report, as_json, describe_report)
    warn_of(run.report)
    tell_saved(run.path, settings.get("private_out"))
