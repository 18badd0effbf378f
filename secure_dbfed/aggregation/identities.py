"""Who is who. The coordinator issues the kits, so only the sites themselves can vouch for that."""

import base64
import hashlib
import logging
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from secure_dbfed.aggregation.parameters import NAME_PATTERN
from secure_dbfed.aggregation.primitives import SECRET_BYTES
from secure_dbfed.errors import InputError, listing, quoted
from secure_dbfed.storage import (
    Document,
    flush_to_disk,
    parse_document,
    read_mapping,
    require_known_version,
)

FORMAT_VERSION = 1

_log = logging.getLogger(__name__)
_MOST_BYTES = 100_000

_NOTICE = "# A site's secret identity in secure-dbfed. It never leaves the site.\n"
_REMEDY = "Restore it, or make a new one with `secure-dbfed keygen --site` and a new roster."
_ROSTER_REMEDY = "Make it from the sites' .public files with `secure-dbfed roster`."


@dataclass(frozen=True, repr=False)
class Identity:
    """A site's Ed25519 key. It signs the fresh key that the site brings to each attempt."""

    site: str
    seed: bytes

    @classmethod
    def generate(cls, site: str) -> "Identity":
        if not re.fullmatch(NAME_PATTERN, site):
            raise InputError(
                f"{site!r} cannot name a site. Use the name in its kit: up to 48 letters, digits, "
                "hyphens and underscores."
            )
        return cls(site, Ed25519PrivateKey.generate().private_bytes_raw())

    @classmethod
    def read(cls, path: Path) -> "Identity":
        try:
            with path.open("rb") as file:
                content, mode = file.read(_MOST_BYTES), os.fstat(file.fileno()).st_mode
        except OSError as error:
            raise InputError(
                f"Cannot read the identity {path}: {error.strerror}. {_REMEDY}"
            ) from error
        try:
            identity = cls._parse(tomllib.loads(content.decode("utf-8-sig")), path)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError):  # not chained: these may quote the secret
            raise InputError(f"{path} is damaged, or is not an identity file. {_REMEDY}") from None
        if os.name == "posix" and mode & 0o077:
            _log.warning(
                "Other users have access to the identity %s. Run: chmod 600 %s", path, quoted(path)
            )
        return identity

    @classmethod
    def _parse(cls, fields: dict[str, Any], path: Path) -> "Identity":
        if "sites" in fields:
            raise InputError(f"{path} holds public keys. Give the site's .identity file.")
        if "site" in fields:  # another kind of file has versions of its own
            require_known_version(fields, FORMAT_VERSION, str(path))
        identity = cls(fields["site"], base64.b64decode(fields["secret"], validate=True))
        if fields != identity._fields():
            raise ValueError("the public key does not match")
        return identity

    def write(self, path: Path) -> None:
        """The file is private from its first byte."""
        write_new(path, _NOTICE + tomli_w.dumps(self._fields()), 0o600)

    @property
    def public_key(self) -> str:
        return _text(self._private.public_key().public_bytes_raw())

    def sign(self, statement: bytes) -> str:
        return _text(self._private.sign(statement))

    @property
    def _private(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self.seed)

    def _fields(self) -> dict[str, int | str]:
        return {
            "format_version": FORMAT_VERSION,
            "site": self.site,
            "public_key": self.public_key,
            "secret": _text(self.seed),
        }


class Roster(Document):
    """Each site's public key. A .public file is a roster of one site."""

    format_version: int = FORMAT_VERSION
    sites: dict[str, str]

    @classmethod
    def read(cls, *paths: Path) -> "Roster":
        sites: dict[str, str] = {}
        for path in paths:
            for name, key in _keys_in(path).items():
                if sites.setdefault(name, key) != key:
                    raise InputError(f"{path} has a second key for {name!r}. Keep only its newest.")
        keys = list(sites.values())
        if alike := [name for name, key in sites.items() if keys.count(key) > 1]:
            raise InputError(f"{listing(alike)} have the same key. Each site must make its own.")
        return cls(sites=dict(sorted(sites.items())))

    def to_toml(self) -> str:
        """With dotted keys, so that a site's line can be pasted into any roster."""
        lines = [f'sites.{name} = "{key}"\n' for name, key in self.sites.items()]
        return "".join([f"format_version = {FORMAT_VERSION}\n", *lines])

    @property
    def fingerprint(self) -> str:
        """192 bits, since whoever passes the keys on could search for two rosters that collide."""
        content = ascii(("secure-dbfed roster", sorted(self.sites.items())))
        return hashlib.sha256(content.encode()).digest()[:24].hex("-", 3)

    def lacks(self, sites: Sequence[str]) -> list[str]:
        return [site for site in sites if site not in self.sites]

    def has_signed(self, site: str, statement: bytes, signature: str) -> bool:
        try:
            key = Ed25519PublicKey.from_public_bytes(base64.b64decode(self.sites[site]))
            key.verify(base64.b64decode(signature), statement)
        except (InvalidSignature, KeyError, ValueError):
            return False
        return True


def _keys_in(path: Path) -> Mapping[str, str]:
    content = read_mapping(path, _ROSTER_REMEDY)
    if "secret" in content:
        raise InputError(f"{path} is a secret, and must not be passed on. {_ROSTER_REMEDY}")
    keys = {}
    for name, key in parse_document(content, Roster, str(path), _ROSTER_REMEDY).sites.items():
        try:
            raw = base64.b64decode(key.strip(), validate=True)
        except ValueError:
            raw = b""
        if len(raw) != SECRET_BYTES or not re.fullmatch(NAME_PATTERN, name):
            raise InputError(f"The line for {name!r} in {path} is damaged. Copy it again.")
        keys[name] = _text(raw)
    if not keys:
        raise InputError(f"{path} names no site. {_ROSTER_REMEDY}")
    return keys


def _text(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


def write_new(path: Path | str, text: str, mode: int = 0o644) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    except FileExistsError:
        raise InputError(
            f"{path} already exists, and is never overwritten. Choose another --out."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot create {path}: {error.strerror}. Choose another --out."
        ) from error
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(text.encode())
            file.flush()
            flush_to_disk(file.fileno())
    except BaseException:
        Path(path).unlink()
        raise
