"""The coordinator's side of the conversation. The sites say which sums a method needs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from secure_dbfed.aggregation.base import Adder, Payload
from secure_dbfed.aggregation.plain import PlainAdder
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.merging import merged
from secure_dbfed.deploy import messages
from secure_dbfed.deploy.events import Event
from secure_dbfed.deploy.messages import (
    Acceptance,
    Account,
    Dismiss,
    Done,
    Enquiry,
    FinalMetrics,
    Finish,
    Header,
    Lend,
    Message,
    Offer,
    OtherVersionError,
    PassOn,
    Pause,
    Prepare,
    R,
    Readiness,
    Refusal,
    Spending,
)
from secure_dbfed.deploy.terms import differences, fewest_sites, require_same_columns
from secure_dbfed.errors import InputError, SecureDbfedError, listing
from secure_dbfed.federation.driver import drive
from secure_dbfed.federation.messages import Begin, Progress, RemainingSums, SitesNeededError, Turn
from secure_dbfed.storage import Document
from secure_dbfed.store.attendance import attendance_of


class JobSettings(Document):
    offer: Offer
    sites: tuple[str, ...]  # those that are there
    step_seconds: int  # how long a site may take to answer
    pause: Pause | None = None  # if set, the job only tells the sites why the coordinator leaves


class Channel(Protocol):
    @property
    def sites(self) -> Sequence[str]:
        """Those that it reaches, in the federation's order."""

    def broadcast(
        self, request: Message, sites: Sequence[str], *, briefly: bool = False
    ) -> dict[str, Message]:
        """These sites' replies, in their order, or else SilenceError."""

    def is_anyone_back(self) -> bool:
        """Whether a site that it does not reach waits to be let in."""


