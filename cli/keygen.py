"""`secure-dbfed keygen`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import tell
from secure_dbfed.errors import InputError


def keygen(
    site: Annotated[str, typer.Option(metavar="NAME", help="The site's name in its kit.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new file. Default: NAME.identity.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Make a site's identity for --encrypt, and the public key that goes into the roster."""
    from secure_dbfed.aggregation.identities import Identity, Roster, write_new
    from secure_dbfed.storage import to_json

    identity, out = Identity.generate(site), out or Path(f"{site}.identity")
    public = out.with_suffix(".public")
    if public == out:
        raise InputError("--out is for the secret, so it must not end in .public.")
    identity.write(out)
    try:
        write_new(public, Roster(sites={site: identity.public_key}).to_toml())
    except InputError:
        out.unlink()
        raise
    if as_json:
        summary = {"format_version": 1, "site": site, "path": str(out), "public_path": str(public)}
        sys.stdout.write(to_json(summary | {"public_key": identity.public_key}))
    else:
        tell(f"Wrote {out}, which never leaves this site, and {public}, which goes to the others.")
        print(f"Public key: {identity.public_key}")
