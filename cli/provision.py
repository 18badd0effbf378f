"""`secure-dbfed provision`."""

from pathlib import Path
from typing import Annotated

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.deploying import require_flare
from secure_dbfed.cli.output import show, tell


def provision(
    host: Annotated[str, typer.Option(help="The coordinator's name or address, for the sites.")],
    site: Annotated[list[str], typer.Option(metavar="NAME", help="A site; repeat for each.")],
    port: Annotated[int, typer.Option(help="The one TCP port that sites connect to.")] = 8002,
    days: Annotated[int, typer.Option(help="How long the kits are valid.")] = 360,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")] = Path("kits"),
    as_json: options.Json = False,
) -> None:
    """Make the kits, with mutual TLS, for a coordinator and its sites."""
    require_flare()
    from secure_dbfed.deploy import provisioning
    from secure_dbfed.report.blocks import Table, word_columns

    kits = {n: str(p) for n, p in provisioning.provision(out, host, port, site, days).items()}
    result = {"format_version": 1, "host": host, "port": port, "days": days, "kits": kits}
    show(result, as_json, lambda _: [Table(word_columns("Party", "Kit"), list(kits.items()))])
    tell("Give each site its own kit in private, and delete your copy: a kit is its identity.")
