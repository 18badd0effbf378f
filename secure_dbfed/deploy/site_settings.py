"""What a site brings to a federation. The coordinator has no say in any of it."""

import logging
import os
import secrets
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from secure_dbfed.aggregation.identities import Identity, Roster
from secure_dbfed.config.reading import column_choices, read_options
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.config.stated import description_settings, validation_settings
from secure_dbfed.core.release import with_extras
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.later import lateness
from secure_dbfed.data.people import read_people, require_people_named
from secure_dbfed.data.preparation import ColumnChoices, settle_schema
from secure_dbfed.data.quantities import read_quantities
from secure_dbfed.data.reading import read_table
from secure_dbfed.data.roles import are_usable, read_groups, read_roles, with_group_columns
from secure_dbfed.data.schema import MISSING_MARKERS, Schema, require_shareable
from secure_dbfed.data.spelling import name_key, value_key
from secure_dbfed.data.survey import Survey
from secure_dbfed.data.table import Table
from secure_dbfed.deploy.policy import Policy
from secure_dbfed.deploy.terms import read_agreed_schema, require_choices_in_schema
from secure_dbfed.errors import InputError, listing
from secure_dbfed.federation.messages import RefusedError
from secure_dbfed.locks import require_trusted_locks
from secure_dbfed.storage import Document, read_document, write_atomically
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.parcel import Parcel
from secure_dbfed.store.starting import MARK

_log = logging.getLogger(__name__)


class _Count(Document):
    format_version: int = 1
    survey: Survey


class SiteSettings(Document):
    site: str
    own: dict[str, Any]  # settings of a config: the data, how to read it, and the device
    agreed_schema: Schema | None  # None if the site has joined without one
    columns: tuple[str, ...] = ()  # then, those of its table that it offers to draft
    policy: Policy
    table_rows: int  # or people, where the table says whose each row is
    out: Path  # the run folder, or with `named_by_run` the folder that holds it
    named_by_run: bool
    private_out: Path | None = None
    notes: Path  # a folder for what must outlast a job
    identity: Path | None = None
    roster: Roster | None = None  # as it was when its fingerprint was shown
    is_unlabelled: bool = False
    validated: Path | None = None  # the site's copy of the one model that it joins to validate

    @property
    def pinned_run(self) -> Path:
        """The name of the one run that this call of `join` has begun."""
        return self.notes / ".run"

    @property
    def last_schema(self) -> Path:
        """The one that the site has last agreed on in a description."""
        return self.notes / ".schema.toml"

    @property
    def has_no_say_in_schema(self) -> bool:
        """The site relies on ε, and reads its rows by a schema that others have shaped."""
        return self.agreed_schema is None and self.policy.needs_privacy

    def to_read(self, config: TrainConfig, schema: Schema | None) -> TrainConfig:
        """`inspect` has looked for a column of people. Under others' markers that tells cells."""
        if not self.has_no_say_in_schema:
            return config
        if schema:
            _require_own_markers(schema, column_choices(config))
        is_named = config.person or (schema and schema.person)
        return config if is_named else config.changed(person="none")

    def note_finished(self, run: str) -> None:
        """So that a later validation finds the model."""
        write_atomically(self.notes / f".finished-{run}", os.fsencode(self.folder(run).path))

    def finished_runs(self, run: str | None) -> list[Path]:
        """The folder of that run, or those of all."""
        notes = sorted(self.notes.glob(f".finished-{run or '*'}"))
        return [Path(os.fsdecode(note.read_bytes())) for note in notes]

    def first_count(self, run: str, drawn: Survey, unit: str) -> Survey:
        """The noisy count that this site states for a run, however often it is offered.

        It leaves the site before there is a plan, so the lifetime budget pays for it at once.
        """
        path = self.notes / f".count-{run}.json"
        if path.exists():
            sent = read_document(path, _Count, "Remove it, and count that as one more run.")
            if sent.survey.epsilon != drawn.epsilon:
                raise RefusedError("This run was offered with another ε before. Start a new run.")
            return sent.survey
        if lifetime := self.policy.lifetime:
            lifetime.unit = unit
            lifetime.charge(secrets.token_hex(8), run, with_extras((), drawn.epsilon, 0))
        write_atomically(path, _Count(survey=drawn).model_dump_json())
        return drawn

    def read_identity(self) -> Identity:
        assert self.identity is not None and self.roster is not None
        identity = Identity.read(self.identity)
        if identity.site != self.site:
            raise InputError(
                f"{self.identity} is the identity of {identity.site!r}, and the kit is that of "
                f"{self.site!r}. Make one with `secure-dbfed keygen --site {self.site}`."
            )
        if self.roster.sites.get(self.site) != identity.public_key:
            raise InputError(
                f"The roster does not hold the public key of {self.identity}. Make the roster "
                "again with this site's .public file, and compare its fingerprint."
            )
        return identity

    def folder(self, run: str) -> RunFolder:
        path = self.out / f"{run}-{self.site}" if self.named_by_run else self.out
        return RunFolder(path, self.private_out)

    def config(self, shared: dict[str, Any]) -> TrainConfig:
        """The coordinator's settings, on this site's data."""
        own = dict(self.own)
        if not shared.get("pretrained"):
            own.pop("pretrained", None)
        if shared.get("job") == "describe":
            return TrainConfig(**description_settings(shared | own))
        if shared.get("job") == "validate":
            return TrainConfig(**validation_settings(shared | own))
        # With a free choice of the value, refusals would tell the coordinator exactly where the
        # site's rows begin.
        if _boundary(shared) != _boundary(own):
            raise RefusedError("The site takes part only with the --test-after that it joins with.")
        if own.get("test") and shared.get("test_site"):
            raise RefusedError("The run has a --test-site, so the site must join without --test.")
        return TrainConfig(**shared | own | {"test_after": shared.get("test_after")})


