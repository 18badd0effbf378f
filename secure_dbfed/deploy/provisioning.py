"""Make the kits of a new federation."""

import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import tomli_w

from secure_dbfed.aggregation.parameters import MOST_CLIENTS, NAME_PATTERN
from secure_dbfed.deploy import kit
from secure_dbfed.deploy.flare.certificates import issue
from secure_dbfed.deploy.kit import COORDINATOR, Card
from secure_dbfed.errors import InputError, listing
from secure_dbfed.storage import write_atomically
from secure_dbfed.store.private import make_folder
from secure_dbfed.store.starting import remove, require_empty, starting

MOST_DAYS = 360  # FLARE signs no party's certificate for longer

# FLARE keeps the first for itself, and would read the others as values, not as names.
_RESERVED = {"server", COORDINATOR, "true", "false", "nan", "inf", "infinity"}


def provision(out: Path, host: str, port: int, sites: Sequence[str], days: int) -> dict[str, Path]:
    """Each party's kit, by its name. The authority's key is not kept, so nobody can add a party."""
    _check(host, port, sites, days)
    remove(require_empty(out))
    make_folder(out)
    with tempfile.TemporaryDirectory(dir=out) as scratch:  # readable by its owner alone
        issued = issue(Path(scratch), host, sites, days)
    files = {}
    for name in (COORDINATOR, *sites):
        card = Card(role="site", name=name, host=host, port=port)
        if name == COORDINATOR:
            card = card.model_copy(update={"role": COORDINATOR, "sites": tuple(sites)})
        fields = {key: value for key, value in card.model_dump().items() if value != ()}
        for file, content in (issued[name] | {kit.CARD: tomli_w.dumps(fields).encode()}).items():
            files[out / name / file] = content
    with starting(out, {}, files):
        for path, content in files.items():
            path.parent.chmod(0o700)
            write_atomically(path, content)
    return {name: out / name for name in (COORDINATOR, *sites)}


def _check(host: str, port: int, sites: Sequence[str], days: int) -> None:
    if not re.fullmatch(kit.HOST_PATTERN, host) or host == "0.0.0.0":
        raise InputError(
            f"--host {host!r} is not a host name or an IPv4 address. Give the one at which sites "
            "reach the coordinator, with no scheme, and its port with --port."
        )
    if not 1 <= port <= 65535:
        raise InputError(f"--port must be from 1 to 65535, not {port}.")
    if not 1 <= days <= MOST_DAYS:
        raise InputError(f"--days must be from 1 to {MOST_DAYS}, not {days}.")
    if not 2 <= len(sites) <= MOST_CLIENTS:
        raise InputError(
            f"A federation has 2 to {MOST_CLIENTS} sites, not {len(sites)}. Repeat --site for each."
        )
    if bad := [s for s in sites if not (re.fullmatch(NAME_PATTERN, s) and s[0].isalpha())]:
        raise InputError(
            f"{listing(bad)} cannot name a site. Start with a letter, and use up to 48 of "
            "A to Z, digits, - and _. Repeat --site for each."
        )
    if taken := [site for site in sites if site.lower() in _RESERVED]:
        raise InputError(f"The name {listing(taken)} is reserved. Choose another.")
    if twice := [name for name, n in Counter(map(str.lower, sites)).items() if n > 1]:
        raise InputError(f"The site {listing(twice)} is named twice (letter case does not count).")
