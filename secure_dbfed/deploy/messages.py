"""All that passes between the coordinator and a site: a JSON head, and arrays as safetensors.

A run is Offer, Prepare, PassOn, Begin, a Turn for each half of each sum, Account, Finish and
Dismiss. It starts over from the Offer whenever the sites that are connected change.
A job that trains nothing differs only in its sums. If its schema is open, an Enquiry comes first.
If a site lacks the model of a validation, a Lend comes before Prepare.
A coordinator that gives up waiting for a site sends the others a Pause.
"""

import json
from importlib.metadata import version
from typing import Any, NamedTuple, TypeVar

import numpy as np
from pydantic import Field
from safetensors.numpy import load, save

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.aggregation.parameters import Name
from secure_dbfed.config.groups import ColumnSettings
from secure_dbfed.core.release import Release
from secure_dbfed.data.schema import Schema
from secure_dbfed.federation.messages import Begin, Progress, RemainingSums, Turn
from secure_dbfed.storage import Document
from secure_dbfed.store.parcel import Parcel
from secure_dbfed.store.report import RowsAre

# Sites must agree on every default and every method, so releases do not mix.
VERSION = version("secure-dbfed")


class Validated(Document):
    """The model to validate: the one that the sites have from an earlier run, or this one."""

    run: Name | None = None
    model: Parcel | None = None


class Offer(Document):
    run: Name
    sites: tuple[Name, ...]
    settings: dict[str, Any]
    agreed_schema: Schema | None
    choices: ColumnSettings | None = None  # if the sites are to draft what the schema leaves open
    validates: Validated | None = None


class Enquiry(Document):
    """A draft costs budget, so all that can be refused for nothing is asked about first."""

    offer: Offer


class Header(Document):
    columns: tuple[str, ...]
    person: str | None


class Holding(Document):
    """What a site brings to a validation. It follows from the site's settings and folders."""

    model: str | None = None  # the fingerprint, if the site has it
    lends: bool = False
    rows_are: RowsAre | None = None


class Acceptance(Document):
    """A site's answer to an offer that its policy allows."""

    rows: int = Field(gt=0)  # for training
    table_rows: int = Field(gt=0)
    closings: tuple[tuple[Name, ...], ...] = ()  # the sites with which it has begun closing sums
    is_finished: bool = False
    draft: Schema | None = None
    holding: Holding | None = None
    key_fingerprint: str | None = None  # of the roster
    fresh_key: str | None = None
    signature: str | None = None


class Prepare(Document):
    acceptances: dict[Name, Acceptance]


class Lend(Document):
    """One site is asked for the model to validate, which Prepare then carries to all, encrypted."""

    acceptances: dict[Name, Acceptance]


class Readiness(Document):
    settings: dict[str, Any]  # with every default filled in
    model: dict[str, Any]
    first_weights: tuple[float, ...]  # the size of each, which the seed decides
    progress: Progress
    rows: dict[Name, int]  # of every site in the run, absent ones too


class PassOn(Document):
    """One site is asked for what Begin then carries to all: the secrets, and the shared state."""

    after_round: int


class Account(Document):
    pass


class Spending(Document):
    """One entry of `privacy.clients` in a report. It follows from the plan, not from the rows."""

    name: Name
    epsilon: float | None = None
    releases: tuple[Release, ...] = ()
    test_releases: tuple[Release, ...] = ()
    validation_releases: tuple[Release, ...] = ()


class Finish(Document):
    spending: tuple[Spending, ...]


class FinalMetrics(Document):
    """Empty under encryption. Otherwise it follows from sums that the coordinator has seen."""

    metrics: dict[str, Any] | None
    report: dict[str, Any] | None = None  # of a description, if ε covers it or the sums were plain


class Dismiss(Document):
    reason: str | None = None  # why the run stops early


class Pause(Document):
    """The coordinator leaves, and may come back to go on with the run."""

    reason: str
    for_good: bool = False


class Done(Document):
    pass


class Refusal(Document):
    reason: str  # never quotes a cell, a path or an exception
    by_choice: bool = False  # the site would not, as against could not


_REQUESTS = Enquiry, Offer, Lend, Prepare, PassOn, Begin, Turn, Account, Finish, Dismiss, Pause
_REPLIES = Header, Acceptance, Readiness, RemainingSums, Spending, FinalMetrics, Done, Refusal
_KINDS: dict[str, type[Document]] = {kind.__name__: kind for kind in (*_REQUESTS, *_REPLIES)}
R = TypeVar("R", bound=Document)


class OtherVersionError(Exception):
    """Its argument is the sender's version."""


class Message(NamedTuple):
    head: str
    body: bytes = b""

    @classmethod
    def of(cls, content: Document, payload: Payload | None = None) -> "Message":
        kind, fields = type(content).__name__, content.model_dump(mode="json")
        head = json.dumps({"version": VERSION, "kind": kind, "content": fields})
        dense = {name: np.asarray(values, order="C") for name, values in (payload or {}).items()}
        return cls(head, save(dense) if dense else b"")

    def content(self) -> Document:
        head = json.loads(self.head)
        if head["version"] != VERSION:
            raise OtherVersionError(str(head["version"])[:40])
        return _KINDS[head["kind"]].model_validate(head["content"])

    def payload(self) -> Payload:
        return load(self.body) if self.body else {}
