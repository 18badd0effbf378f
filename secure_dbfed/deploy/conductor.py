"""The coordinator's side of the conversation. The sites say which sums a method needs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any, Protocol

import numpy as np

from secure_dbfed.aggregation.base import Adder, Payload
from secure_dbfed.aggregation.plain import PlainAdder
from secure_dbfed.deploy import messages
from secure_dbfed.deploy.events import Event
from secure_dbfed.deploy.messages import (
    Account,
    Begin,
    Dismiss,
    Done,
    Finish,
    Message,
    Offer,
    OtherVersionError,
    Outcome,
    Prepare,
    Programme,
    R,
    Readiness,
    Refusal,
    Spending,
    Standing,
    Turn,
)
from secure_dbfed.deploy.terms import differences
from secure_dbfed.errors import InputError, SecureDbfedError, listing
from secure_dbfed.federation.coordinator import Coordinator
from secure_dbfed.federation.step import Step
from secure_dbfed.storage import Document


class Brief(Document):
    offer: Offer
    step_seconds: int  # how long a site may take to answer


class Line(Protocol):
    def broadcast(self, request: Message, *, briefly: bool = False) -> dict[str, Message]:
        """Every site's reply, in the federation's order, or else SilenceError."""


class SilenceError(SecureDbfedError):
    """Some sites did not answer. The run can be resumed."""


@dataclass(frozen=True)
class _Remote:
    """The sites at the other end of a line, as a Federation."""

    line: Line

    def ask(self, step: Step, payload: Payload) -> Iterator[Payload]:
        replies = self.line.broadcast(Message.of(Turn(**asdict(step)), payload))
        _read(replies, Done)
        return (replies.pop(name).payload() for name in list(replies))

    def request(self, content: Document, kind: type[R]) -> dict[str, R]:
        return _read(self.line.broadcast(Message.of(content)), kind)


def conduct(line: Line, offer: Offer, tell: Callable[[Event], None]) -> None:
    """Take the sites from wherever they all are to the end of the run."""
    try:
        result = _train(_Remote(line), offer, tell)
    except SilenceError:
        raise
    except SecureDbfedError as error:
        _dismiss(line, str(error))
        raise
    tell(Event(kind="finished", result=result))
    _dismiss(line, None)


def _train(sites: _Remote, offer: Offer, tell: Callable[[Event], None]) -> dict[str, Any]:
    standings = sites.request(offer, Standing)
    ready = sites.request(Prepare(standings=standings), Readiness)
    _require_agreement(ready)
    after = _last_common_round(ready)
    lost = sorted({r for one in ready.values() for r in one.paid if r > after})
    programme, *others = sites.request(
        Begin(after_round=after, forfeited=tuple(lost)), Programme
    ).values()
    if any(other != programme for other in others):
        raise InputError("The sites' run folders tell different histories. Start a new run.")

    tell(Event(kind="began", round=after, rounds=programme.rounds))
    coordinator = Coordinator(sites, _adder(offer))
    for round_, sums in groupby(programme.sums, key=lambda one: one[1]):
        for exchange, _ in sums:
            coordinator.exchange(exchange, round_)
        if round_ <= programme.rounds:
            tell(Event(kind="round", round=round_, rounds=programme.rounds))

    spending = sites.request(Account(), Spending)
    outcome, *_ = sites.request(Finish(spending=tuple(spending.values())), Outcome).values()
    return {
        "format_version": 1,
        "run": offer.run,
        "settings": ready[offer.sites[0]].settings,
        "sites": [
            spending[name].model_dump(mode="json") | {"rows": standing.rows}
            for name, standing in standings.items()
        ],
        "forfeited_rounds": list(programme.forfeited),
        "metrics": outcome.metrics,
    }


def _adder(offer: Offer) -> Adder:
    if not offer.settings.get("encrypt"):
        return PlainAdder()
    from secure_dbfed.aggregation.encrypted import EncryptedAdder

    return EncryptedAdder()


def _dismiss(line: Line, reason: str | None) -> None:
    with suppress(SilenceError):  # a site that has refused may be gone already
        line.broadcast(Message.of(Dismiss(reason=reason)), briefly=True)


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


def _last_common_round(ready: Mapping[str, Readiness]) -> int:
    common = set.intersection(*(set(one.checkpoints) for one in ready.values()))
    if not common:
        behind = min(ready, key=lambda name: max(ready[name].checkpoints, default=-2))
        raise InputError(
            f"The site {behind!r} has lost rounds that the others have finished. It must join "
            "with the --out that it began with. Without that folder, start a new run."
        )
    return max(common)
