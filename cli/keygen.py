"""`secure-dbfed keygen`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import tell


def keygen(
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new file for the key.")] = Path(
        "secure-dbfed.key"
    ),
    as_json: options.Json = False,
) -> None:
    """Make the secret key that sites share for --encrypt."""
    from secure_dbfed.aggregation.keys import Key
    from secure_dbfed.aggregation.parameters import SCHEME, SECURITY_BITS
    from secure_dbfed.storage import to_json

    key = Key.generate()
    key.write(out)
    if as_json:
        summary = {
            "format_version": 1,
            "path": str(out),
            "fingerprint": key.fingerprint,
            "scheme": SCHEME,
            "security_bits": SECURITY_BITS,
        }
        sys.stdout.write(to_json(summary))
    else:
        tell(f"Wrote {out}. Give it to every site in private, and never to the coordinator.")
        print(f"Fingerprint: {key.fingerprint}")
