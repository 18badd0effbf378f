"""The coordinator's side of the conversation. The sites say which sums a method needs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from secure_dbfed.aggregation.base import Adder, Payload
from secure_dbfed.aggregation.plain import PlainAdder
from secure_dbfed.deploy import messages
from secure_dbfed.deploy.events import Event
from secure_dbfed.deploy.messages import (
    Acceptance,
    Account,
    Dismiss,
    Done,
    FinalMetrics,
    Finish,
    Message,
    Offer,
    OtherVersionError,
    Pause,
    Prepare,
    R,
    Readiness,
    Refusal,
    Spending,
)
from secure_dbfed.deploy.terms import differences
from secure_dbfed.errors import InputError, SecureDbfedError, listing
from secure_dbfed.protocol.driver import drive
from secure_dbfed.protocol.messages import Begin, Progress, RemainingSums, Turn
from secure_dbfed.storage import Document


class JobSettings(Document):
    offer: Offer
    step_seconds: int  # how long a site may take to answer
    pause: str | None = None  # if set, the job only tells the sites why the coordinator leaves


class Channel(Protocol):
    def broadcast(self, request: Message, *, briefly: bool = False) -> dict[str, Message]:
        """Every site's reply, in the federation's order, or else SilenceError."""


class SilenceError(SecureDbfedError):
    """Some sites did not answer. The run can be resumed."""


@dataclass
class _Remote:
    """The sites at the other end of a channel, as the driver's transport."""

    channel: Channel
    tell: Callable[[Event], None]
    ready: dict[str, Readiness] = field(default_factory=dict)
    rounds: int = 0
    saved: tuple[int, ...] = ()

    def progress(self) -> Mapping[str, Progress]:
        return {name: site.progress for name, site in self.ready.items()}

    def begin(self, request: Begin) -> RemainingSums:
        remaining, *others = self.request(request, RemainingSums).values()
        if any(other != remaining for other in others):
            raise InputError("The sites' run folders tell different histories. Start a new run.")
        self.rounds, self.saved = remaining.rounds, remaining.saved
        self.tell(Event(kind="began", round=request.after_round, rounds=self.rounds))
        return remaining

    def ask(self, turn: Turn, payload: Payload) -> Iterator[Payload]:
        replies = self.channel.broadcast(Message.of(turn, payload))
        _read(replies, Done)
        return (replies.pop(name).payload() for name in list(replies))

    def request(self, content: Document, kind: type[R]) -> dict[str, R]:
        return _read(self.channel.broadcast(Message.of(content)), kind)

    def round_ended(self, round_: int) -> None:
        if round_ in self.saved:  # any other is lost if its block is not finished
            self.tell(Event(kind="round", round=round_, rounds=self.rounds))


def conduct(channel: Channel, offer: Offer, tell: Callable[[Event], None]) -> None:
    """Take the sites from wherever they all are to the end of the run."""
    try:
        result = _train(_Remote(channel, tell), offer)
    except SilenceError:
        raise
    except SecureDbfedError as error:
        _dismiss(channel, str(error))
        raise
    tell(Event(kind="finished", result=result))
    _dismiss(channel, None)


def pause(channel: Channel, reason: str) -> None:
    with suppress(SilenceError):
        channel.broadcast(Message.of(Pause(reason=reason)), briefly=True)


def _train(sites: _Remote, offer: Offer) -> dict[str, Any]:
    acceptances = sites.request(offer, Acceptance)
    sites.ready = sites.request(Prepare(acceptances=acceptances), Readiness)
    _require_agreement(sites.ready)
    done = drive(sites, _adder(offer), on_round=sites.round_ended)
    spending = sites.request(Account(), Spending)
    outcome, *_ = sites.request(Finish(spending=tuple(spending.values())), FinalMetrics).values()
    return {
        "format_version": 1,
        "run": offer.run,
        "settings": sites.ready[offer.sites[0]].settings,
        "sites": [
            spending[name].model_dump(mode="json") | {"rows": acceptance.rows}
            for name, acceptance in acceptances.items()
        ],
        "forfeited_rounds": list(done.forfeited),
        "metrics": outcome.metrics,
    }


def _adder(offer: Offer) -> Adder:
    if not offer.settings.get("encrypt"):
        return PlainAdder()
    from secure_dbfed.aggregation.encrypted import EncryptedAdder

    return EncryptedAdder()


def _dismiss(channel: Channel, reason: str | None) -> None:
    with suppress(SilenceError):  # a site that has refused may be gone already
        channel.broadcast(Message.of(Dismiss(reason=reason)), briefly=True)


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
            f"{listing(names)} {'refused' if one.by_choice else 'stopped'}: {one.reason[:500]}"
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
