"""The coordinator's session with its own FLARE server."""

import io
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from subprocess import Popen
from typing import Any

from nvflare.fuel.flare_api import api_spec
from nvflare.fuel.flare_api.flare_api import new_secure_session

from secure_dbfed.deploy.flare.job import write_job
from secure_dbfed.deploy.flare.process import running
from secure_dbfed.deploy.kit import ADMIN, Kit
from secure_dbfed.errors import SecureDbfedError

COMPLETED = "FINISHED:COMPLETED"
_START_SECONDS, _COMMAND_SECONDS, _ROLL_CALL_SECONDS = 90, 60, 4
_NO_SITES = (
    api_spec.NoClientsAvailable,
    api_spec.InvalidTarget,
    api_spec.NoReply,
    api_spec.InternalError,
)


class Server:
    def __init__(self, kit: Kit, session: Any, process: Popen[bytes]) -> None:
        self._kit, self.session, self._process = kit, session, process
        session.set_timeout(_COMMAND_SECONDS)

    def jobs_by_site(self) -> dict[str, set[str]]:
        """The sites that answer now, with the jobs that each runs."""
        if self._process.poll() is not None:
            raise SecureDbfedError(f"FLARE's server has ended. See {self._kit.log}.")
        rows = self._status_of(None)
        if rows is None:  # one silent site holds up the answer about all of them
            sites = (client.name for client in self.session.get_connected_client_list())
            rows = [row for site in sites for row in self._status_of([site]) or ()]
        jobs: dict[str, set[str]] = {}
        for row in rows:
            if row["status"] not in ("no_reply", "error"):
                jobs.setdefault(row["client_name"], set()).add(row.get("job_id", ""))
        return jobs

    def _status_of(self, sites: list[str] | None) -> list[dict[str, str]] | None:
        """None after a timeout, which FLARE applies to its server and to the sites alike."""
        self.session.set_timeout(_ROLL_CALL_SECONDS)
        try:
            return self.session.get_client_job_status(sites) or []
        except api_spec.NoConnection:
            return None
        except _NO_SITES:
            return []
        finally:
            self.session.set_timeout(_COMMAND_SECONDS)

    def submit(self, sites: Sequence[str]) -> str:
        return str(self.session.submit_job(str(write_job(self._kit.work / "job", sites))))

    def ending_of(self, job: str) -> str | None:
        """None while the job waits or runs."""
        meta = self.session.get_job_meta(job)
        if not meta["status"].startswith("FINISHED"):
            return None
        if meta["status"].endswith("FAILED_TO_RUN") and not meta.get("job_deploy_detail"):
            time.sleep(2)  # FLARE stores the reasons just after the status
            meta = self.session.get_job_meta(job)
        faults = [line for line in meta.get("job_deploy_detail", ()) if not line.endswith("OK")]
        return "; ".join([meta["status"], *faults])

    def abort(self, job: str) -> None:
        with suppress(api_spec.JobNotRunning, api_spec.InternalError, api_spec.NoConnection):
            self.session.abort_job(job)


@contextmanager
def serving(kit: Kit) -> Iterator[Server]:
    logging.getLogger("nvflare").setLevel(logging.CRITICAL)  # our messages say what matters
    with running(kit) as process:
        deadline = time.monotonic() + _START_SECONDS
        while kit.as_seen_by_itself.why_unreachable():
            if process.poll() is not None or time.monotonic() > deadline:
                raise SecureDbfedError(f"FLARE's server did not start. See {kit.log}.")
            time.sleep(0.2)
        try:
            with redirect_stdout(io.StringIO()):  # it greets, and standard output is for results
                session = new_secure_session(ADMIN, str(kit.work / "admin"), timeout=_START_SECONDS)
            try:
                yield Server(kit, session, process)
            finally:
                with suppress(Exception):
                    session.close()
        except Exception as error:
            if not type(error).__module__.startswith("nvflare"):
                raise
            raise SecureDbfedError(f"FLARE's server failed ({error}). See {kit.log}.") from error
