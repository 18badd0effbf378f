"""FLARE's defaults trust the coordinator. A site keeps only the handlers that our job needs.

Its own checks of roles do not suffice: whoever signs the certificates can pass them all.
"""

import io
import re
import zipfile
from pathlib import Path
from typing import Any

from nvflare.apis.app_validation import AppValidator
from nvflare.private.admin_defs import error_reply
from nvflare.private.defs import RequestHeader
from nvflare.private.fed.client import fed_client_base
from nvflare.private.fed.client.admin import RequestProcessor
from nvflare.private.fed.client.admin_commands import AdminCommands
from nvflare.private.fed.client.client_req_processors import ClientRequestProcessors
from nvflare.private.fed.client.training_cmds import DeployProcessor

from secure_dbfed.deploy.events import Event, EventFile
from secure_dbfed.deploy.flare.job import fault_in
from secure_dbfed.deploy.flare.workspace import EVENTS

KEPT_HANDLERS = {
    "AbortAppProcessor",
    "CancelResourceProcessor",
    "CheckResourceProcessor",
    "ClientStatusProcessor",
    "NotifyJobStatusProcessor",
    "StartJobProcessor",
}
# Among the others is one that takes a logging configuration, which can call any function.
KEPT_JOB_COMMANDS = {"AbortCommand", "ByeCommand", "CheckStatusCommand"}

_JOB_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MOST_JOB_BYTES = 100_000


def harden() -> None:
    """For a site's process and for its job's: the coordinator can address either."""
    handlers = ClientRequestProcessors.request_processors
    kept = [one for one in handlers if type(one).__name__ in KEPT_HANDLERS]
    refused = [one for one in handlers if one not in kept and not isinstance(one, DeployProcessor)]
    handlers[:] = [*kept, _CheckedDeploy(), *map(_Refusing, refused)]
    AdminCommands.commands[:] = [
        one for one in AdminCommands.commands if type(one).__name__ in KEPT_JOB_COMMANDS
    ]
    fed_client_base.NetAgent = _NoDiagnostics


class OnlyOurJob(AppValidator):  # type: ignore[misc]
    """FLARE's own hook. It sees a job only once that lies unpacked in the workspace."""

    def validate(self, app_folder: str) -> tuple[str, dict[str, Any]]:
        paths = (path for path in Path(app_folder).rglob("*") if not path.is_dir())
        files = {path.relative_to(app_folder).as_posix(): path.read_bytes() for path in paths}
        return fault_in(files) or "", {}


class _CheckedDeploy(DeployProcessor):  # type: ignore[misc]
    """Checks a job in memory, before FLARE deletes the folder that its id names and unpacks it."""

    def process(self, req: Any, app_ctx: Any) -> Any:
        if not _JOB_ID.fullmatch(str(req.get_header(RequestHeader.JOB_ID))):
            return _refuse("a job: its id is not one that FLARE makes")
        if fault := _fault_in_archive(req.body):
            return _refuse(f"a job: {fault}")
        return super().process(req, app_ctx)


def _fault_in_archive(archive: bytes) -> str | None:
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
            entries = [entry for entry in zipped.infolist() if entry.filename != "config/"]
            if sum(entry.file_size for entry in entries) > _MOST_JOB_BYTES:
                return fault_in({})
            files = {entry.filename: zipped.read(entry) for entry in entries}
    except (zipfile.BadZipFile, TypeError):
        return "it is not an archive"
    return fault_in(files if len(files) == len(entries) else {})


class _Refusing(RequestProcessor):  # type: ignore[misc]
    def __init__(self, replaced: Any) -> None:
        self._topics: list[str] = replaced.get_topics()

    def get_topics(self) -> list[str]:
        return self._topics

    def process(self, req: Any, app_ctx: Any) -> Any:
        return _refuse(f"the command {req.topic!r}, which no run needs")


class _NoDiagnostics:
    """In place of the agent that reports on, stresses, redirects and stops a connection."""

    def __init__(self, cell: Any) -> None:
        pass

    def close(self) -> None:
        pass


def _refuse(what: str) -> Any:
    EventFile(EVENTS).tell(Event(kind="warning", text=f"Refused from the coordinator: {what}."))
    return error_reply(f"The site refused {what}.")
