"""A method is the list of sums that sites take part in."""

from dataclasses import dataclass

from secure_dbfed.federation.site import Exchange
from secure_dbfed.privacy.plan import SideRelease


@dataclass(frozen=True)
class Method:
    opening: tuple[Exchange, ...]  # as round 0
    each_round: tuple[Exchange, ...]
    closing: tuple[Exchange, ...]  # as the round after the last
    side_releases: tuple[SideRelease, ...] = ()
    slice_per_group: bool = False
    model_per_client: bool = False

    @property
    def exchanges(self) -> dict[str, Exchange]:
        return {e.name: e for e in (*self.opening, *self.each_round, *self.closing)}
