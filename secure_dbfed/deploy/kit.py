"""A party's kit: where the coordinator is, and the certificates for mutual TLS.

A kit comes from the coordinator, so it holds no FLARE configuration, which could name code.
"""

import ipaddress
import ssl
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from pydantic import Field

from secure_dbfed.aggregation.parameters import Name
from secure_dbfed.deploy.proxy import Proxy
from secure_dbfed.errors import InputError
from secure_dbfed.locks import locked
from secure_dbfed.storage import Document, read_document

COORDINATOR = "coordinator"
CARD, AUTHORITY, CERTIFICATE, PRIVATE_KEY = "kit.toml", "ca.crt", "own.crt", "own.key"
ADMIN_CERTIFICATE, ADMIN_KEY = "admin.crt", "admin.key"
ADMIN = "serve@secure-dbfed.invalid"  # FLARE wants an address as the name of who submits jobs
ORGANISATION = "federation"  # FLARE wants one in every certificate
HOST_PATTERN = r"^[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?$"

_REMEDY = "Give the folder that `secure-dbfed provision` made for this party."
_RENEW = "Run `secure-dbfed provision` again, and give every party its new kit."
_NOTICE = timedelta(days=30)
_CERTIFICATE_EXPIRED = 10  # OpenSSL's code


class Card(Document):
    format_version: int = 1
    role: Literal["coordinator", "site"]
    name: Name
    host: str = Field(pattern=HOST_PATTERN)
    port: int = Field(ge=1, le=65535)
    sites: tuple[Name, ...] = ()


@dataclass(frozen=True)
class Kit:
    path: Path
    card: Card

    @classmethod
    def read(cls, path: Path, role: str) -> "Kit":
        kit = cls(path.expanduser().resolve(), read_document(path / CARD, Card, _REMEDY))
        if kit.card.role != role:
            raise InputError(f"{path} is the kit of a {kit.card.role}, not of a {role}. {_REMEDY}")
        kit._check_certificates()
        return kit

    @property
    def address(self) -> str:
        return f"{self.card.host}:{self.card.port}"

    @property
    def is_local(self) -> bool:
        try:
            return ipaddress.ip_address(self.card.host).is_loopback
        except ValueError:
            return self.card.host.lower() == "localhost"

    @property
    def proxy(self) -> Proxy | None:
        return None if self.card.role != "site" or self.is_local else Proxy.towards(self.address)

    @property
    def as_seen_by_itself(self) -> "Kit":
        """Behind a firewall, a coordinator may not reach the address that sites use."""
        host = self.card.host if self.is_local else "127.0.0.1"
        return Kit(self.path, self.card.model_copy(update={"host": host}))

    @property
    def work(self) -> Path:
        """FLARE's workspace. It is made anew at every start."""
        return self.path / "work"

    @property
    def log(self) -> Path:
        return self.path / "flare.log"

    def require_outside(self, *paths: Path | None) -> None:
        for path in filter(None, paths):
            if path.resolve().is_relative_to(self.path):
                raise InputError(
                    f"{path} lies inside the kit, where FLARE writes and deletes. Move it out."
                )

    def locked(self) -> AbstractContextManager[None]:
        busy = f"Another process is using the kit {self.path}. End it."
        return locked(self.path / ".lock", "the kit", busy)

    def why_unreachable(self) -> str | None:
        """None if this federation's coordinator answers. FLARE would retry in silence."""
        host, port, proxy = self.card.host, self.card.port, self.proxy
        direct = HTTPSConnection(host, port, timeout=5, context=self._tls())
        route = f", through {proxy}" if proxy else ""
        try:
            with closing(proxy.connection(host, port, self._tls()) if proxy else direct) as probe:
                probe.connect()
            return None
        except ssl.SSLCertVerificationError as error:
            if error.verify_code == _CERTIFICATE_EXPIRED:
                raise InputError(f"The coordinator's kit has expired. {_RENEW}") from None
            raise InputError(
                f"The server at {self.address} and the kit {self.path} belong to different "
                f"federations ({error.verify_message}). Ask the coordinator for the right kit."
                + (f" Or {proxy} opens TLS: have it pass this address by." if proxy else "")
            ) from None
        except ssl.SSLError as error:
            return f"what listens there does not speak TLS: {error.reason}{route}"
        except OSError as error:
            return (error.strerror or str(error)).lower() + route
        except HTTPException:
            return f"{proxy} does not speak HTTP"

    def expiry_warnings(self) -> list[str]:
        """In the last month, or the last quarter of a kit that was made for a short time."""
        authority, own = self._certificates()
        start, end = own.not_valid_before_utc, _end_of(authority, own)
        if end - datetime.now(UTC) > min(_NOTICE, (end - start) / 4):
            return []
        return [
            f"The kit {self.path} expires on {end:%Y-%m-%d at %H:%M} UTC, and nobody can connect "
            f"after that. {_RENEW} Runs and ledgers carry over."
        ]

    def _certificates(self) -> list[x509.Certificate]:
        paths = self.path / AUTHORITY, self.path / CERTIFICATE
        return [x509.load_pem_x509_certificate(path.read_bytes()) for path in paths]

    def _tls(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False  # FLARE checks the certificate's name itself
        context.load_verify_locations(self.path / AUTHORITY)
        context.load_cert_chain(self.path / CERTIFICATE, self.path / PRIVATE_KEY)
        return context

    def _check_certificates(self) -> None:
        try:
            authority, own = self._certificates()
            own.verify_directly_issued_by(authority)
            self._tls()
        except (OSError, ValueError, InvalidSignature) as error:
            raise InputError(
                f"The certificates and the key in {self.path} are missing, damaged, or from "
                "different kits. Copy the whole kit again."
            ) from error
        names = own.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        if [name.value for name in names] != [self.card.name]:
            raise InputError(f"The certificate in {self.path} is not {self.card.name}'s. {_REMEDY}")
        now, end = datetime.now(UTC), _end_of(authority, own)
        if now > end:
            raise InputError(f"The kit {self.path} expired on {end:%Y-%m-%d}. {_RENEW}")
        if now < own.not_valid_before_utc:
            raise InputError(
                f"The kit {self.path} is valid from {own.not_valid_before_utc:%Y-%m-%d %H:%M} UTC, "
                "which has not come yet. Check this machine's clock."
            )


def _end_of(*certificates: x509.Certificate) -> datetime:
    return min(one.not_valid_after_utc for one in certificates)
