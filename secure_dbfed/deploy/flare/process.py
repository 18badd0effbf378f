"""Starting and ending FLARE's processes. Run as a module, this is each one's entry point."""

import gc
import os
import runpy
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from importlib.abc import MetaPathFinder

    from secure_dbfed.deploy.kit import Kit

_APPS = "nvflare.private.fed.app"
SERVER, SITE = f"{_APPS}.server.server_train", f"{_APPS}.client.client_train"
_PROXY = "SECURE_DBFED_FLARE_PROXY"  # a variable, since an argument would show its password


def command(module: str, *arguments: str) -> list[str]:
    """-P keeps the workspace, in which FLARE unpacks jobs, off the import path."""
    return [sys.executable, "-P", "-m", __name__, str(os.getpid()), module, *arguments]


@contextmanager
def running(kit: "Kit") -> Iterator[subprocess.Popen[bytes]]:
    """The party's FLARE process, on the workspace that was prepared for it."""
    from secure_dbfed.deploy.kit import ORGANISATION  # FLARE's processes need none of that module

    options = ["--set", "secure_train=true", f"org={ORGANISATION}", "config_folder=config"]
    module, start = SERVER, "fed_server.json"
    if kit.card.role == "site":
        module, start, options = SITE, "fed_client.json", [*options, f"uid={kit.card.name}"]
    own = {"NVFLARE_SECURE_LOGGING": "true", _PROXY: proxy.url if (proxy := kit.proxy) else ""}
    kit.log.touch(mode=0o600)
    with kit.log.open("ab") as log:
        process = subprocess.Popen(
            command(module, "-m", str(kit.work), "-s", start, *options),
            cwd=kit.work,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # FLARE then reports an exception's type alone. Few arenas keep big messages compact.
            env={"MALLOC_ARENA_MAX": "2"} | os.environ | own,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        process.kill()  # all that must last is written atomically, by a job that follows its parent
        process.wait()


def _end_with(parent: int) -> None:
    """A command that is killed outright must leave no server or site behind."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def _connect_through(proxy: str) -> None:
    """FLARE has no setting for this. Only its connections to the coordinator use aiohttp."""
    import aiohttp

    vars(aiohttp)["ClientSession"] = partial(aiohttp.ClientSession, proxy=proxy)


@contextmanager
def importing() -> Iterator[None]:
    """What imports make lasts, so searching it for garbage would only take time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_pandas_from_arrow() -> None:
    """Arrow loads pandas at its first conversion, and a site never gives it a data frame."""
    import pyarrow as pa

    def refuse(name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, finder := cast("MetaPathFinder", SimpleNamespace(find_spec=refuse)))
    try:
        pa.array([0])  # it looks only once
    finally:
        sys.meta_path.remove(finder)


def _main() -> None:
    parent, module, *arguments = sys.argv[1:]
    with importing():
        import aiohttp  # noqa: F401

        from secure_dbfed.deploy.flare import launcher, spare  # noqa: F401

        if module.startswith(f"{_APPS}.client."):
            from secure_dbfed.deploy.flare.hardening import harden

            harden()
            if proxy := os.environ.get(_PROXY):
                _connect_through(proxy)
        else:  # FLARE would load it at the end of each job, to look for downloads of tensors
            sys.modules["torch"] = None  # type: ignore[assignment]
    if module in (SERVER, SITE) and (job := spare.fork_for_a_job()):
        parent, module, *arguments = job[job.index("-m") + 2 :]
    threading.Thread(target=_end_with, args=(int(parent),), daemon=True).start()
    sys.argv[1:] = arguments
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as ending:  # FLARE has closed everything, and unloading torch takes seconds
        os._exit(ending.code if isinstance(ending.code, int) else int(ending.code is not None))


if __name__ == "__main__":
    _main()
