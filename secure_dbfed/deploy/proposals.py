"""A site's part in agreeing on a schema, where the offer of `serve --describe` leaves it open.

The coordinator then has a say in how the rows are read. Nothing that it may state makes a refusal
depend on one person's cells, and it has no say in who counts as a person.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from secure_dbfed.config.reading import column_choices, read_options
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core.release import Release
from secure_dbfed.core.units import unit_of
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.reading import read_table
from secure_dbfed.data.roles import with_group_columns
from secure_dbfed.data.schema import MISSING_MARKERS, Column, Schema
from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.survey import Survey
from secure_dbfed.deploy.messages import Header, Offer
from secure_dbfed.deploy.site_run import refusing_over_budget
from secure_dbfed.deploy.site_settings import SiteSettings
from secure_dbfed.errors import listing
from secure_dbfed.federation.messages import RefusedError
from secure_dbfed.runs.shared_schema import draft_at_site, whole_cost
from secure_dbfed.storage import Document, read_document, write_atomically


class Drafted(Document):
    """Kept in the site's notes, since noise is never drawn twice for one run."""

    format_version: int = 1
    offer: Offer
    survey: Survey
    draft: Schema


class Proposal:
    def __init__(self, site_settings: SiteSettings, offer: Offer, config: TrainConfig) -> None:
        assert offer.choices is not None
        self._site, self._offer, self._config = site_settings, offer, config
        self._note = site_settings.notes / f".draft-{offer.run}.json"
        own = column_choices(site_settings.to_read(config, None))
        stated = column_choices(TrainConfig(**dict(offer.choices)))
        self._choices = replace(stated, person=own.person, by_row=own.by_row, missing=own.missing)
        self._lifetime = site_settings.policy.lifetime
        if self._lifetime:
            self._lifetime.unit = unit_of(bool(own.person))
        if not config.describes or site_settings.agreed_schema:
            raise RefusedError(
                "The offer leaves the schema open, and the site has joined with one. Join without "
                "--schema, or give serve the same file."
            )
        if own.target and name_key(own.target) != name_key(stated.target or ""):
            raise RefusedError("The site has joined with another --target.")
        if offer.agreed_schema:
            self._require_harmless(offer.agreed_schema)
        if site_settings.folder(offer.run).manifest.exists() and not self._note.exists():
            raise RefusedError("The site's --out holds another run. Join with a new --out.")

    def header(self) -> Header:
        """It costs nothing, and the site has room for all that follows."""
        epsilon, delta = self._config.dp_epsilon, self._config.dp_delta
        if self._lifetime and epsilon and delta and not self._note.exists():
            with refusing_over_budget():
                self._lifetime.require_room(whole_cost(epsilon, delta))
        return Header(columns=self._site.columns, person=self._choices.person)

    def drafted(self) -> Drafted:
        if self._note.exists():
            sent = read_document(self._note, Drafted, "Remove it, and count that as one more run.")
            if sent.offer != self._offer or sent.draft.person != self._given.person:
                raise RefusedError("This run was offered on other terms before. Start a new run.")
            return sent
        config, given = self._config, self._given
        table = read_table(config.data[0], read_options(config, None))
        table = with_group_columns(table, self._choices.sensitive, Notices())
        choices = replace(self._choices, drop=())
        survey, draft = draft_at_site(config, self._site.site, table, given, choices, self._pay)
        found = Drafted(offer=self._offer, survey=survey, draft=draft)
        write_atomically(self._note, found.model_dump_json())
        return found

    @cached_property
    def _given(self) -> Schema:
        """What is to be completed. It names only columns that the site offers."""
        choices, stated = self._choices, self._offer.agreed_schema
        own = {name_key(name): name for name in self._site.columns}
        # A site may record no groups.
        absent = [Column(name=name) for name in choices.sensitive if name_key(name) not in own]
        dropped = set(map(name_key, choices.drop)) - {name_key(choices.person or "")}
        listed = stated.columns if stated else [Column(name=name) for name in own.values()]
        extra = (Column(name=name) for name in (choices.target, *choices.sensitive) if name)
        columns = {name_key(c.name): c for c in (*listed, *extra, *absent)}
        columns |= {name_key(c.name): c for c in listed}
        if person := choices.person:
            columns[name_key(person)] = Column(name=own.get(name_key(person), person))
        kept = [column for key, column in columns.items() if key not in dropped]
        used = [column.name for column in kept if column.type != "ignore"]
        self._site.policy.check_columns([name for name in used if name != person])
        known = {*own, *map(name_key, (*choices.sensitive, person or ""))}
        if lacking := [name for name in used if name_key(name) not in known]:
            raise RefusedError(f"The site's table lacks {listing(lacking)}.")
        return Schema(
            columns=tuple(kept),
            person=person and columns[name_key(person)].name,
            missing=stated.missing if stated else MISSING_MARKERS,
        )

    def _require_harmless(self, stated: Schema) -> None:
        person = self._choices.person
        if stated.person and name_key(stated.person) != name_key(person or ""):
            raise RefusedError(
                f"The schema names people by {stated.person!r}, which only a site can decide. "
                "Join with that column as --person."
            )
        if person and stated.missing != MISSING_MARKERS:  # a marker could be somebody's number
            raise RefusedError(
                "A site that names people takes no missing markers for all columns from the "
                "coordinator. State them for single columns, or with `join --missing`."
            )

    def _pay(self, releases: Sequence[Release]) -> None:
        if self._lifetime:
            with refusing_over_budget():
                self._lifetime.charge(secrets.token_hex(8), self._offer.run, releases)
