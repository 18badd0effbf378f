"""A finished model as it travels to those who validate it. The coordinator reads this too."""

import base64
import hashlib
from functools import cached_property

from pydantic import Field

from secure_dbfed.data.schema import Schema
from secure_dbfed.errors import InputError
from secure_dbfed.fairness.drift import Profile
from secure_dbfed.fairness.sections import RuleFit
from secure_dbfed.models.spec import TABLE_NETWORKS, ModelSpec
from secure_dbfed.registry import ADAPT_TITLES, ADDITIVE
from secure_dbfed.storage import Document, read_document
from secure_dbfed.store.arrays import read_arrays
from secure_dbfed.store.description import is_description
from secure_dbfed.store.folder import DAMAGED, RunFolder
from secure_dbfed.store.report import Report, RunReport

ONLY_TABLES = (
    "Only one shared additive, linear or MLP model of a table can be validated in this way. "
    "Use evaluate without --dp-epsilon."
)


class Parcel(Document):
    """Of the schema it holds only the knots, so it has no say in how a site's cells are read."""

    format_version: int = 1
    file: str = Field(repr=False)  # model.safetensors, in base 64
    knots: dict[str, tuple[int | None, int | None]]  # of each input: the usual and the fine ones
    method: str
    sites: tuple[str, ...]  # that trained it
    training_rows: int
    epsilon: float | None  # of all that it has learnt
    small_groups: tuple[str, ...]
    fit: RuleFit | None
    profile: Profile | None

    @classmethod
    def of(cls, folder: RunFolder) -> "Parcel":
        content = folder.read_report()
        if is_description(content) or Report.model_validate(content).is_evaluation:
            raise InputError(f"{folder.path} holds no model. Give the folder of its training.")
        spec = read_arrays(folder.model, ModelSpec, folder.remedy(folder.model))[1]
        if content["method"] in ADAPT_TITLES or not is_of_a_table(spec):
            raise InputError(ONLY_TABLES)
        report = RunReport.model_validate(content)
        schema, privacy = read_document(folder.schema, Schema, DAMAGED), report.privacy
        return cls(
            file=base64.b64encode(folder.model.read_bytes()).decode(),
            knots={column.name: (column.knots, column.fine_knots) for column in schema.inputs},
            method=report.method,
            sites=[site.name for site in report.data.clients],
            training_rows=report.data.training_rows,
            epsilon=privacy and (privacy.total or privacy).epsilon,
            small_groups=report.small_groups,
            fit=report.fair_target and report.fair_target.fit,
            profile=report.data.profile,
        )

    @cached_property
    def content(self) -> bytes:
        return base64.b64decode(self.file)

    @property
    def fingerprint(self) -> str:
        """As the model card has it."""
        return hashlib.sha256(self.content).hexdigest()


def is_of_a_table(spec: ModelSpec) -> bool:
    others = spec.images, spec.backbone, spec.frozen_backbone, spec.adaptation, spec.clients
    is_built_in = spec.network in (ADDITIVE, *TABLE_NETWORKS)
    return is_built_in and bool(spec.encoding_digest) and not any(others)
