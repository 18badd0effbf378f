"""Run a federation to its end: wait for the sites, submit the job, and do so again if it breaks."""

import errno
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from secure_dbfed.deploy.coordinator import FINISHED_WITHOUT, JobSettings, SilenceError
from secure_dbfed.deploy.events import Event
from secure_dbfed.deploy.flare import admin, workspace
from secure_dbfed.deploy.kit import Kit
from secure_dbfed.deploy.messages import Pause
from secure_dbfed.deploy.record import Record
from secure_dbfed.deploy.roll_call import RollCall
from secure_dbfed.deploy.terms import describe, fewest_sites
from secure_dbfed.errors import InputError, WriteError, listing

_LOOK_SECONDS, _ASK_SECONDS = 0.1, 1.5
_FRUITLESS_ATTEMPTS = 4
_CLOSING_SECONDS, _PAUSING_SECONDS = 30, 60
_STARTING_SECONDS = 180
_ENDINGS = "finished", "failed", "stalled", "broken", "regrouping", "needs"


@dataclass(frozen=True)
class Waits:
    """In seconds."""

    for_a_needed_site: int
    for_any_site: int
    for_an_answer: int


def serve(
    kit: Kit, record: Record, out: Path, waits: Waits, tell: Callable[[Event], None]
) -> dict[str, Any]:
    kit.require_outside(out)
    with kit.locked():
        _require_free_port(kit)
        record.write(out)
        workspace.prepare_coordinator(
            kit, JobSettings(offer=record.offer, sites=(), step_seconds=0)
        )
        with admin.serving(kit) as server:
            tell(Event(kind="note", text=f"{describe(record.offer)} Listening at {kit.address}."))
            supervisor = _Supervisor(kit, server, record, out, waits, tell)
            try:
                return supervisor.run()
            except (SilenceError, WriteError) as error:
                is_own = isinstance(error, WriteError)  # its text holds a path
                reason = "It cannot write to its disk." if is_own else str(error)
                with suppress(Exception):  # no second failure may hide the first
                    supervisor.pause(Pause(reason=reason), record.offer.sites)
                raise


class _Supervisor:
    def __init__(
        self,
        kit: Kit,
        server: admin.Server,
        record: Record,
        out: Path,
        waits: Waits,
        tell: Callable[[Event], None],
    ) -> None:
        self.kit, self.server, self.record, self.out = kit, server, record, out
        self.waits, self.tell, self.events = waits, tell, workspace.events_of(kit)
        offer = record.offer
        self.roll_call = RollCall(
            offer.sites,
            fewest_sites(offer),
            waits.for_a_needed_site,
            waits.for_any_site,
            self._note,
            needed=set() if record.begun else set(offer.sites),
            newest=record.newest_sites,
        )
        self.fruitless = 0
        self.job: str | None = None
        self.sites: tuple[str, ...] = ()  # of that job

    def run(self) -> dict[str, Any]:
        offer = self.record.offer
        while True:
            while (sites := self._who_is_there()[0]) is None:
                time.sleep(0.5)
            if absent := [site for site in offer.sites if site not in sites]:
                self._note(f"Going on without {listing(absent)}.")
            self.fruitless += 1
            job = self._submit(sites)
            ending = self._watch(job)
            if ending.kind in ("finished", "failed"):
                return self._close(job, ending)
            if ending.kind == "stalled":
                if self.roll_call.needed or len(sites) - len(ending.sites) < self.roll_call.fewest:
                    raise SilenceError(ending.text)
                self.roll_call.slow.update(ending.sites)
            elif ending.kind == "needs":
                self.roll_call.needed.update(ending.sites)
            if ending.kind in ("needs", "regrouping"):
                self._await_end(job, _CLOSING_SECONDS)
            self.server.abort(job)
            cause = ending.text.removesuffix(".")
            if self.fruitless == _FRUITLESS_ATTEMPTS:
                raise SilenceError(
                    f"The run broke off {self.fruitless} times without finishing a round, the last "
                    f"time because {cause}. See flare.log in the sites' kits."
                )
            self._note(ending.text if ending.sites else f"Taking the run up again: {cause}.")

    def pause(self, request: Pause, sites: Sequence[str]) -> None:
        """Tell those of these sites that are there why the coordinator leaves.

        That takes a job of its own: the run's job waits for a site, or never began.
        """
        if self.job:
            self.server.abort(self.job)
        connected = self.server.jobs_by_site()
        if there := tuple(site for site in sites if site in connected):
            self._await_end(self._submit(there, request), _PAUSING_SECONDS)

    def _submit(self, sites: tuple[str, ...], pause: Pause | None = None) -> str:
        job_settings = JobSettings(
            offer=self.record.offer, sites=sites, step_seconds=self.waits.for_an_answer, pause=pause
        )
        workspace.change_job(self.kit, job_settings)
        self.sites, self.job = sites, self.server.submit(sites)
        return self.job

    def _note(self, text: str) -> None:
        self.tell(Event(kind="note", text=text))

    def _await_end(self, job: str, seconds: int) -> str | None:
        deadline = time.monotonic() + seconds
        while not (status := self.server.ending_of(job)) and time.monotonic() < deadline:
            time.sleep(0.3)
        return status

    def _who_is_there(self) -> tuple[tuple[str, ...] | None, dict[str, set[str]]]:
        """The sites to go on with, or None while one is awaited, and every site's jobs."""
        jobs = self.server.jobs_by_site()
        if extra := sorted(jobs.keys() - set(self.record.offer.sites)):
            self.tell(Event(kind="warning", text=f"Connected, but not invited: {listing(extra)}."))
        return self.roll_call.take(jobs, time.monotonic()), jobs

    def _watch(self, job: str) -> Event:
        """Until the job finishes, fails or breaks."""
        submitted = asked = time.monotonic()
        started, doubt = False, None
        while True:
            for event in (event for event in self.events.news() if event.job == job):
                if event.kind in _ENDINGS:
                    return event
                started = True
                if event.kind == "began":
                    self._save(begun=True, newest_sites=event.sites)
                    self.roll_call.newest = event.sites
                    self.roll_call.needed.clear()
                if event.kind == "round":
                    self.fruitless = 0
                    if len(self.sites) == len(self.record.offer.sites):  # so all are there
                        asked = time.monotonic()
                self.tell(event)
            if doubt:  # only now, since the job may have written its last word meanwhile
                return Event(kind="broken", text=doubt)
            time.sleep(_LOOK_SECONDS)
            if time.monotonic() - asked > _ASK_SECONDS:
                doubt, asked = self._why_broken(job, started), time.monotonic()
                if not started and asked - submitted > _STARTING_SECONDS:
                    doubt = doubt or "FLARE did not start the job"

    def _why_broken(self, job: str, started: bool) -> str | None:
        sites, jobs = self._who_is_there()
        if sites is None:
            jobs = {}
        elif gone := [site for site in self.sites if site not in sites]:
            return f"{listing(gone)} left"
        elif len(sites) > len(self.sites):
            workspace.ask_to_regroup(self.kit)
        # A site that was restarted connects again, but FLARE does not put it back into its job.
        idle = [site for site in self.sites if job not in jobs.get(site, {job})]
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
        if absent := [site for site in self.record.offer.sites if site not in self.sites]:
            with suppress(Exception):  # one that came back too late waits to hear it
                self.pause(Pause(reason=FINISHED_WITHOUT, for_good=True), absent)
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
