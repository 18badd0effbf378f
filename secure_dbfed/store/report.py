"""The fields of a run's report.json. docs/report-json.md says what each means."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from secure_dbfed.core.release import Release
from secure_dbfed.migrations.reports import upgraded_report
from secure_dbfed.notices import Notice

Section = dict[str, Any]


class _Part(BaseModel):
    # A report is read by later releases and by other programs, so unknown fields are kept.
    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    def content(self) -> Section:
        """As it is stored, and as Python callers get it."""
        return self.model_dump(mode="json", exclude_unset=True)


def notices_in(report: Section) -> list[Notice]:
    """Of the content of any report.json."""
    return [Notice.model_validate(one) for one in upgraded_report(report)["notices"]]


class ClientPrivacy(_Part):
    name: str
    epsilon: float | None
    releases: tuple[Release, ...]


class Training(_Part):
    """What one training spent. It has no `unit` if it had no differential privacy."""

    id: str
    name: str
    unit: str | None
    epsilon: float = 0.0
    delta: float = 0.0
    releases: tuple[tuple[Release, ...], ...] = ()  # of each client, without repeats


class PrivacyTotal(_Part):
    runs: int
    epsilon: float | None  # by the accountant
    delta: float | None = None
    epsilon_sum: float | None = None  # which also holds if a run was planned after seeing another
    delta_sum: float | None = None
    no_guarantee: str | None = None
    colluding_sites: int | None = None  # if any of the runs shared its noise


class PrivacyReport(_Part):
    epsilon: float
    delta: float
    requested_epsilon: float
    unit: str
    accountant: str
    accountant_error: float
    engine: str | None
    clip_norm: float
    not_covered: list[str]
    clients: list[ClientPrivacy]
    noise: str = "own"
    colluding_sites: int | None = None
    epsilon_alone: float | None = None  # if a site's own upload were read
    noise_in_rounding_steps: float | None = None
    id: str | None = None
    earlier_runs: tuple[Training, ...] = ()
    total: PrivacyTotal | None = None
    lifetime: dict[str, float | int] | None = None


class EncryptionReport(_Part):
    scheme: str
    security_bits: int
    upload_bytes: int
    download_bytes: int
    upload_bytes_per_parameter: float | None
    download_bytes_per_parameter: float | None
    seconds: float
    fewest_sites: int
    threat_model: str
    keys: str = "unmasked"  # or how the sites knew each other: roster, key-file or simulated


class DataReport(_Part):
    name: str
    target: str | None
    sensitive: list[str]
    training_rows: int
    test_rows: int
    rows_left_out: int
    clients: list[Section]
    counted: str = "rows"  # what `training_rows` and the clients' `rows` count: or "people"
    person: str | None = None
    test_people: int | None = None


class Provenance(_Part):
    """How a model was made. It holds for any rows that the model is judged on, and any rule."""

    method: str
    privacy: PrivacyReport | None
    encryption: EncryptionReport | None
    data: DataReport


class AdaptReport(Provenance):
    """A target may have no labels, and adapt needs no sensitive column."""

    format_version: int
    classes: list[str]
    positive_label: str
    accuracy: float | None
    fairness: dict[str, float | None] | None
    groups: list[Section]
    warnings: list[str]
    notices: list[Notice] = []


class RunReport(AdaptReport):
    accuracy: float
    fairness: dict[str, float | None]
    scores: Section | None = None
    cut_off: Section | None = None
    sites: list[Section] | None = None  # `evaluate` has none
    sites_own_test_rows: bool | None = None
    by_attribute: list[Section] | None = None
    cell_sizes: Section | None = None  # where a person may have several test rows
    fair_target: Section | None = None
    training: Section | None = None  # `evaluate` has none
    training_mix: list[Section] | None = None
    learning_curves: Section | None = None
    early_stopping: Section | None = None
    metrics: dict[str, float | None] | None = None  # the user's own
