"""The secret key that the sites share, and its file."""

import base64
import hashlib
import logging
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from secure_dbfed.aggregation.bfv import Cipher, new_secret
from secure_dbfed.errors import InputError, quoted
from secure_dbfed.storage import require_known_version

FORMAT_VERSION = 1

_NOTICE = "# A secret key of secure-dbfed. Give it to the sites, and never to the coordinator.\n"
_MOST_BYTES = 100_000
_REMEDY = "Copy it again from another site, or make a new one with `secure-dbfed keygen`."

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Key:
    secret: bytes

    @classmethod
    def generate(cls) -> "Key":
        return cls(new_secret())

    @classmethod
    def read(cls, path: Path | str) -> "Key":
        try:
            with Path(path).open("rb") as file:
                content, mode = file.read(_MOST_BYTES), os.fstat(file.fileno()).st_mode
        except OSError as error:
            raise InputError(f"Cannot read the key {path}: {error.strerror}. {_REMEDY}") from error
        try:
            key = cls._parse(content, str(path))
        except InputError:
            raise
        except (ValueError, KeyError, TypeError):  # not chained: these may quote the secret
            raise InputError(f"{path} is damaged, or is not a key file. {_REMEDY}") from None
        if os.name == "posix" and mode & 0o077:
            log.warning(
                "Other users have access to the key %s. Run: chmod 600 %s", path, quoted(path)
            )
        return key

    @classmethod
    def _parse(cls, content: bytes, source: str) -> "Key":
        fields = tomllib.loads(content.decode())
        require_known_version(fields, FORMAT_VERSION, source)
        key = cls(base64.b64decode(fields["secret"], validate=True))
        if fields != key._fields():
            raise ValueError("the fingerprint does not match")
        Cipher(key.secret)  # SEAL must accept it too
        return key

    def write(self, path: Path | str) -> None:
        """Create the file, readable by its owner alone from the first byte."""
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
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
                file.write((_NOTICE + tomli_w.dumps(self._fields())).encode())
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            Path(path).unlink()
            raise

    @property
    def fingerprint(self) -> str:
        """Safe to show. Sites compare it to see that they hold the same key."""
        return hashlib.sha256(b"secure-dbfed key" + self.secret).digest()[:16].hex("-", 4)

    def _fields(self) -> dict[str, int | str]:
        return {
            "format_version": FORMAT_VERSION,
            "fingerprint": self.fingerprint,
            "secret": base64.b64encode(self.secret).decode(),
        }

    def __repr__(self) -> str:
        return f"Key(fingerprint={self.fingerprint!r})"
