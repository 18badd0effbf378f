"""`secure-dbfed roster`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import tell


def roster(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="The sites' .public files, or a roster.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new file for the roster of them all.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Put the sites' public keys into one roster, and show the fingerprint that they compare."""
    from secure_dbfed.aggregation.identities import Roster, write_new
    from secure_dbfed.errors import InputError
    from secure_dbfed.storage import to_json

    if out and out.suffix == ".json":
        raise InputError(f"A roster is a TOML file. Give --out {out.with_suffix('.toml')}.")
    found = Roster.read(*files)
    if out:
        write_new(out, found.to_toml())
    if as_json:
        summary = {"sites": list(found.sites), "fingerprint": found.fingerprint}
        sys.stdout.write(to_json({"format_version": 1, **summary}))
        return
    print(f"Sites: {', '.join(found.sites)}\nFingerprint: {found.fingerprint}")
    tell(
        f"{f'Wrote {out}. ' if out else ''}Compare the whole fingerprint with every other site, "
        "by a way that does not pass the coordinator, such as the telephone."
    )
