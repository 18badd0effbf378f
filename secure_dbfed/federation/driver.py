"""The coordinator's side of every run. It only adds, and knows no method, model or key."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from secure_dbfed.aggregation.base import Adder, Payload
from secure_dbfed.errors import InputError, listing
from secure_dbfed.federation.messages import (
    NOT_STARTED,
    Begin,
    Progress,
    RemainingSums,
    SitesNeededError,
    Turn,
)
from secure_dbfed.progress import track


class Sites(Protocol):
    def ask(self, turn: Turn, payload: Payload) -> Iterator[Payload]:
        """Every site's reply, one at a time."""


class Transport(Sites, Protocol):
    """The way to the sites: a `Session` in this process, a network, or the audit's tap."""

    def progress(self) -> Mapping[str, Progress]: ...

    def begin(self, request: Begin) -> RemainingSums: ...


def drive(
    transport: Transport,
    adder: Adder,
    *,
    absent: Sequence[str] = (),
    title: str | None = None,
    on_round: Callable[[int], None] = lambda round_: None,
    has_stopped: Callable[[], bool] = lambda: False,
) -> RemainingSums:
    """Take the sites from the last round that all have saved to the end of the run.

    `absent` are the sites that the transport does not reach. A `title` shows a progress bar.
    `has_stopped` tells whether the sites have ended the rounds early.
    """
    progress = transport.progress()
    after = _last_common_round(progress)
    if absent and after < 0:
        raise SitesNeededError(absent, "every site takes part in its opening sums")
    # A round that any site paid for may have been seen, so it is never run again.
    lost = sorted({round_ for site in progress.values() for round_ in site.paid if round_ > after})
    remaining = transport.begin(
        Begin(after_round=after, forfeited=tuple(lost), closing=_closing(progress, absent))
    )
    exchanges = defaultdict(list)
    for exchange, round_ in remaining.sums:
        exchanges[round_].append(exchange)

    def perform(round_: int) -> None:
        for exchange in exchanges[round_]:
            add_up(transport, adder, exchange, round_)

    rounds = [round_ for round_ in exchanges if 1 <= round_ <= remaining.rounds]
    perform(0)
    for round_ in track(rounds, title, done=remaining.rounds - len(rounds)) if title else rounds:
        if has_stopped():
            break
        perform(round_)
        on_round(round_)
    perform(remaining.rounds + 1)
    return remaining


def add_up(sites: Sites, adder: Adder, exchange: str, round_: int) -> None:
    total = adder.add(sites.ask(Turn(exchange=exchange, round=round_, phase="send"), {}))
    deque(sites.ask(Turn(exchange=exchange, round=round_, phase="receive"), total), maxlen=0)


def _closing(sites: Mapping[str, Progress], absent: Sequence[str]) -> int | None:
    if absent and all(site.is_finished for site in sites.values()):
        return None
    if common := set.intersection(*(set(site.closings) for site in sites.values())):
        return min(common)
    if absent and (done := [name for name, site in sites.items() if site.is_finished]):
        why = f"its closing sums are final. {listing(done)} can give the others a copy of the model"
        raise SitesNeededError(absent, why)
    if absent:
        raise SitesNeededError(absent, "closing sums without it would give its own counts away")
    raise InputError("The sites began their closing sums with other sites. Start a new run.")


def _last_common_round(sites: Mapping[str, Progress]) -> int:
    """Of the sites that took part in the newest round. Those that were away catch up."""
    leader = max(sites.values(), key=lambda site: max(site.checkpoints, default=NOT_STARTED))
    current = [site for name, site in sites.items() if name not in leader.absent]
    common = set(leader.checkpoints).intersection(*(site.checkpoints for site in current))
    under_way = any(site.has_sent for site in sites.values())
    if not common or (under_way and not all(site.has_folder for site in sites.values())):
        behind = min(
            sites,
            key=lambda n: (
                sites[n].has_folder,
                n in leader.absent,
                sorted(sites[n].checkpoints)[-1:],
            ),
        )
        raise InputError(
            f"The site {behind!r} has lost its part of the run. It must join with the --out that "
            "it began with. Without that folder, go on without the site, or start a new run."
        )
    return max(common)
