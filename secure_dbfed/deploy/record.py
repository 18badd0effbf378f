"""The coordinator's folder: what it offers the sites, and how the run ended. It holds no model."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from secure_dbfed.config.groups import ColumnSettings
from secure_dbfed.config.settings import TrainConfig, option
from secure_dbfed.config.stated import description_settings, validation_settings
from secure_dbfed.data.schema import Schema, require_shareable
from secure_dbfed.deploy import terms
from secure_dbfed.deploy.messages import Offer, Validated
from secure_dbfed.deploy.policy import Policy
from secure_dbfed.errors import InputError, listing, quoted, suggestion
from secure_dbfed.migrations.settings import COORDINATOR
from secure_dbfed.report.description import description_files
from secure_dbfed.storage import Document, read_document, to_json, write_atomically
from secure_dbfed.store.folder import COORDINATOR_RECORD, RunFolder
from secure_dbfed.store.parcel import Parcel
from secure_dbfed.store.private import make_folder
from secure_dbfed.store.starting import require_empty

_log = logging.getLogger(__name__)


class Record(Document):
    upgrades = COORDINATOR

    format_version: int = 3
    offer: Offer
    begun: bool = False  # until then no site has a folder, and the offer may change
    newest_sites: tuple[str, ...] = ()  # those that hold the newest model
    result: dict[str, Any] | None = None

    @classmethod
    def read(cls, folder: Path) -> "Record":
        return read_document(folder / COORDINATOR_RECORD, cls, "Give a folder that serve wrote.")

    def accepting(self, checks: Sequence[str]) -> "Record":
        """So that a run that its site checks have stopped goes on, and pays nothing twice."""
        if self.result or not checks:
            return self
        known = self.offer.settings.get("accept", [])
        settings = self.offer.settings | {"accept": [*dict.fromkeys([*known, *checks])]}
        TrainConfig(**settings).require_accepted_among(self.offer.sites)
        offer = self.offer.model_copy(update={"settings": settings})
        return self.model_copy(update={"offer": offer})

    def write(self, folder: Path) -> None:
        make_folder(folder)
        if self.result and "schema" in self.result:
            schema = Schema.model_validate(self.result["schema"])
            for name, text in description_files(schema, self.result["report"]).items():
                if not (folder / name).exists():  # its blanks may have been filled in
                    write_atomically(folder / name, text)
        write_atomically(folder / COORDINATOR_RECORD, to_json(self.model_dump(mode="json")))


def offer_of(
    settings: Mapping[str, Any],
    sites: Sequence[str],
    invited: Sequence[str],
    validated: Path | None = None,
) -> Offer:
    """`sites` are all that have a kit, and `invited` picks among them."""
    config = TrainConfig(**settings)
    if config.job and (validated is None) == config.validates:
        raise InputError("Give --validate with the folder of a run, or --describe, and not both.")
    if validated and config.chooses_test_rows:
        raise InputError("--validate measures whole files. Leave out --test-site and --test-after.")
    if validated:
        config = TrainConfig(**validation_settings(settings))
    if config.describes:
        config = TrainConfig(**description_settings(settings))
    if isinstance(config.pretrained, str):
        raise InputError(
            "Sites take no weights that a coordinator names. Set pretrained = true. A site may "
            "give its own copy with `join --weights`."
        )
    if config.schema_file is None and not config.job:
        raise InputError(
            "Give --schema: the one file that describes every site's columns. With --describe, "
            "the sites agree on one."
        )
    for name in invited:
        if name not in sites:
            raise InputError(f"The kit knows no site {name!r}. {suggestion(name, sites)}")
    chosen = tuple(name for name in sites if name in invited or not invited)
    if len(chosen) < max(2, config.fewest_sites or 0):
        raise InputError(f"{len(chosen)} site(s) are too few for this run. Invite more.")
    config.require_honest_site(len(chosen))
    config.require_both_sides(chosen)
    config.require_test_site_among(chosen)
    config.require_accepted_among(chosen)
    schema, choices = (None, None) if validated else _columns_of(config)
    if schema and config.dp_epsilon is not None:
        require_shareable(schema)
    if config.validation_share:
        raise InputError(
            "Validation rows and early stopping work only in a simulation. Leave validation and "
            "patience out of the config."
        )
    if own := terms.sites_own(config):
        _log.warning("Each site decides for itself, so these are not used: %s.", listing(own, 20))
    if config.dp_epsilon is not None and config.noise_test_counts is None:
        config = config.changed(noise_test_counts=True)
    lenient = Policy(allow_shared_noise=True, colluding_sites=1)
    if config.names_hub_model:  # each site decides whether it allows that one
        lenient = lenient.model_copy(update={"models": (config.model,)})
    lenient.check(config, len(chosen))  # what no site would accept
    run = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    shared = terms.shared_settings(config)
    columns = {"agreed_schema": schema, "choices": choices}
    validates = validated and _model_in(validated)
    return Offer(run=run, sites=chosen, settings=shared, validates=validates, **columns)


def _model_in(folder: Path) -> Validated:
    if not (folder / COORDINATOR_RECORD).exists():
        return Validated(model=Parcel.of(RunFolder(folder)))
    earlier = Record.read(folder)
    if not earlier.result or earlier.offer.settings.get("job"):
        raise InputError(f"{folder} holds no finished training. Give the folder of one.")
    return Validated(run=earlier.offer.run)


def _columns_of(config: TrainConfig) -> tuple[Schema | None, ColumnSettings | None]:
    """The schema and, if sites are to draft any of it, what the coordinator says of the columns."""
    given = Schema.read(config.schema_file) if config.schema_file else None
    is_whole = given and given.target and given.sensitive and not terms.open_columns(given)
    if config.schema_file and (is_whole or not config.describes):
        schema = terms.read_agreed_schema(config.schema_file)
        terms.require_choices_in_schema(config, schema)
        return schema, None
    if given and (given.public or given.private_draft):
        raise InputError(
            f"{config.schema_file} is declared public or was drafted privately, but it lacks the "
            "target, the groups, or some bounds or categories. Complete it."
        )
    if config.person and not (given and given.person):
        _log.warning("Each site names people itself, with `join --person`.")
    choices = {
        name: getattr(config, name) or getattr(given, name, None) or field.default
        for name, field in ColumnSettings.model_fields.items()
    }
    if unnamed := [name for name in ("target", "sensitive") if not choices[name]]:
        raise InputError(f"Name the {unnamed[0]} column with --{unnamed[0]}.")
    return given, ColumnSettings(**choices)


def record_for(offer: Offer, out: Path) -> Record:
    """A new record, or the one that the same command began in `out`."""
    if not (out / COORDINATOR_RECORD).exists():
        require_empty(out, [COORDINATOR_RECORD])
        return Record(offer=offer)
    record = Record.read(out)
    stored = record.offer
    changed = [option(name) for name in terms.changes_of_plan(stored.settings, offer.settings)]
    changed += ["--site"] * (stored.sites != offer.sites)
    changed += ["--schema"] * bool(
        terms.schema_differences(stored.agreed_schema, offer.agreed_schema)
    )
    changed += ["choice of columns"] * (stored.choices != offer.choices)
    changed += ["--validate"] * (stored.validates != offer.validates)
    if changed and not record.begun:
        return Record(offer=offer)
    if changed:
        raise InputError(
            f"{out} holds a run with another {listing(changed)}, which is never overwritten. "
            f"Choose another --out, or continue that run with --resume {quoted(out)}"
        )
    return record.accepting(offer.settings.get("accept", ()))
