"""The HTTP proxy through which a site tunnels to the coordinator. TLS stays end to end."""

import ssl
from base64 import b64encode
from dataclasses import dataclass
from http.client import HTTPSConnection
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from secure_dbfed.errors import InputError


@dataclass(frozen=True, repr=False)
class Proxy:
    url: str  # it may hold a password
    host: str
    port: int

    @classmethod
    def towards(cls, address: str) -> "Proxy | None":
        """As HTTPS_PROXY and NO_PROXY have it."""
        url = getproxies().get("https")
        if not url or proxy_bypass(address):
            return None
        url = url if "://" in url else f"http://{url}"
        try:
            parts = urlsplit(url)
            # An unescaped # or / in a password would make the user's name pass for the host.
            if (
                parts.scheme == "http"
                and parts.hostname
                and url.count("@") == parts.netloc.count("@")
            ):
                return cls(url, parts.hostname, parts.port or 80)
        except ValueError:
            pass
        raise InputError(
            "HTTPS_PROXY must have the form http://[USER:PASSWORD@]HOST:PORT. Correct it, or add "
            f"{address} to NO_PROXY if this machine reaches the coordinator directly."
        )

    def __str__(self) -> str:
        return f"the proxy {self.host}:{self.port} that HTTPS_PROXY names"

    def connection(self, host: str, port: int, tls: ssl.SSLContext) -> HTTPSConnection:
        parts, headers = urlsplit(self.url), {"Host": f"{host}:{port}"}
        if parts.username is not None:
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            headers["Proxy-Authorization"] = f"Basic {b64encode(login).decode()}"
        connection = HTTPSConnection(self.host, self.port, timeout=10, context=tls)
        connection.set_tunnel(host, port, headers)
        return connection
