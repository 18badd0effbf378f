"""`secure-dbfed describe`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import show, tell, tell_saved, warn_of
from secure_dbfed.config.stated import DESCRIBE_SETTINGS


@options.with_settings(DESCRIBE_SETTINGS)
def describe(
    config: options.Config = None,
    out: Annotated[Path | None, typer.Option(help="A folder. Default: under runs/.")] = None,
    as_json: options.Json = False,
    **given: Any,
) -> None:
    """Agree on a schema, check the sites and make the cohort table, without training."""
    from secure_dbfed.config.settings import TrainConfig
    from secure_dbfed.config.stated import settings_of

    settings = settings_of(config) | options.stated(given)
    stated = TrainConfig(**settings)  # refuse a bad call before torch takes seconds to load

    from secure_dbfed.report.description import describe_cohort
    from secure_dbfed.runs import describing

    found = describing.describe(settings, out=out)
    show(found.report, as_json, describe_cohort)
    warn_of(found.report)
    tell(f"Fill in the units and meanings in {found.schema}, and give it to train as --schema.")
    tell_saved(found.path, stated.private_out)
