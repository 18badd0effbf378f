"""Run a federation to its end: wait for the sites, submit the job, and do so again if it breaks."""

import errno
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from secure_dbfed.deploy.conductor import JobSettings, SilenceError
from secure_dbfed.deploy.events import Event, EventFile
from secure_dbfed.deploy.flare import admin, workspace
from secure_dbfed.deploy.kit import Kit
from secure_dbfed.deploy.record import Record
from secure_dbfed.deploy.terms import describe
from secure_dbfed.errors import InputError, WriteError, listing

_LOOK_SECONDS, _ASK_SECONDS = 0.1, 1.5
_FRUITLESS_ATTEMPTS = 4
_CLOSING_SECONDS, _PAUSING_SECONDS = 30, 60
_STARTING_SECONDS = 180


def serve(
    kit: Kit, record: Record, out: Path, wait: int, step_timeout: int, tell: Callable[[Event], None]
) -> dict[str, Any]:
    """`wait` is how long a site may be away, and `step_timeout` how long it may take to answer."""
    kit.require_outside(out)
    with kit.locked():
        _require_free_port(kit)
        record.write(out)
        workspace.prepare_coordinator(
            kit, JobSettings(offer=record.offer, step_seconds=step_timeout)
        )
        with admin.serving(kit) as server:
            tell(Event(kind="note", text=f"{describe(record.offer)} Listening at {kit.address}."))
            supervisor = _Supervisor(server, workspace.events_of(kit), record, out, wait, tell)
            try:
                return supervisor.run()
            except (SilenceError, WriteError) as error:
                is_own = isinstance(error, WriteError)  # its text holds a path
                with suppress(Exception):  # no second failure may hide the first
                    supervisor.pause(kit, "It cannot write to its disk." if is_own else str(error))
                raise


@dataclass
class _Supervisor:
    server: admin.Server
    events: EventFile
    record: Record
    out: Path
    wait: int
    tell: Callable[[Event], None]
    away_since: dict[str, float] = field(default_factory=dict)
    fruitless: int = 0
    job: str | None = None

    def run(self) -> dict[str, Any]:
        while True:
            while self._roll_call() is None:
                time.sleep(0.5)
            self.fruitless += 1
            job = self.job = self.server.submit(self.record.offer.sites)
            ending = self._watch(job)
            if ending.kind == "stalled":
                raise SilenceError(ending.text)
            if ending.kind != "broken":
                return self._close(job, ending)
            self.server.abort(job)
            if self.fruitless == _FRUITLESS_ATTEMPTS:
                raise SilenceError(
                    f"The run broke off {self.fruitless} times without finishing a round, the last "
                    f"time because {ending.text}. See flare.log in the sites' kits."
                )
            self.tell(Event(kind="note", text=f"Taking the run up again: {ending.text}."))

    def pause(self, kit: Kit, reason: str) -> None:
        """Tell the sites that are still there why the coordinator leaves.

        That takes a job of its own: the run's job waits for a site, or never began.
        """
        if self.job:
            self.server.abort(self.job)
        present = self.server.jobs_by_site()
        if sites := tuple(site for site in self.record.offer.sites if site in present):
            offer = self.record.offer.model_copy(update={"sites": sites})
            workspace.change_job(kit, JobSettings(offer=offer, step_seconds=0, pause=reason))
            self._await_end(self.server.submit(sites), _PAUSING_SECONDS)

    def _await_end(self, job: str, seconds: int) -> str | None:
        deadline = time.monotonic() + seconds
        while not (status := self.server.ending_of(job)) and time.monotonic() < deadline:
            time.sleep(0.3)
        return status

    def _roll_call(self) -> dict[str, set[str]] | None:
        """Every site's jobs, or None while one is away."""
        present, now = self.server.jobs_by_site(), time.monotonic()
        away = [site for site in self.record.offer.sites if site not in present]
        if extra := sorted(present.keys() - set(self.record.offer.sites)):
            self.tell(Event(kind="warning", text=f"Connected, but not invited: {listing(extra)}."))
        if away and away != list(self.away_since):
            self.tell(Event(kind="note", text=f"Waiting up to {self.wait} s for {listing(away)}."))
        self.away_since = {site: self.away_since.get(site, now) for site in away}
        if late := [site for site, since in self.away_since.items() if now - since > self.wait]:
            what = "left the run, and did not come back" if self.job else "did not connect"
            raise SilenceError(f"{listing(late)} {what} within {self.wait} s.")
        return None if away else present

    def _watch(self, job: str) -> Event:
        """Until the job finishes, fails or breaks."""
        submitted = asked = time.monotonic()
        started, doubt = False, None
        while True:
            for event in (event for event in self.events.news() if event.job == job):
                if event.kind in ("finished", "failed", "stalled", "broken"):
                    return event
                started = True
                if event.kind == "began":
                    self._save(begun=True)
                self.fruitless *= event.kind != "round"
                self.tell(event)
            if doubt:  # only now, since the job may have written its last word meanwhile
                return Event(kind="broken", text=doubt)
            time.sleep(_LOOK_SECONDS)
            if time.monotonic() - asked > _ASK_SECONDS:
                doubt, asked = self._why_broken(job, started), time.monotonic()
                if not started and asked - submitted > _STARTING_SECONDS:
                    doubt = doubt or "FLARE did not start the job"

    def _why_broken(self, job: str, started: bool) -> str | None:
        jobs = self._roll_call() or {}
        # A site that was restarted connects again, but FLARE does not put it back into its job.
        idle = [site for site in self.record.offer.sites if job not in jobs.get(site, {job})]
        if started and idle:
            return f"{listing(idle)} lost the job"
        ending = self.server.ending_of(job)
        return ending and f"FLARE ended the job as {ending}"

    def _save(self, **changes: Any) -> None:
        self.record = self.record.model_copy(update=changes)
        self.record.write(self.out)

    def _close(self, job: str, ending: Event) -> dict[str, Any]:
        if ending.result:
            self._save(result=ending.result)
        # The sites are being told how the run ended, which needs the server.
        status = self._await_end(job, _CLOSING_SECONDS)
        if not ending.result:
            raise ending.error()
        if status != admin.COMPLETED:
            text = f"Every site has saved the run, but FLARE's job ended as {status or 'unknown'}."
            self.tell(Event(kind="warning", text=text))
        return ending.result


def _require_free_port(kit: Kit) -> None:
    host = kit.card.host if kit.is_local else ""
    try:
        socket.create_server((host, kit.card.port)).close()
    except OSError as error:
        cause = "is in use" if error.errno == errno.EADDRINUSE else "may not be used"
        raise InputError(
            f"Port {kit.card.port} {cause}. Free it, or change port in every party's kit.toml."
        ) from error
