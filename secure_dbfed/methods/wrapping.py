"""A method with further sums, before its first round or on the model that it has trained."""

from collections.abc import Sequence

from secure_dbfed.core.plan import SideRelease
from secure_dbfed.federation.stage import Exchange, State
from secure_dbfed.methods.method import Method


class Wrapper(Method):
    def __init__(
        self,
        base: Method,
        side_releases: Sequence[SideRelease] = (),
        opening_releases: Sequence[SideRelease] = (),
    ) -> None:
        super().__init__(base.config)
        self._base, self.slice_per_group = base, base.slice_per_group
        self.side_releases = (*base.side_releases, *opening_releases, *side_releases)
        self.closing_releases: Sequence[SideRelease] = (*closing_releases(base), *side_releases)

    def own_closing(self) -> Sequence[Exchange]:
        return ()

    def init(self, state: State) -> None:
        self._base.init(state)

    def opening(self) -> Sequence[Exchange]:
        return self._base.opening()

    def exchanges(self, round_: int) -> Sequence[Exchange]:
        return self._base.exchanges(round_)

    def closing(self) -> Sequence[Exchange]:
        return (*self._base.closing(), *self.own_closing())


def closing_releases(method: Method) -> Sequence[SideRelease]:
    """Those that the closing sums may ask for."""
    if isinstance(method, Wrapper):
        return method.closing_releases
    return method.side_releases if method.closing() else ()