class SilenceError(SecureDbfedError):
    """Some sites did not answer. The run can be resumed."""

    def __init__(self, message: str, sites: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.sites = tuple(sites)


class RegroupError(SilenceError):
    """The run has stopped between two rounds, where nothing is lost, to let a site back in."""


FINISHED_WITHOUT = (
    "It made its closing sums without this site, which was away. Any other site can give it a copy "
    "of the model."
)


@dataclass
class _Remote:
    """The sites at the other end of a channel, as the driver's transport."""

    channel: Channel
    tell: Callable[[Event], None]
    sites: Sequence[str]
    is_encrypted: bool
    ready: dict[str, Readiness] = field(default_factory=dict)
    rounds: int = 0
    saved: tuple[int, ...] = ()

    def progress(self) -> Mapping[str, Progress]:
        return {name: site.progress for name, site in self.ready.items()}

    def begin(self, request: Begin) -> RemainingSums:
        after, dealt = request.after_round, None
        current = [name for name, site in self.progress().items() if after in site.checkpoints]
        if self.is_encrypted or len(current) < len(self.sites):
            replies = self.channel.broadcast(Message.of(PassOn(after_round=after)), current[:1])
            _read(replies, Done)
            dealt = replies[current[0]].payload()
        remaining, *others = self.request(request, RemainingSums, dealt).values()
        if any(other != remaining for other in others):
            raise InputError("The sites' run folders tell different histories. Start a new run.")
        self.rounds, self.saved = remaining.rounds, remaining.saved
        self.tell(Event(kind="began", round=after, rounds=self.rounds, sites=tuple(self.sites)))
        return remaining

    def ask(self, turn: Turn, payload: Payload) -> Iterator[Payload]:
        replies = self.channel.broadcast(Message.of(turn, payload), self.sites)
        _read(replies, Done)
        return (replies.pop(name).payload() for name in list(replies))

    def request(
        self, content: Document, kind: type[R], payload: Payload | None = None
    ) -> dict[str, R]:
        return _read(self.channel.broadcast(Message.of(content, payload), self.sites), kind)

    def round_ended(self, round_: int) -> None:
        if round_ in self.saved:  # any other is lost if its block is not finished
            self.tell(Event(kind="round", round=round_, rounds=self.rounds))
            if self.channel.is_anyone_back():
                raise RegroupError("a site is back")


def coordinate(channel: Channel, offer: Offer, tell: Callable[[Event], None]) -> None:
    """Take the sites from wherever they all are to the end of the run."""
    sites = _Remote(channel, tell, channel.sites, bool(offer.settings.get("encrypt")))
    try:
        result = _conduct(sites, offer)
    except (SilenceError, SitesNeededError):
        raise
    except SecureDbfedError as error:
        _dismiss(channel, channel.sites, str(error))
        raise
    tell(Event(kind="finished", result=result))
    _dismiss(channel, sites.sites, None)
    if left_out := [site for site in channel.sites if site not in sites.sites]:
        _dismiss(channel, left_out, FINISHED_WITHOUT)


def pause(channel: Channel, request: Pause) -> None:
    with suppress(SilenceError):
        channel.broadcast(Message.of(request), channel.sites, briefly=True)


def _choose_sites(
    acceptances: Mapping[str, Acceptance], offer: Offer
) -> tuple[list[str], list[str]]:
    """Those to go on with, and those that may be needed besides.

    Closing sums that have begun cost nothing more with the same sites, so no other joins those.
    """
    finished = [one for one in acceptances.values() if one.is_finished]
    closings = [sites for one in finished or acceptances.values() for sites in one.closings[::-1]]
    whole = [sites for sites in closings if all(site in acceptances for site in sites)]
    wanted = (*whole, *closings, offer.sites)[0]
    sites = [site for site in acceptances if site in wanted or not (whole or finished)]
    absent = [site for site in wanted if site not in sites]
    if len(sites) < fewest_sites(offer):
        raise SitesNeededError(absent, "too few sites are left")
    return sites, absent


def _conduct(sites: _Remote, offer: Offer) -> dict[str, Any]:
    if offer.choices:
        require_same_columns(sites.request(Enquiry(offer=offer), Header), offer)
    acceptances = sites.request(offer, Acceptance)
    sites.sites, absent = _choose_sites(acceptances, offer)
    chosen = {name: acceptances[name] for name in sites.sites}
    schema, notices = offer.agreed_schema, Notices()
    if offer.choices:  # each site merges them for itself
        drafts = {name: one.draft for name, one in chosen.items() if one.draft}
        schema = merged(drafts, schema, notices)
    sites.ready = sites.request(Prepare(acceptances=chosen), Readiness, _borrowed(sites, chosen))
    _require_agreement(sites.ready)
    done = drive(sites, _adder(offer), absent=absent, on_round=sites.round_ended)
    spending = sites.request(Account(), Spending)
    outcome, *_ = sites.request(Finish(spending=tuple(spending.values())), FinalMetrics).values()
    first = sites.ready[sites.sites[0]]
    # A site that has left can have spent no more than its plan.
    most = partial(Spending, epsilon=first.settings.get("dp_epsilon"))
    described = {}
    if schema and offer.settings.get("job") == "describe":
        described = {"schema": schema.model_dump(mode="json"), "report": outcome.report}
        for notice in () if outcome.report else notices.warnings:
            sites.tell(Event(kind="warning", text=str(notice)))
    return described | {
        "format_version": 1,
        "run": offer.run,
        "settings": first.settings,
        "sites": [
            (spending.get(name) or most(name=name)).model_dump(mode="json") | {"rows": rows}
            for name, rows in first.rows.items()
        ],
        "forfeited_rounds": list(done.forfeited),
        "attendance": attendance_of(offer.sites, done.rounds, done.forfeited, done.absences),
        "closing_sites": list(sites.sites),
        "metrics": outcome.metrics,
    }


def _borrowed(sites: _Remote, acceptances: dict[str, Acceptance]) -> Payload | None:
    """The model of a validation, if a site lacks it. The coordinator cannot read it."""
    held = {name: one.holding for name, one in acceptances.items() if one.holding}
    if not (lacking := [name for name, one in held.items() if not one.model]):
        return None
    if not (lenders := [name for name, one in held.items() if one.lends]):
        raise InputError(
            f"No site passes the model on to {listing(lacking)}. That takes --encrypt, and a site "
            "that has it. One that trained it with another kit, or without --dp-epsilon, must "
            "name its run folder with `join --validate RUN`."
        )
    replies = sites.channel.broadcast(Message.of(Lend(acceptances=acceptances)), lenders[:1])
    _read(replies, Done)
    return replies[lenders[0]].payload()


def _adder(offer: Offer) -> Adder:
    if not offer.settings.get("encrypt"):
        return PlainAdder()
    from secure_dbfed.aggregation.encrypted import EncryptedAdder

    return EncryptedAdder()


def _dismiss(channel: Channel, sites: Sequence[str], reason: str | None) -> None:
    with suppress(SilenceError):  # a site that has refused may be gone already
        channel.broadcast(Message.of(Dismiss(reason=reason)), sites, briefly=True)


def _read(replies: Mapping[str, Message], kind: type[R]) -> dict[str, R]:
    answers: dict[str, R] = {}
    refusals: dict[Refusal, list[str]] = {}
    for name, reply in replies.items():
        try:
            content = reply.content()
        except OtherVersionError as error:
            raise InputError(
                f"The site {name!r} runs secure-dbfed {error}, and the coordinator "
                f"{messages.VERSION}. Install the same version everywhere."
            ) from None
        if isinstance(content, kind):
            answers[name] = content
        elif isinstance(content, Refusal):
            refusals.setdefault(content, []).append(name)
        else:
            raise SecureDbfedError(f"The site {name!r} gave an answer that fits no question.")
    if refusals:
        told = (
            f"{listing(names)} {'refused' if one.by_choice else 'stopped'}: {one.reason[:1000]}"
            for one, names in refusals.items()
        )
        error_kind = InputError if all(one.by_choice for one in refusals) else SecureDbfedError
        raise error_kind(" ".join(told))
    return answers


def _require_agreement(ready: Mapping[str, Readiness]) -> None:
    (first, expected), *others = ready.items()
    for name, found in others:
        differing = differences(expected.settings | expected.model, found.settings | found.model)
        if not differing and not np.allclose(expected.first_weights, found.first_weights, 1e-5):
            differing = ["the first weights, so they need the same release of torch"]
        if differing:
            raise InputError(
                f"The sites {first!r} and {name!r} would train different models. "
                f"They differ in {listing(differing)}."
            )
