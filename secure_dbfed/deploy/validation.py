"""A site's part in `serve --validate`: where its model comes from, and which rows it measures."""

import logging
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from secure_dbfed.config.reading import read_options
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.encoding import at_resolution, require_inputs
from secure_dbfed.data.examples import Dataset, Notices
from secure_dbfed.data.hashing import cell_hashes, mixed
from secure_dbfed.data.reading import read_table
from secure_dbfed.data.schema import Schema, require_shareable
from secure_dbfed.data.survey import Survey
from secure_dbfed.deploy.messages import Acceptance, Holding, Offer
from secure_dbfed.deploy.site_settings import SiteSettings
from secure_dbfed.errors import InputError, listing
from secure_dbfed.federation.messages import RefusedError
from secure_dbfed.inference.unpacking import Unpacked, unpack
from secure_dbfed.results.card import fingerprint
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.runs.training import reload_dataset
from secure_dbfed.runs.validating import Validating, read_rows, to_measure
from secure_dbfed.storage import read_document
from secure_dbfed.store.folder import DAMAGED, RunFolder
from secure_dbfed.store.membership import membership_of
from secure_dbfed.store.parcel import Parcel
from secure_dbfed.store.report import RowsAre

_log = logging.getLogger(__name__)

_MOST_SEEN = 0.05  # of a file's rows, beyond those that equal a training row by chance


