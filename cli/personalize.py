"""`secure-dbfed personalize`."""

from pathlib import Path
from typing import Annotated

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import show, tell, warn
from secure_dbfed.errors import command


def personalize(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A folder that train or join wrote.")],
    private_out: options.PrivateOut = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Show what joining gave each site, and fit a calibration that stays at the site."""
    from secure_dbfed.report.personal import describe_personal
    from secure_dbfed.runs.personal import personalize
    from secure_dbfed.store.folder import RunFolder

    result = personalize(run, device=device, private_out=private_out, progress=True)
    show(result, as_json, describe_personal)
    warn(result["warnings"])
    use = command("predict", run, "--client", result["sites"][0]["name"], "--data", "FILE")
    stored = RunFolder(run, private_out).personal
    tell(f"No ε covers these figures or {stored}. Keep both at the site.")
    tell(f"Use a site's calibration with: {use}")
