"""`secure-dbfed keygen`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import tell
from secure_dbfed.errors import InputError


def keygen(
    site: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Make this site's own identity, for a roster."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A new file. Default: NAME.identity or secure-dbfed.key."
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Make a site's identity for --encrypt, or without --site a key that all sites share."""
    from secure_dbfed.storage import to_json

    summary, told, shown = _shared_key(out) if site is None else _identity(site, out)
    if as_json:
        sys.stdout.write(to_json({"format_version": 1, **summary}))
    else:
        tell(told)
        print(shown)


def _identity(site: str, out: Path | None) -> tuple[dict[str, object], str, str]:
    from secure_dbfed.aggregation.identities import Identity, Roster
    from secure_dbfed.aggregation.secret_files import write_new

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
    summary = {"site": site, "path": str(out), "public_path": str(public)}
    told = f"Wrote {out}, which never leaves this site, and {public}, which goes to all the others."
    return (
        {**summary, "public_key": identity.public_key},
        told,
        f"Public key: {identity.public_key}",
    )


def _shared_key(out: Path | None) -> tuple[dict[str, object], str, str]:
    from secure_dbfed.aggregation.keys import Key
    from secure_dbfed.aggregation.parameters import SCHEME, SECURITY_BITS

    key, out = Key.generate(), out or Path("secure-dbfed.key")
    key.write(out)
    summary = {"path": str(out), "fingerprint": key.fingerprint, "scheme": SCHEME}
    told = f"Wrote {out}. Give it to every site in private, and never to the coordinator."
    return {**summary, "security_bits": SECURITY_BITS}, told, f"Fingerprint: {key.fingerprint}"