class SiteValidation:
    def __init__(self, site_settings: SiteSettings, offer: Offer, config: TrainConfig) -> None:
        if offer.validates is None or offer.choices:
            raise RefusedError("The offer of a validation names no model.")
        self._site, self._config, self._wanted = site_settings, config, offer.validates
        self._source = config.test or config.data[0]
        self._copy = self._own_copy()
        if site_settings.own.get("test_after") and not self._has_same_file:
            raise RefusedError("A validation measures a whole file. Join without --test-after.")
        parcel = self._wanted.model or (self._copy and Parcel.of(self._copy))
        self._unpacked = self._unpack(parcel) if parcel else None

    @cached_property
    def holding(self) -> Holding:
        parcel = self._unpacked and self._unpacked.parcel
        # A model without an ε can reveal rows, so it is passed on only if the site has named it.
        may_lend = parcel and (parcel.epsilon is not None or self._site.validated is not None)
        lends = bool(may_lend and self._config.encrypt and not self._wanted.model)
        return Holding(model=parcel and parcel.fingerprint, lends=lends, rows_are=self._rows_are)

    def lend(self) -> bytes:
        if not (self._unpacked and self.holding.lends):
            raise RefusedError("The site does not pass on this model.")
        return self._unpacked.parcel.model_dump_json().encode()

    def settle(self, acceptances: Mapping[str, Acceptance], lent: bytes | None) -> Validating:
        """Once all sites have said what they hold."""
        each = {site: one.holding or Holding() for site, one in acceptances.items()}
        if self._unpacked is None:
            try:
                parcel = Parcel.model_validate_json(lent or b"")
            except ValueError:
                raise RefusedError("The site lacks the model, and no other passed it on.") from None
            self._unpacked = self._unpack(parcel)
        parcel = self._unpacked.parcel
        if {one.model for one in each.values()} - {None} != {parcel.fingerprint}:
            raise RefusedError("The sites hold different models for this run.")
        rows_are: dict[str, RowsAre] = {
            site: one.rows_are or ("unchecked" if site in parcel.sites else "outside")
            for site, one in each.items()
        }
        if not (measuring := [site for site, kind in rows_are.items() if kind != "none"]):
            raise RefusedError(
                f"{listing(rows_are)} trained on all their rows. Invite other sites."
            )
        if self._site.site in measuring:
            self._site.policy.check_sum_of(len(measuring), self._config)
        return Validating(self._unpacked, rows_are)

    def load(self, survey: Survey | None) -> Dataset:
        """Until the model is here, the rows can only be counted."""
        config, site = self._config, self._site.site
        if self._has_same_file and (trained := self._trained):
            assert trained.schema is not None
            rows = {site: trained.test}
            return to_measure(config, trained.name, rows, trained.schema, Notices(), survey)
        schema = self._unpacked.schema if self._unpacked else self.schema
        config, schema = self._site.to_read(config, schema), at_resolution(schema, 0, fine=False)
        is_lenient = config.dp_epsilon is not None and schema.private_draft is not None
        dataset = read_rows(config, schema, site, self._source, survey, may_be_empty=is_lenient)
        if self._repeats_training_rows(schema):
            raise InputError(
                f"{self._source.name} holds rows that the model was trained on. Remove them, or "
                "join with the file of that run, to use its held-out rows. If you have added new "
                "rows to that file since, take them out of it."
            )
        return dataset

    def _repeats_training_rows(self, schema: Schema) -> bool:
        """Whatever their labels, or a coordinator's choice of classes could single one out."""
        if not self._training or self._training.test_site == self._site.site:
            return False
        try:
            _ = self._trained
        except InputError:  # that follows from the labelled rows, so it decides nothing
            _log.warning(
                "The training file has changed or is gone, so the new file may hold some of its "
                "rows unnoticed."
            )
        try:
            training = _input_hashes(self._training.data[0], self._training, schema)
        except InputError:
            return False
        return _seen_share(_input_hashes(self._source, self._config, schema), training) > _MOST_SEEN

    def _unpack(self, parcel: Parcel) -> Unpacked:
        unpacked, policy = unpack(parcel, self.schema), self._site.policy
        policy.check_model(unpacked.model.spec.network)
        policy.check_columns_of(unpacked.schema)
        return unpacked

    def _own_copy(self) -> RunFolder | None:
        def is_wanted(folder: RunFolder) -> bool:
            if self._wanted.model:
                return fingerprint(folder) == self._wanted.model.fingerprint
            federation = folder.model.exists() and folder.read_report().get("federation")
            return bool(federation and federation["run"] == self._wanted.run)

        if self._site.validated is None:
            noted = map(RunFolder, self._site.finished_runs(self._wanted.run))
            return next(filter(is_wanted, noted), None)
        if not is_wanted(named := RunFolder(self._site.validated)):
            raise RefusedError("The site has joined to validate another model.")
        return named

    @cached_property
    def schema(self) -> Schema:
        """The site's own. The coordinator has no say in how the rows are read."""
        places = self._copy and self._copy.schema, self._site.last_schema
        found = next((path for path in places if path and path.exists()), None)
        schema = self._site.agreed_schema or (found and read_document(found, Schema, DAMAGED))
        if not schema:
            raise RefusedError("The site has no schema. Join with the one of the model's run.")
        if self._site.policy.needs_privacy:
            require_shareable(schema)
        return schema

    @cached_property
    def _training(self) -> TrainConfig | None:
        """Of the site's own part in the training. Its method need not be installed any more."""
        member = self._copy and self._copy.has_private and membership_of(self._copy)
        if not (self._copy and member and member.site == self._site.site):
            return None
        return TrainConfig(**self._copy.read_manifest().settings | {"method": "fedavg"})

    @property
    def _has_same_file(self) -> bool:
        """By its path, since no exact look at the rows may decide which of them are measured."""
        files = filter(None, (*self._training.data, self._training.test)) if self._training else ()
        return self._source.resolve() in map(Path.resolve, files)

    @cached_property
    def _trained(self) -> Dataset | None:
        """The rows as the training had them. A site that was left out has nothing to avoid."""
        if not (self._copy and self._training) or self._training.test_site == self._site.site:
            return None
        try:
            return reload_dataset(
                self._copy, self._training, self._copy.read_manifest(), Supplied()
            )
        except InputError as error:
            raise InputError(
                f"{self._source.name} has changed since the model was trained on it, so the rows "
                "that were held out cannot be found. Restore it, or join with a file of new rows "
                f"under another name. ({error})"
            ) from error

    @property
    def _rows_are(self) -> RowsAre | None:
        """None if the site knows of no part in the training."""
        if self._training is None:
            return None
        if self._training.test_site == self._site.site:
            return "outside"
        if self._has_same_file:
            return "none" if self._training.test_site else "held-out"
        return "new"


def _input_hashes(path: Path, config: TrainConfig, schema: Schema) -> np.ndarray:
    table = read_table(path, read_options(config, schema))
    require_inputs(table, schema)
    return mixed(np.zeros(len(table)), *(cell_hashes(table, one.name) for one in schema.inputs))


def _seen_share(rows: np.ndarray, training: np.ndarray) -> float:
    """How much more often these rows equal a training row than other rows do by chance."""
    _, kinds, sizes = np.unique(training, return_inverse=True, return_counts=True)
    by_chance = float((sizes[kinds] > 1).mean())  # each training row against all the others
    found = float(np.isin(rows, training).mean())
    return found - by_chance - 3 * math.sqrt(by_chance * (1 - by_chance) / len(rows))
