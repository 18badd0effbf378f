"""The real commands, as processes on loopback. Each is ended by its id."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from secure_dbfed.deploy.provisioning import provision
from tests.deploy.parties import SITES, keys_of

PATIENCE = 300


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


class Party:
    def __init__(self, folder, name, arguments):
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "secure_dbfed", *map(str, arguments)],
                cwd=folder,
                stdout=out,
                stderr=err,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def says(self, text):
        until(lambda: self.process.poll() is not None or text in self.stderr, repr(text))
        assert text in self.stderr, self.stderr

    def ends_with(self, code):
        assert self.process.wait(PATIENCE) == code, self.stderr
        assert "Traceback" not in self.stderr
        return self

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def freeze(self):
        """As a machine that drops off the network would: its connections stay open, and silent."""
        for process in self.family():
            process.suspend()

    def kill(self):
        """As a crash would. FLARE's processes must follow by themselves."""
        if self.process.poll() is not None:
            return
        family = self.family()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.resume()
        self.process.kill()
        self.process.wait()
        until(lambda: not any(map(_is_alive, family)), "FLARE's processes to end")


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Deployment:
    """Kits beside the files of `write_sites`."""

    def __init__(self, folder, sites=SITES):
        self.folder, self.port, self._parties = folder, free_port(), []
        self.kits = provision(folder / "the kits", "127.0.0.1", self.port, sites, 1)

    def serve(self, *options, out="coordinator"):
        where = ["--schema", "schema.toml", "--out", out] if out else []
        return self._start("coordinator", "serve", *where, *options)

    def join(self, site, *options, out="run", test=True, schema=True):
        files = ["--data", f"{site}.csv", *["--test", f"{site}-test.csv"] * test]
        files += [f"--{name}={path}" for name, path in keys_of(self.folder, site).items()]
        terms = [*["--schema", "schema.toml"] * schema, "--policy", f"{site}-policy.toml"]
        return self._start(site, "join", *files, *terms, "--out", f"{out}-{site}", *options)

    def close(self):
        for party in self._parties:
            party.kill()

    def _start(self, name, command, *options):
        arguments = [command, "--kit", self.kits[name], *options]
        self._parties.append(Party(self.folder, f"{name}-{len(self._parties)}", arguments))
        return self._parties[-1]
