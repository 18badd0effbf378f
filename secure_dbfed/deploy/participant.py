"""A site's side of the conversation. It checks every request, and tells no more than it must."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from secure_dbfed.aggregation.integrity import IntegrityError
from secure_dbfed.config.defaults import resolve, with_weights_named
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.units import unit_of
from secure_dbfed.data.encoding import at_resolution
from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.schema import Schema
from secure_dbfed.deploy import messages
from secure_dbfed.deploy.events import Event
from secure_dbfed.deploy.handshake import Handshake
from secure_dbfed.deploy.messages import (
    Acceptance,
    Account,
    Dismiss,
    Done,
    Finish,
    Message,
    Offer,
    OtherVersionError,
    PassOn,
    Prepare,
    Readiness,
    Refusal,
)
from secure_dbfed.deploy.site_run import SiteRun, refusing_over_budget
from secure_dbfed.deploy.site_settings import SiteSettings
from secure_dbfed.deploy.terms import SHARED, describe, schema_differences, shared_settings
from secure_dbfed.errors import SecureDbfedError, WriteError, listing
from secure_dbfed.federation.attendance import Attendance, read_sent
from secure_dbfed.federation.messages import Begin, RefusedError, Turn
from secure_dbfed.runs.kinds import kind_of
from secure_dbfed.runs.sites import Federated
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.storage import read_document, write_atomically
from secure_dbfed.store.folder import DAMAGED
from secure_dbfed.store.membership import membership_of

_log = logging.getLogger(__name__)

_KEPT_HERE = "The cause is shown at the site, and does not leave it."
_CANNOT_WRITE = "It cannot write to its disk, which may be full. The run can go on once it can."
_WHILE = {
    "Offer": f"It could not read its data, identity or run folder. {_KEPT_HERE}",
    "Turn": f"Its training failed, as it does when the learning rate is too high. {_KEPT_HERE}",
}


@dataclass(frozen=True)
class _Accepted:
    offer: Offer
    config: TrainConfig
    dataset: Dataset
    acceptance: Acceptance
    handshake: Handshake | None  # under encryption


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
            case Offer() if not accepted:
                return Message.of(self._consider(content))
            case Prepare() if accepted and not run:
                return Message.of(self._prepare(accepted, content))
            case PassOn() if run:
                return Message.of(Done(), run.pass_on(content))
            case Begin() if accepted and run:
                write_atomically(self._site_settings.pinned_run, accepted.offer.run)
                return Message.of(run.begin(content, request.payload()))
            case Turn() if run:
                return Message.of(Done(), run.take(content, request.payload()))
            case Account() if run:
                return Message.of(run.spending())
            case Finish() if run:
                return Message.of(run.finish(content))
            case Dismiss():
                self.close()
                self._tell(Event(kind="dismissed", text=(content.reason or "")[:2000]))
                return Message.of(Done())
        raise RefusedError("The coordinator's request came out of order.")

    def _consider(self, offer: Offer) -> Acceptance:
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
        site_settings.policy.check_method(offer.settings.get("method", "dbfed"))
        config = site_settings.config(offer.settings)
        self._tell(Event(kind="note", text=describe(offer)))
        site_settings.policy.check(config, len(offer.sites))
        site_settings.policy.check_test_counts(config)
        config.require_both_sides(offer.sites)
        if site_settings.is_unlabelled and site_settings.site not in (config.unlabelled_site or ()):
            raise RefusedError(
                "The site has no labels. Give --method adapt, and name it with --unlabelled-site."
            )
        if found := schema_differences(offer.agreed_schema, site_settings.agreed_schema):
            self._tell(Event(kind="warning", text=f"The schemas differ in {listing(found)}."))
            raise RefusedError(
                "The site's schema differs from the coordinator's. Give every party the same file."
            )
        handshake = Handshake(site_settings, offer) if config.encrypt else None
        folder = site_settings.folder(offer.run)
        survey = folder.read_manifest().survey if folder.manifest.exists() else None
        config, dataset = kind_of(config).load(
            config, Supplied(), site_settings.agreed_schema, site_settings.site, survey
        )
        if survey is None and dataset.survey.sizes:
            with refusing_over_budget():
                survey = site_settings.first_count(
                    offer.run, dataset.survey, unit_of(dataset.by_person)
                )
            dataset = replace(dataset, survey=survey)
        for warning in dataset.notices.private:
            self._tell(Event(kind="warning", text=warning))
        rows = dataset.sizes(private=config.dp_epsilon is not None)[site_settings.site]
        absences = list(read_sent(folder.attendance).closings.values())
        acceptance = Acceptance(
            rows=rows,
            table_rows=rows if dataset.survey.sizes else site_settings.table_rows,
            closings=[
                [site for site in offer.sites if site not in absent]
                for absent in absences[-1 if folder.is_finished else 0 :]
            ],
            is_finished=folder.is_finished,
        )
        acceptance = handshake.signed(acceptance) if handshake else acceptance
        self._accepted = _Accepted(offer, config, dataset, acceptance, handshake)
        return acceptance

    def _prepare(self, accepted: _Accepted, request: Prepare) -> Readiness:
        site_settings, acceptances, offer = self._site_settings, request.acceptances, accepted.offer
        here = [site for site in offer.sites if site in acceptances]
        if list(acceptances) != here or acceptances.get(site_settings.site) != accepted.acceptance:
            raise RefusedError("The coordinator changed the list of sites, or this site's answer.")
        if accepted.handshake:
            accepted.handshake.meet(acceptances)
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
        config, schema = self._settle(accepted, list(rows.values()), table_rows)
        site_settings.policy.check(config, len(rows))
        dataset = accepted.dataset
        if schema and (dataset.schema is None or schema.inputs != dataset.schema.inputs):
            _, dataset = kind_of(config).load(
                config, Supplied(), schema, site_settings.site, dataset.survey
            )
        fewest = len(rows) if config.adapts else config.fewest_among(len(rows))
        if len(here) < fewest:
            raise RefusedError(f"The run needs {fewest} sites, and only {len(here)} are there.")
        if not folder.manifest.exists():  # where its files will lie depends on DP
            folder.prepare(split=config.dp_epsilon is not None)
        federated = Federated(
            offer.run, rows, Attendance(absent, fewest < len(rows), folder.attendance)
        )
        self._run = SiteRun(
            site_settings, config, dataset, federated, accepted.handshake, self._tell
        )
        return self._run.readiness()

    def _settle(
        self, accepted: _Accepted, rows: list[int], table_rows: int
    ) -> tuple[TrainConfig, Schema | None]:
        """The settings with every default filled in, and a table's schema with its knots."""
        stated, folder = accepted.config, self._site_settings.folder(accepted.offer.run)
        images, member = stated.image_column is not None, membership_of(folder)
        if member and member.run == accepted.offer.run and folder.manifest.exists():
            # A run keeps the defaults that it began with, which a later release may have changed.
            began = shared_settings(TrainConfig(**folder.read_manifest().settings))
            config = with_weights_named(TrainConfig(**began | stated.settings()))
            return config, None if images else read_document(folder.schema, Schema, DAMAGED)
        columns, codes = accepted.dataset.columns, accepted.dataset.codes
        classes = 0 if images else len(accepted.dataset.classes)
        config = resolve(
            stated, rows, images=images, columns=columns, codes=codes, table_classes=classes
        )
        if images or config.adapts:  # neither has knots
            return config, None
        agreed = self._site_settings.agreed_schema
        return config, at_resolution(agreed, table_rows, fine=bool(config.fine_inputs))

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
