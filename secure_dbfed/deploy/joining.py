"""Keep a site connected until its run ends, through restarts of the coordinator."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from secure_dbfed.deploy.events import Event
from secure_dbfed.deploy.flare import process, workspace
from secure_dbfed.deploy.kit import Kit
from secure_dbfed.deploy.site_settings import SiteSettings
from secure_dbfed.errors import SecureDbfedError
from secure_dbfed.store.folder import RunFolder

_LOOK_SECONDS, _PROBE_SECONDS = 0.1, 1.0
_PROXY_PATIENCE = 10  # times as long between probes, since a proxy logs each and may limit them
_ADMISSION_SECONDS = 90
_FAREWELL_SECONDS = 25
_FRUITLESS_STARTS = 3


def join(kit: Kit, site_settings: SiteSettings, wait: int, tell: Callable[[Event], None]) -> Path:
    """The finished run's folder. `wait` is how long the coordinator may be away."""
    with kit.locked():
        site_settings.pinned_run.unlink(missing_ok=True)
        if site_settings.named_by_run or not RunFolder(site_settings.out).is_finished:
            return _Attendance(kit, site_settings, wait, tell).run()
        tell(Event(kind="note", text="The run is finished here. Others may still need this site."))
        return _Attendance(
            kit, site_settings, min(wait, _FAREWELL_SECONDS), tell, site_settings.out
        ).run()


@dataclass
class _Attendance:
    kit: Kit
    site_settings: SiteSettings
    wait: int
    tell: Callable[[Event], None]
    finished: Path | None = None
    fruitless: int = 0
    connected: bool = False  # at any time
    paused_by: str | None = None  # why the coordinator said that it left

    @cached_property
    def _probe_seconds(self) -> float:
        return _PROBE_SECONDS * (_PROXY_PATIENCE if self.kit.proxy else 1)

    def run(self) -> Path:
        while self._await_coordinator():
            self.fruitless += 1
            if self.fruitless > _FRUITLESS_STARTS:
                raise SecureDbfedError(
                    f"The coordinator at {self.kit.address} answers, but FLARE could not connect "
                    f"{self.kit.card.name} to it. See {self.kit.log}."
                )
            ending = self._attend()
            if ending and ending.kind == "failed":
                raise ending.error()
            if ending and not self.finished:
                raise SecureDbfedError(f"The coordinator stopped the run. {ending.text}")
            if ending:
                break
        assert self.finished is not None
        return self.finished

    def _await_coordinator(self) -> bool:
        """False if it stays away, and this site needs it no more."""
        deadline, told = time.monotonic() + self.wait, False
        while cause := self.kit.why_unreachable():
            where = f"the coordinator at {self.kit.address} ({cause})"
            if time.monotonic() > deadline:
                if self.finished:
                    return False
                raise SecureDbfedError(self._why_alone(where))
            if not told:
                awaited = "the coordinator to come back" if self.connected else where
                self.tell(Event(kind="note", text=f"Waiting up to {self.wait} s for {awaited}."))
            told = True
            time.sleep(self._probe_seconds / 2)
        return True

    def _why_alone(self, where: str) -> str:
        again = "The same join command continues an unfinished run."
        if self.paused_by:
            return (
                f"The coordinator paused the run, and was not back within {self.wait} s. "
                f"{self.paused_by} {again}"
            )
        if not self.connected:
            route = "Behind a proxy, set HTTPS_PROXY."
            if self.kit.proxy:
                route = (
                    f"The proxy must allow CONNECT to {self.kit.address}. To connect directly, "
                    f"add {self.kit.card.host} to NO_PROXY."
                )
            return (
                f"Could not reach {where} within {self.wait} s. Check that serve runs and that "
                f"its port is open. {route} {again}"
            )
        if not self.site_settings.pinned_run.exists():
            return (
                "The coordinator left without beginning a run with this site, and was not "
                f"back within {self.wait} s. Ask whether the site is invited."
            )
        return (
            f"Lost {where} during the run, and it was not back within {self.wait} s. Either serve "
            f"has stopped, or the network between you is down. {again}"
        )

    def _attend(self) -> Event | None:
        """The event that ends the run, or None if FLARE must be started again."""
        workspace.prepare_site(self.kit, self.site_settings)
        events, ending = workspace.events_of(self.kit), None
        with process.running(self.kit) as flare:
            probed, misses = time.monotonic(), 0
            deadline: float | None = probed + _ADMISSION_SECONDS
            while True:
                for event in events.news():
                    if event.kind == "connected" and not ending:
                        deadline, self.fruitless, self.connected = None, 0, True
                        self.tell(Event(kind="note", text="Connected. Waiting for the run."))
                        self.paused_by = None
                    elif event.kind == "paused":
                        self.paused_by = event.text
                        text = f"The coordinator has paused the run. {event.text}"
                        self.tell(Event(kind="note", text=text))
                    elif event.kind == "round":  # so the coordinator is there
                        probed, misses = time.monotonic(), 0
                    elif event.kind == "finished":
                        self.finished = Path(event.text)
                    elif event.kind in ("failed", "dismissed") and not ending:
                        # The site's last answer is still on its way.
                        ending, deadline = event, time.monotonic() + _FAREWELL_SECONDS
                    elif event.kind == "ended" and ending:
                        return ending
                    self.tell(event)
                now = time.monotonic()
                if flare.poll() is not None or (deadline and now > deadline) or misses > 1:
                    return ending
                if now - probed > self._probe_seconds:
                    probed, misses = now, misses + 1 if self.kit.why_unreachable() else 0
                time.sleep(_LOOK_SECONDS)
