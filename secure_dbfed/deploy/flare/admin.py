"""The coordinator's session with its own FLARE server."""

import io
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

from nvflare.fuel.flare_api import api_spec
from nvflare.fuel.flare_api.flare_api import new_secure_session

from secure_dbfed.deploy.flare.job import write_job
from secure_dbfed.deploy.flare.process import running
from secure_dbfed.deploy.kit import ADMIN, Kit
from secure_dbfed.errors import SecureDbfedError

COMPLETED = "FINISHED:COMPLETED"
_START_SECONDS = 90
_NO_SITES = (api_spec.NoClientsAvailable, api_spec.InvalidTarget, api_spec.NoReply)


class Server:
    def __init__(self, kit: Kit, session: Any) -> None:
        self._kit, self.session = kit, session

    def jobs_by_site(self) -> dict[str, set[str]]:
        """The sites that answer now, with the jobs that each runs."""
        jobs: dict[str, set[str]] = {}
        # A site that gives no reply can make FLARE leave out the whole answer's meta.
        with suppress(*_NO_SITES, api_spec.InternalError):
            for row in self.session.get_client_job_status() or ():
                if row["status"] not in ("no_reply", "error"):
                    jobs.setdefault(row["client_name"], set()).add(row.get("job_id", ""))
        return jobs

    def submit(self, sites: Sequence[str]) -> str:
        return str(self.session.submit_job(str(write_job(self._kit.work / "job", sites))))

    def ending_of(self, job: str) -> str | None:
        """None while the job waits or runs."""
        meta = self.session.get_job_meta(job)
        if not meta["status"].startswith("FINISHED"):
            return None
        faults = [line for line in meta.get("job_deploy_detail", ()) if not line.endswith("OK")]
        return "; ".join([meta["status"], *faults])

    def abort(self, job: str) -> None:
        with suppress(api_spec.JobNotRunning, api_spec.InternalError):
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
                yield Server(kit, session)
            finally:
                with suppress(Exception):
                    session.close()
        except Exception as error:
            if not type(error).__module__.startswith("nvflare"):
                raise
            raise SecureDbfedError(f"FLARE's server failed ({error}). See {kit.log}.") from error
