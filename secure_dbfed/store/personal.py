"""personal.json: each site's own calibration, and what joining gave it. It stays at the site."""

import hashlib
from typing import Literal

from secure_dbfed.errors import InputError, command
from secure_dbfed.fairness.calibration import Calibration
from secure_dbfed.fairness.site_offsets import no_change, shifted
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.storage import Document, read_document
from secure_dbfed.store.folder import RunFolder

Decision = Literal["likeliest class", "cut-off", "fairness rule"]


class Figures(Document):
    """One model on a site's own test rows."""

    accuracy: float | None = None
    auc: float | None = None
    brier: float | None = None
    demographic_parity_gap: float | None = None


class Comparison(Document):
    test_rows: int
    alone: Figures
    federation: Figures
    personalized: Figures
    gain: float | None  # in accuracy, of the personalized model over the one trained alone
    gain_interval: tuple[float, float] | None


class PersonalSite(Comparison):
    name: str
    training_rows: int
    offsets: tuple[float, ...]


class Personal(Document):
    format_version: int = 1
    model_digest: str
    positive_label: str
    decided_by: Decision
    sites_own_test_rows: bool
    sites: tuple[PersonalSite, ...]
    overall: Comparison
    warnings: tuple[str, ...]


def read_personal(folder: RunFolder, spec: ModelSpec) -> Personal:
    remedy = f"Delete it, and make it again with: {command('personalize', folder.path)}"
    personal = read_document(folder.personal, Personal, remedy)
    curves = len(shared_calibration(spec).curves)
    if personal.model_digest != model_digest(folder) or any(
        len(site.offsets) != curves for site in personal.sites
    ):
        raise InputError(f"{folder.personal} belongs to another model. {remedy}")
    return personal


def model_digest(folder: RunFolder) -> str:
    with folder.model.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def shared_calibration(spec: ModelSpec) -> Calibration:
    return spec.calibration or no_change(len(spec.classes), spec.positive)


def personalized(spec: ModelSpec, offsets: tuple[float, ...]) -> ModelSpec:
    """Never store the result: a model file may be shared, and no ε covers the offsets.

    A fairness rule and a cut-off read the network's own scores, so they select as before.
    """
    return spec.model_copy(update={"calibration": shifted(shared_calibration(spec), offsets)})
