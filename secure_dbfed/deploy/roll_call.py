"""Which sites a run goes on with, and for which it waits."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from secure_dbfed.deploy.coordinator import SilenceError
from secure_dbfed.errors import listing


@dataclass
class RollCall:
    sites: Sequence[str]
    fewest: int
    wait: float  # for a site without which the run cannot go on
    patience: float  # for one without which it can
    note: Callable[[str], None]
    needed: set[str] = field(default_factory=set)  # whatever their number
    newest: Sequence[str] = ()  # of the last attempt. Without any of them the run would fork
    slow: set[str] = field(default_factory=set)  # connected, but too slow to wait for
    _away_since: dict[str, float] = field(default_factory=dict)
    _seen: set[str] = field(default_factory=set)
    _awaited: list[str] = field(default_factory=list)

    def take(self, connected: Collection[str], now: float) -> tuple[str, ...] | None:
        """The sites to go on with, or None while others are awaited."""
        here = [site for site in self.sites if site in connected]
        away = [site for site in self.sites if site not in connected]
        self._away_since = {site: self._away_since.get(site, now) for site in away}
        self._seen.update(here)
        self.slow.difference_update(away, self.needed)  # a site that connects again starts afresh
        enough = self._suffice(here) and self.needed.isdisjoint(away)
        limit = min(self.wait, self.patience) if enough else self.wait
        late = [site for site in away if now - self._away_since[site] > limit]
        awaited = [site for site in away if site not in late]
        if not self._suffice([*here, *awaited]) or not self.needed.isdisjoint(late):
            what = "did not connect"
            if self._seen.issuperset(late):
                what = "left the run, and did not come back"
            raise SilenceError(f"{listing(late)} {what} within {self.wait:g} s.")
        if awaited and awaited != self._awaited:
            self.note(f"Waiting up to {limit:g} s for {listing(awaited)}.")
        self._awaited = awaited
        if awaited:
            return None
        quick = [site for site in here if site not in self.slow]
        return tuple(quick if self._suffice(quick) else here)

    def _suffice(self, sites: Collection[str]) -> bool:
        return len(sites) >= self.fewest and any(site in sites for site in self.newest or sites)