def _require_own_markers(schema: Schema, choices: ColumnChoices) -> None:
    """A missing person or date can get the file refused, which would tell that a cell is marked."""
    own = set(map(value_key, (*MISSING_MARKERS, *choices.missing)))
    for name in filter(None, (choices.person, *(choices.boundary or ())[:1])):
        listed = (c.missing for c in schema.columns if name_key(c.name) == name_key(name))
        if set(map(value_key, chain(schema.missing, *listed))) - own:
            raise RefusedError(
                f"The site takes no missing markers for {name!r} from other parties. Check them "
                "in the agreed schema, and join with it as --schema."
            )


def _boundary(settings: dict[str, Any]) -> list[str]:
    return [name_key(part) for part in str(settings.get("test_after") or "").split("=")]


def inspect(
    site: str,
    own: dict[str, Any],
    policy: Policy,
    out: Path | None,
    notes: Path,
    *,
    identity: Path | None = None,
    roster: Path | None = None,
    unlabelled: bool = False,
    validated: Path | None = None,
) -> SiteSettings:
    """Find what can be found before the other sites are kept waiting."""
    config = TrainConfig(**own)
    schema = read_agreed_schema(config.schema_file) if config.schema_file else None
    if is_new := not _began_by_position(out, config):  # such a run keeps the terms that it had
        policy = policy.with_defaults()
        if schema and policy.needs_privacy:
            require_shareable(schema)
    if validated:
        Parcel.of(RunFolder(validated))
    if (identity is None) != (roster is None):
        raise InputError(
            "Give --identity with --roster. `secure-dbfed keygen --site NAME` makes an identity."
        )
    if policy.require_encryption and not roster:
        raise InputError(
            "The policy requires encryption, so give --identity and --roster. Or waive that "
            "with require_encryption = false."
        )
    if policy.ledger and not policy.ledger.parent.is_dir():
        raise InputError(f"The folder of the ledger {policy.ledger} does not exist. Create it.")
    if policy.ledger:
        require_trusted_locks(policy.ledger.resolve().parent, "the policy's ledger")
    options = read_options(config, schema, old=not is_new)
    tables = [read_table(path, options) for path in (*config.data, config.test) if path]
    choices = column_choices(config)
    person = choices.person or (schema and schema.person)
    if policy.require_person and (choices.by_row or not person):
        raise InputError(
            "The policy requires that ε is for a person. Name the column that says whose row it "
            "is: as person in the agreed schema, or with --person at every site."
        )
    if schema:
        needed, columns = schema.without_target() if unlabelled else schema, []
        require_choices_in_schema(TrainConfig(target=config.target), schema)
        people = _check_cells(tables, needed, config, private=policy.needs_privacy and is_new)
    else:  # the names go to the coordinator, so they must not be a first row of data
        stated = choices if policy.needs_privacy else replace(choices, by_row=not choices.person)
        header = settle_schema(tables[:1], None, stated, Notices(), private=True)
        columns = [name for name in header.names if policy.allows(name)]
        people = read_people(tables, header)
    if out is not None:
        folder = RunFolder(out, config.private_out)
        if folder.is_split and not (out / MARK).exists():
            folder.require_private()
        if not folder.membership.exists():
            folder.prepare(split=policy.needs_privacy)
    settings = config.settings()
    site_settings = SiteSettings(
        site=site,
        own={name: settings[name] for name in own if name != "private_out"},
        private_out=config.private_out,
        agreed_schema=schema,
        columns=tuple(columns),
        policy=policy,
        table_rows=len(tables[0]) if people is None else len(np.unique(people[: len(tables[0])])),
        out=(out or Path("runs")).absolute(),
        named_by_run=out is None,
        notes=notes,
        identity=identity and identity.expanduser().absolute(),
        roster=Roster.read(roster) if roster else None,
        is_unlabelled=unlabelled,
        validated=validated and validated.absolute(),
    )
    if roster:
        site_settings.read_identity()
    return site_settings


def _began_by_position(out: Path | None, config: TrainConfig) -> bool:
    folder = out and RunFolder(out, config.private_out)
    return bool(folder and folder.manifest.exists() and folder.read_manifest().survey.by_position)


def _check_cells(
    tables: list[Table], agreed: Schema, config: TrainConfig, *, private: bool
) -> np.ndarray | None:
    """It returns the person of each row, if a column names them."""
    notices = Notices()
    tables = [with_group_columns(table, agreed.sensitive, notices) for table in tables]
    for notice in notices.warnings:
        _log.warning("%s", notice)
    used = [column.name for column in agreed.columns if column.type != "ignore"]
    for table in tables:
        if lacking := [name for name in used if name not in table]:
            raise InputError(
                f"{table.name} lacks {listing(lacking)}, which the schema has. "
                f"It has {listing(table.header.values(), 20)}. Rename its columns."
            )
    schema = settle_schema(tables[:1], agreed, column_choices(config), notices, *tables[1:])
    if private and not column_choices(config).by_row:
        require_people_named(tables, schema)
    for table in tables:
        (read_roles if schema.target else read_groups)(table, schema)
        if schema.target and schema.private_draft:  # once the site has joined, it refuses no more
            are_usable(table, schema, *read_roles(table, schema), grouped_only=False)
        for column in (c for c in schema.inputs if c.is_quantity and not schema.private_draft):
            read_quantities(table, schema, column)
    if schema.private_draft and (boundary := column_choices(config).boundary):
        lateness(tables[:1], schema, *boundary)
    for note in notices.private:
        _log.warning("%s", note)
    return read_people(tables, schema)
