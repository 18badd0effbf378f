"""The key of the encryption, which all sites hold, and its file for sites without a roster."""

import base64
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from secure_dbfed.aggregation.bfv import Cipher, new_secret
from secure_dbfed.aggregation.secret_files import read_secret, write_secret
from secure_dbfed.errors import InputError

FORMAT_VERSION = 1

_NOTICE = "# A secret key of secure-dbfed. Give it to the sites, and never to the coordinator.\n"
_REMEDY = "Copy it again from another site, or make a new one with `secure-dbfed keygen`."


@dataclass(frozen=True, repr=False)
class Key:
    secret: bytes

    @classmethod
    def generate(cls) -> "Key":
        return cls(new_secret())

    @classmethod
    def read(cls, path: Path | str) -> "Key":
        def parse(fields: dict[str, Any]) -> Key:
            if "site" in fields:
                raise InputError(f"{path} is a site's identity. Give it as --identity.")
            key = cls(base64.b64decode(fields["secret"], validate=True))
            if fields != key._fields():
                raise ValueError("the fingerprint does not match")
            Cipher(key.secret)  # SEAL must accept it too
            return key

        return read_secret(path, "key", FORMAT_VERSION, parse, _REMEDY)

    def write(self, path: Path | str) -> None:
        write_secret(path, _NOTICE, self._fields())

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
