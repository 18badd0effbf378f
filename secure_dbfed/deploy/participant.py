"""A site's side of the conversation. It checks every request, and tells no more than it must."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.aggregation.integrity import IntegrityError
from secure_dbfed.config.defaults import resolve, with_weights_named
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.units import unit_of
from secure_dbfed.data.encoding import at_resolution
from secure_dbfed.data.examples import Dataset, Notices
from secure_dbfed.data.merging import merged
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.survey import Survey
from secure_dbfed.deploy import messages
from secure_dbfed.deploy.events import Event
from secure_dbfed.deploy.handshake import Handshake
from secure_dbfed.deploy.messages import (
    Acceptance,
    Account,
    Dismiss,
    Done,
    Enquiry,
    Finish,
    Lend,
    Message,
    Offer,
    OtherVersionError,
    PassOn,
    Prepare,
    Readiness,
    Refusal,
)
from secure_dbfed.deploy.proposals import Proposal
from secure_dbfed.deploy.site_run import SiteRun, refusing_over_budget
from secure_dbfed.deploy.site_settings import SiteSettings
from secure_dbfed.deploy.terms import (
    SHARED,
    describe,
    open_columns,
    schema_differences,
    shared_settings,
)
from secure_dbfed.deploy.validation import SiteValidation
from secure_dbfed.errors import InputError, SecureDbfedError, WriteError, listing
from secure_dbfed.federation.attendance import Attendance, read_sent
from secure_dbfed.federation.messages import Begin, RefusedError, Turn
from secure_dbfed.runs.kinds import kind_of
from secure_dbfed.runs.simulation import as_trained
from secure_dbfed.runs.sites import Federated
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.storage import read_document, write_atomically
from secure_dbfed.store.folder import DAMAGED
from secure_dbfed.store.membership import membership_of

_log = logging.getLogger(__name__)

_KEPT_HERE = "The cause is shown at the site, and does not leave it."
_CANNOT_WRITE = "It cannot write to its disk, which may be full. The run can go on once it can."
_WHILE = {
    "Enquiry": f"It could not read its identity or its ledger. {_KEPT_HERE}",
    "Offer": f"It could not read its data, identity or run folder. {_KEPT_HERE}",
    "Turn": f"Its training failed, as it does when the learning rate is too high. {_KEPT_HERE}",
}


@dataclass(frozen=True)
class _Accepted:
    offer: Offer
    config: TrainConfig
    schema: Schema  # until the drafts are merged, the site's own
    survey: Survey
    dataset: Dataset | None  # and until then, there is none
    acceptance: Acceptance
    handshake: Handshake | None  # under encryption
    validation: SiteValidation | None


class Participant:
    """One attempt at one run. After a refusal it answers nothing more."""

    def __init__(self, site_settings: SiteSettings, tell: Callable[[Event], None]) -> None:
        self._site_settings, self._tell = site_settings, tell
        self._accepted: _Accepted | None = None
        self._run: SiteRun | None = None
        self._last: tuple[str, Message] | None = None
        self._ended = False

    def answer(self, request: Message) -> Message:
        if self._last and self._last[0] == request.head:  # a request may be delivered twice
            return self._last[1]
        if self._ended:
            return Message.of(Refusal(reason="It has left the run."))
        kind = ""
        try:
            content = request.content()
            kind = type(content).__name__
            reply = self._handle(content, request)
        except Exception as error:
            reply = self._refuse(error, kind)
        self._last = request.head, reply
        return reply

    def close(self) -> None:
        self._ended = True
        if self._run:
            self._run.close()

    def _handle(self, content: object, request: Message) -> Message:
        accepted, run = self._accepted, self._run
        match content:
            case Enquiry() if not accepted and content.offer.choices:
                config, _ = self._check(content.offer)
                return Message.of(Proposal(self._site_settings, content.offer, config).header())
            case Offer() if not accepted:
                return Message.of(self._consider(content))
            case Lend() if accepted and accepted.validation and accepted.handshake and not run:
                self._meet(accepted, content.acceptances)
                return Message.of(Done(), accepted.handshake.deal(accepted.validation.lend()))
            case Prepare() if accepted and not run:
                return Message.of(self._prepare(accepted, content, request.payload()))
            case PassOn() if run:
                return Message.of(Done(), run.pass_on(content))
            case Begin() if accepted and run:
                write_atomically(self._site_settings.pinned_run, accepted.offer.run)
                return Message.of(run.begin(content, request.payload()))
            case Turn() if run:
                return Message.of(Done(), run.take(content, request.payload()))
            case Account() if run:
                return Message.of(run.spending())
            case Finish() if accepted and run:
                with self._telling_warnings():  # of the site's own exact rows
                    metrics = run.finish(content)
                if not accepted.config.job:
                    self._site_settings.note_finished(accepted.offer.run)
                return Message.of(metrics)
            case Dismiss():
                self.close()
                self._tell(Event(kind="dismissed", text=(content.reason or "")[:2000]))
                return Message.of(Done())
        raise RefusedError("The coordinator's request came out of order.")

    def _check(self, offer: Offer) -> tuple[TrainConfig, Handshake | None]:
        """All that can be refused without a look at the rows."""
        site_settings = self._site_settings
        if unknown := offer.settings.keys() - SHARED:
            raise RefusedError(f"A coordinator may not set {listing(sorted(unknown))}.")
        if not isinstance(offer.settings.get("pretrained", False), bool):
            raise RefusedError("A coordinator may not name a file or a hub for the weights.")
        if site_settings.site not in offer.sites or len(set(offer.sites)) < len(offer.sites):
            raise RefusedError("The run's list of sites lacks this one, or has one twice.")
        pin = site_settings.pinned_run
        if pin.exists() and (begun := pin.read_text()) != offer.run:
            raise RefusedError(
                f"The site has begun the run {begun}, and joins for one run only. Continue that "
                "one with `serve --resume`, or have the site join again."
            )
        # Before a config is made, so that the site's installed methods are not probed.
        if offer.settings.get("job") not in ("describe", "validate"):
            site_settings.policy.check_method(offer.settings.get("method", "dbfed"))
        config = site_settings.config(offer.settings)
        site_settings.policy.check(config, len(offer.sites))
        site_settings.policy.check_test_counts(config)
        config.require_both_sides(offer.sites)
        config.require_test_site_among(offer.sites)
        if config.test_site == site_settings.site:
            site_settings.policy.check_sum_of(1, config)
        # An adaptation's refusals count the rows of a class.
        if config.adapts and site_settings.has_no_say_in_schema:
            raise RefusedError("An adaptation needs the site to join with its own --schema.")
        if site_settings.validated and not config.validates:
            raise RefusedError("The site has joined only to validate a model.")
        if site_settings.is_unlabelled and site_settings.site not in (config.unlabelled_site or ()):
            raise RefusedError(
                "The site has no labels. Give --method adapt, and name it with --unlabelled-site."
            )
        return config, Handshake(site_settings, offer) if config.encrypt else None

    def _agreed_schema(self, offer: Offer) -> Schema:
        """The site's own copy, with any units and meanings that the coordinator has filled in."""
        site_settings, offered = self._site_settings, offer.agreed_schema
        own, last = site_settings.agreed_schema, site_settings.last_schema
        if not (offered and (own or last.exists())):
            raise RefusedError(
                "The site has no schema. Join with --schema, or agree on one with `serve "
                "--describe` first."
            )
        own = own or Schema.read(last)
        if found := schema_differences(offered, own):
            self._tell(Event(kind="warning", text=f"The schemas differ in {listing(found)}."))
            raise RefusedError(
                "The site's schema differs from the coordinator's. Give every party the same file."
            )
        site_settings.policy.check_columns_of(own)
        for mine, theirs in zip(own.columns, offered.columns, strict=True):
            if mine.unit and theirs.unit and mine.unit != theirs.unit:
                text = f"{mine.name!r} is in {mine.unit} here, and in {theirs.unit} in the offer."
                self._tell(Event(kind="warning", text=text))
        return own.with_words_of(offered)

    def _load(
        self, config: TrainConfig, schema: Schema, survey: Survey | None
    ) -> tuple[TrainConfig, Dataset]:
        site, config = self._site_settings.site, self._site_settings.to_read(config, schema)
        config, dataset = kind_of(config).load(config, Supplied(), schema, site, survey)
        for warning in dataset.notices.private:
            self._tell(Event(kind="warning", text=warning))
        return config, as_trained(config, dataset)

    def _consider(self, offer: Offer) -> Acceptance:
        site_settings, dataset = self._site_settings, None
        config, handshake = self._check(offer)
        self._tell(Event(kind="note", text=describe(offer)))
        folder = site_settings.folder(offer.run)
        validation = SiteValidation(site_settings, offer, config) if config.validates else None
        if offer.choices:
            drafted = Proposal(site_settings, offer, config).drafted()
            schema, survey = drafted.draft, drafted.survey
            rows = survey.total or site_settings.table_rows
        else:
            begun = folder.read_manifest().survey if folder.manifest.exists() else None
            if validation:
                with self._telling_warnings():
                    schema, dataset = validation.schema, validation.load(begun)
                    for warning in dataset.notices.private:
                        _log.warning("%s", warning)
            else:
                schema = self._agreed_schema(offer)
                config, dataset = self._load(config, schema, begun)
            if begun is None and dataset.survey.sizes:
                with refusing_over_budget():
                    unit = unit_of(dataset.by_person)
                    counted = site_settings.first_count(offer.run, dataset.survey, unit)
                dataset = replace(dataset, survey=counted)
            survey = dataset.survey
            rows = dataset.sizes(private=config.dp_epsilon is not None)[site_settings.site]
        absences = list(read_sent(folder.attendance).closings.values())
        acceptance = Acceptance(
            rows=rows,
            table_rows=rows if survey.sizes or validation else site_settings.table_rows,
            closings=[
                [site for site in offer.sites if site not in absent]
                for absent in absences[-1 if folder.is_finished else 0 :]
            ],
            is_finished=folder.is_finished,
            draft=schema if offer.choices else None,
            holding=validation and validation.holding,
        )
        acceptance = handshake.signed(acceptance) if handshake else acceptance
        self._accepted = _Accepted(
            offer, config, schema, survey, dataset, acceptance, handshake, validation
        )
        return acceptance

    def _meet(self, accepted: _Accepted, acceptances: Mapping[str, Acceptance]) -> list[str]:
        """The sites that are here."""
        here = [site for site in accepted.offer.sites if site in acceptances]
        own = acceptances.get(self._site_settings.site)
        if list(acceptances) != here or own != accepted.acceptance:
            raise RefusedError("The coordinator changed the list of sites, or this site's answer.")
        if accepted.handshake:
            accepted.handshake.meet(acceptances)
        return here

    def _prepare(self, accepted: _Accepted, request: Prepare, lent: Payload) -> Readiness:
        site_settings, acceptances, offer = self._site_settings, request.acceptances, accepted.offer
        here, kind = self._meet(accepted, acceptances), None
        folder = site_settings.folder(offer.run)
        rows = {name: acceptance.rows for name, acceptance in acceptances.items()}
        if absent := tuple(site for site in offer.sites if site not in here):
            member = membership_of(folder)
            if not (member and folder.manifest.exists() and tuple(member.rows) == offer.sites):
                raise RefusedError(
                    f"The run is to go on without {listing(absent)}, but the site's --out holds no "
                    "part of it. Join with the --out that it began with."
                )
            rows = member.rows | rows
        table_rows = sum(acceptance.table_rows for acceptance in acceptances.values())
        notices, dataset = Notices(), accepted.dataset
        if dataset is None:
            accepted = replace(accepted, schema=_merged(acceptances, offer, notices))
            site_settings.policy.check_columns_of(accepted.schema)
            _, dataset = self._load(accepted.config, accepted.schema, accepted.survey)
        if validation := accepted.validation:
            handshake = accepted.handshake
            kind = validation.settle(
                acceptances, handshake.accept(lent)[1] if handshake and lent else None
            )
            dataset = dataset if validation.holding.model else validation.load(dataset.survey)
        config, schema = self._settle(accepted, dataset, list(rows.values()), table_rows)
        site_settings.policy.check(config, len(rows))
        if schema and (dataset.schema is None or schema.inputs != dataset.schema.inputs):
            _, dataset = self._load(config, schema, dataset.survey)
        if config.describes:  # the very same file at every site
            dataset = replace(dataset, agreed=accepted.schema)
            dataset.notices.warnings += notices.warnings
        fewest = len(rows) if config.adapts else config.fewest_among(len(rows))
        if len(here) < fewest:
            raise RefusedError(f"The run needs {fewest} sites, and only {len(here)} are there.")
        if not folder.manifest.exists():  # where its files will lie depends on DP
            folder.prepare(split=config.dp_epsilon is not None)
        federated = Federated(
            offer.run, rows, Attendance(absent, fewest < len(rows), folder.attendance)
        )
        self._run = SiteRun(
            site_settings, config, dataset, federated, accepted.handshake, self._tell, kind
        )
        return self._run.readiness()

    def _settle(
        self, accepted: _Accepted, dataset: Dataset, rows: list[int], table_rows: int
    ) -> tuple[TrainConfig, Schema | None]:
        """The settings with every default filled in, and a table's schema with its knots."""
        stated, folder = accepted.config, self._site_settings.folder(accepted.offer.run)
        images, member = stated.image_column is not None, membership_of(folder)
        is_resumed = member and member.run == accepted.offer.run and folder.manifest.exists()
        if is_resumed and not stated.job:
            # A run keeps the defaults that it began with, which a later release may have changed.
            began = shared_settings(TrainConfig(**folder.read_manifest().settings))
            config = with_weights_named(TrainConfig(**began | stated.settings()))
            return config, None if images else read_document(folder.schema, Schema, DAMAGED)
        columns, codes = dataset.columns, dataset.codes
        classes = 0 if images else len(dataset.classes)
        config = resolve(
            stated, rows, images=images, columns=columns, codes=codes, table_classes=classes
        )
        if images or config.adapts or config.validates:  # it has no knots, or the model's
            return config, None
        return config, at_resolution(accepted.schema, table_rows, fine=bool(config.fine_inputs))

    @contextmanager
    def _telling_warnings(self) -> Iterator[None]:
        """The site's terminal is that of another process, which the log does not reach."""
        tell, log = self._tell, logging.getLogger("secure_dbfed")

        class Telling(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                tell(Event(kind="warning", text=record.getMessage()))

        log.addHandler(handler := Telling(logging.WARNING))
        try:
            yield
        finally:
            log.removeHandler(handler)

    def _refuse(self, error: Exception, kind: str) -> Message:
        if isinstance(error, OtherVersionError):
            error = RefusedError(
                f"The coordinator runs secure-dbfed {error}, and this site {messages.VERSION}. "
                "Install the same version everywhere."
            )
        if not isinstance(error, SecureDbfedError):
            _log.exception("A request failed")  # into the site's own log
        self.close()
        if isinstance(error, WriteError):
            error.then = "Then run the same join command again."
        self._tell(Event.of_failure(error))
        if isinstance(error, WriteError):
            return Message.of(Refusal(reason=_CANNOT_WRITE))
        if isinstance(error, RefusedError):
            return Message.of(Refusal(reason=str(error), by_choice=True))
        if isinstance(error, IntegrityError):
            reason = "An encrypted sum failed its checks. Find out why before you go on."
            return Message.of(Refusal(reason=reason))
        return Message.of(Refusal(reason=_WHILE.get(kind, f"It could not go on. {_KEPT_HERE}")))


def _merged(acceptances: Mapping[str, Acceptance], offer: Offer, notices: Notices) -> Schema:
    drafts = {name: one.draft for name, one in acceptances.items() if one.draft}
    if tuple(drafts) != offer.sites:
        raise RefusedError("The coordinator left out a site's draft.")
    try:
        schema = merged(drafts, offer.agreed_schema, notices)
    except InputError as error:  # it follows from what the sites have sent
        raise RefusedError(str(error)) from error
    if open_ := open_columns(schema):  # which the site would fill in from its exact rows
        raise RefusedError(f"The drafts leave {listing(open_)} open, so one of them is false.")
    return schema
