"""A site that can reach the coordinator only through an HTTP proxy on loopback."""

import os
import select
import socket
import threading
from base64 import b64encode
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from secure_dbfed import InputError
from secure_dbfed.deploy.kit import Kit
from tests.deploy.parties import SITES
from tests.deploy.processes import Deployment, free_port

HOST = "coordinator.localhost"


class Tunnel(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        if self.headers["Proxy-Authorization"] != f"Basic {b64encode(b'north:p@ss').decode()}":
            return self.send_error(407)
        if self.path != self.server.allowed:
            return self.send_error(403)
        with suppress(OSError), socket.create_connection(self.server.target) as far:
            self.send_response(200)
            self.end_headers()
            other = {far: self.connection, self.connection: far}
            while data := (end := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[end].sendall(data)
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def behind(sites, monkeypatch):
    """North's kit names a port on which nothing listens, and only the proxy knows the right one."""
    with closing(Deployment(sites, SITES[:2])) as deployment:
        card, port = deployment.kits["north"] / "kit.toml", free_port()
        text = card.read_text().replace("127.0.0.1", HOST)
        card.write_text(text.replace(f"port = {deployment.port}", f"port = {port}"))
        with ThreadingHTTPServer(("127.0.0.1", 0), Tunnel) as proxy:
            proxy.allowed, proxy.target = f"{HOST}:{port}", ("127.0.0.1", deployment.port)
            threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
            for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
                monkeypatch.delenv(name)
            monkeypatch.setenv("HTTPS_PROXY", f"http://north:p%40ss@127.0.0.1:{proxy.server_port}")
            yield deployment
            proxy.shutdown()


def test_the_proxy_is_named_without_its_password_and_can_be_passed_by(behind, monkeypatch):
    north, south = (Kit.read(behind.kits[site], "site") for site in SITES[:2])
    assert south.proxy is None  # it is on the coordinator's machine
    monkeypatch.setenv("HTTPS_PROXY", os.environ["HTTPS_PROXY"].replace("p%40ss", "mistyped"))
    cause = north.why_unreachable()
    assert "407" in cause and "HTTPS_PROXY" in cause and "mistyped" not in cause
    for wrong in ("socks5://127.0.0.1:1", "http://127.0.0.1:1#password@127.0.0.1:2"):
        monkeypatch.setenv("HTTPS_PROXY", wrong)
        with pytest.raises(InputError, match="NO_PROXY"):
            north.why_unreachable()
    monkeypatch.setenv("NO_PROXY", HOST)
    assert north.proxy is None


@pytest.mark.slow
def test_a_site_trains_through_a_proxy(sites, behind):
    coordinator = behind.serve("--rounds", 2)
    for party in (coordinator, *[behind.join(site) for site in SITES[:2]]):
        party.ends_with(0)
    models = {(sites / f"run-{site}/model.safetensors").read_bytes() for site in SITES[:2]}
    assert len(models) == 1
