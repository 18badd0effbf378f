"""The fields of a run's report.json. docs/report-json.md says what each means.

Only a field that is declared `Shared` reaches a page.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Literal

from pydantic import field_validator, model_validator

from secure_dbfed.core.release import Release
from secure_dbfed.fairness.drift import ColumnDrift, Profile
from secure_dbfed.fairness.sections import Assessment, Findings, Metrics, Proxy
from secure_dbfed.migrations.reports import upgraded_report
from secure_dbfed.notices import Notice
from secure_dbfed.parts import Count, Figure, Part, Shared

Section = dict[str, Any]  # a part as it is stored


class ClientPrivacy(Part):
    name: Shared[str]
    epsilon: Shared[float | None]
    releases: Shared[tuple[Release, ...]]  # of the training rows
    test_releases: Shared[tuple[Release, ...]] = ()
    validation_releases: Shared[tuple[Release, ...]] = ()

    @property
    def parts(self) -> dict[str, tuple[Release, ...]]:
        """A row takes part in one of these ways, so ε is that of the costliest."""
        each = self.releases, self.validation_releases, self.test_releases
        named = zip(("training", "validation", "test"), each, strict=True)
        return {part: releases for part, releases in named if releases}


class Training(Part):
    """What one training spent. It has no `unit` if it had no differential privacy."""

    id: str
    name: str
    unit: str | None
    epsilon: float = 0.0
    delta: float = 0.0
    releases: tuple[tuple[Release, ...], ...] = ()  # of each client, without repeats
    # For a training of a sweep: that sweep's id and trainings. ε and δ are then its total.
    sweep: str | None = None
    runs: int = 1


class PrivacyTotal(Part):
    runs: Shared[int]
    epsilon: Shared[float | None]
    delta: Shared[float] = 0.0
    epsilon_sum: Shared[float] = 0.0  # the same as `epsilon`
    delta_sum: Shared[float] = 0.0
    no_guarantee: Shared[str | None] = None
    colluding_sites: Shared[int | None] = None  # if any of the runs shared its noise
    sweep: Shared[bool] = False  # it is the total of the sweep that the run is part of
    id: str | None = None  # of that sweep


class Lifetime(Part):
    epsilon: Shared[float]
    delta: Shared[float]
    colluding_sites: Shared[int | None] = None
    runs: Shared[int]
    counted_epsilon: Shared[float]


class Guarantee(Part):
    """Of one run, or of a sweep."""

    epsilon: Shared[float]
    delta: Shared[float]
    unit: Shared[str]
    accountant: Shared[str]
    not_covered: Shared[list[str]]
    schema_drafted: Shared[bool] = False  # from the rows, and outside ε
    clients: Shared[list[ClientPrivacy]]
    noise: Shared[str] = "own"
    colluding_sites: Shared[int | None] = None
    epsilon_alone: Shared[float | None] = None  # if a site's own upload were read
    total: Shared[PrivacyTotal | None] = None
    lifetime: Shared[Lifetime | None] = None


class PrivacyReport(Guarantee):
    requested_epsilon: Shared[float]
    extra_epsilon: Shared[float] = 0.0  # added to the accountant's by basic composition
    extra_delta: Shared[float] = 0.0
    epsilon_at_two_sites: Shared[float | None] = None  # across machines only
    accountant_error: float
    engine: str | None
    clip_norm: float
    noise_in_rounding_steps: int | float | None = None
    id: str | None = None
    earlier_runs: tuple[Training, ...] = ()


class EncryptionReport(Part):
    scheme: Shared[str]
    security_bits: Shared[int]
    upload_bytes: Shared[int]
    download_bytes: Shared[int]
    upload_bytes_per_parameter: Shared[float | None]
    download_bytes_per_parameter: Shared[float | None]
    seconds: Shared[float]
    fewest_sites: Shared[int]
    threat_model: Shared[str]
    keys: Shared[str] = "unmasked"  # or how the sites knew each other


class SiteRows(Part):
    name: Shared[str]
    rows: Shared[int]


class DataReport(Part):
    name: Shared[str]
    target: Shared[str | None]
    sensitive: Shared[list[str]]
    training_rows: Shared[int]
    test_rows: Shared[int | None]
    held_back: Shared[float | None] = None  # the share that was taken from the training rows first
    rows_left_out: int | None
    coverage: dict[str, dict[str, float]] | None = None  # of the inputs; only without DP
    profile: Profile | None = None  # of the training rows' inputs
    clients: Shared[Sequence[SiteRows]]
    counted: Shared[str] = "rows"  # what `training_rows` and the clients' `rows` count: or "people"
    person: Shared[str | None] = None
    test_people: Shared[int | None] = None
    most_rows_of_a_person: Shared[int | None] = None  # that noised figures count in full


class TrainingReport(Part):
    """The other settings of the training are kept as further fields."""

    model: Shared[str]
    image_size: Shared[int | None] = None
    partition: Shared[str] = "iid"
    schedule: Shared[str] = "local-training"
    rounds: Shared[int]
    sums: Shared[int | None] = None  # over all sites
    local_epochs: Shared[int | None] = None
    local_steps: Shared[int | None] = None
    seed: Shared[int]
    same_class_mix: Shared[bool | None] = None
    pretrained_revision: str | None = None
    device: str | None = None
    forfeited_rounds: Sequence[int] = ()


class SiteShares(Part):
    name: Shared[str]
    classes: Shared[Metrics]
    groups: Shared[Metrics]


class SiteMix(SiteShares):
    rows: Shared[int]


class SiteResult(SiteShares):
    test_rows: Shared[Count | None]
    accuracy: Shared[Figure]
    auc: Shared[Figure]


class SiteCheck(Part):
    """One that failed."""

    site: Shared[str]
    check: Shared[str]
    column: Shared[str | None]
    accepted: Shared[bool]
    finding: Shared[str]


class LearningPoint(Part):
    round: Shared[int]
    loss: Shared[Figure]
    accuracy: Shared[Figure]
    auc: Shared[Figure]
    demographic_parity_gap: Shared[Figure]


class LearningCurve(Part):
    rows: Shared[int]
    smallest_class: int = 0  # these two count people, and decide what a page may draw
    smallest_group: int = 0
    noise: Shared[dict[str, float | None] | None] = None  # under ε, the usual deviation of a point
    points: Shared[list[LearningPoint]]


class EarlyStopping(Part):
    monitor: Shared[str]
    patience: int
    best_round: Shared[int]
    last_round: Shared[int]


class Attendance(Part):
    first_round: Shared[int]
    last_round: Shared[int]
    sites: Shared[list[str]]


class Presence(Part):
    attendance: Shared[Sequence[Attendance]] = ()
    closing_sites: Shared[list[str] | None] = None


class Federation(Presence):
    run: Shared[str]
    site: Shared[str]
    lifetime: Shared[Lifetime | None]
    own_test_rows: int | None


class Input(Part):
    name: Shared[str]
    type: str | None
    resembles: Shared[str | None] = None  # a protected attribute
    unit: Shared[str | None] = None


class Card(Part):
    model_sha256: Shared[str | None] = None
    inputs: Shared[list[Input] | None] = None
    schema_public: bool | None = None
    meanings: Shared[dict[str, dict[str, str]] | None] = None  # of categories, by column
    date: Shared[str | None] = None
    version: Shared[str | None] = None
    purpose: Shared[str | None] = None


class Attribute(Assessment):
    """One of several crossed attributes alone."""

    name: str
    accuracy: Figure = None


class Importance(Part):
    column: Shared[str]
    auc_drop: Shared[float | None]
    auc_drop_deviation: Shared[float | None]
    accuracy_drop: Shared[float | None]
    accuracy_drop_deviation: Shared[float | None]


class Effect(Part):
    value: Shared[float | str]
    effect: Shared[float]
    low: Shared[float]
    high: Shared[float]
    is_common: Shared[bool]  # enough to be drawn
    odds_ratio: Shared[float | None] = None
    odds_ratio_interval: Shared[list[float] | None] = None


class ColumnEffects(Part):
    name: Shared[str]
    type: Shared[str | None]
    scale: Shared[str]
    spread: Shared[float]  # the deviation of its effect over the training rows
    reference: Shared[str | None]  # of the odds ratios
    monotone: Shared[str | None] = None
    points: Shared[list[Effect]]


class Effects(Part):
    baseline: Shared[float]
    columns: Shared[list[ColumnEffects]]


# What a site's rows are to the model: those of a site that did not train it, those that it held
# out, another file of such a site, rows that nobody could tell from training rows, or none at all.
RowsAre = Literal["outside", "held-out", "new", "unchecked", "none"]


class TestedOn(Part):
    """Rows that were chosen to test on, as against a random share."""

    kind: Shared[Literal["site", "later", "file", "validation"]]  # "file" is an exact evaluation
    site: Shared[str | None] = None
    column: Shared[str | None] = None
    after: Shared[str | None] = None
    rows_are: Shared[dict[str, RowsAre]] = {}  # noqa: RUF012  # by site, across machines
    model_epsilon: Shared[float | None] = None  # of the training, in a validation
    has_profile: Shared[bool] = False  # of the training rows, to compare with
    drift: Shared[list[ColumnDrift] | None] = None
    drift_by_site: Shared[dict[str, list[str]]] = {}  # noqa: RUF012

    @property
    def drifted(self) -> list[str]:
        overall = [one.column for one in self.drift or () if one.drifted]
        return list(dict.fromkeys(chain(overall, *self.drift_by_site.values())))


class Provenance(Part):
    """How a model was made. It holds for any rows that the model is judged on, and any rule."""

    method: Shared[str]
    privacy: Shared[PrivacyReport | None]
    encryption: Shared[EncryptionReport | None]
    data: Shared[DataReport]


class Noticed(Part):
    """A whole report.json, of any kind and of any release."""

    format_version: int
    warnings: list[str]  # the notices, in their exact wording
    notices: Shared[list[Notice]]

    _upgraded = model_validator(mode="before")(upgraded_report)

    @field_validator("notices")
    @classmethod
    def _none_from_exact_rows(cls, notices: list[Notice]) -> list[Notice]:
        if refused := [notice.code.value for notice in notices if not notice.may_be_shared]:
            raise ValueError(f"A report holds no notice from exact rows, such as {refused[0]!r}.")
        return notices


class Report(Noticed, Findings, Provenance):
    """What the reports of `train`, `evaluate` and `adapt` have in common."""

    classes: Shared[list[str]]
    positive_label: Shared[str]
    test_count_noise: Shared[float | None] = None
    metrics: Shared[dict[str, float | None] | None] = None  # the user's own
    training: Shared[TrainingReport | None] = None  # `evaluate` has none
    federation: Shared[Federation | None] = None
    client: Shared[str | None] = None  # whose model or calibration `evaluate` used
    source_only_accuracy: Shared[Figure] = None  # of `adapt`
    by_attribute: Sequence[Attribute] = ()
    importance: Shared[list[Importance] | None] = None

    @property
    def is_evaluation(self) -> bool:
        return self.training is None

    def provenance(self) -> Provenance:
        return Provenance(**{name: getattr(self, name) for name in Provenance.model_fields})


class RunReport(Report):
    fairness: Shared[Metrics]
    sites: Shared[list[SiteResult] | None] = None  # `evaluate` has none
    sites_own_test_rows: Shared[bool | None] = None
    training_mix: Shared[list[SiteMix] | None] = None
    learning_curves: Shared[dict[str, LearningCurve] | None] = None
    hides_curves: Shared[bool] = False  # only ever in the copy for a page
    early_stopping: Shared[EarlyStopping | None] = None
    effects: Shared[Effects | None] = None  # of an additive model
    site_checks: Shared[list[SiteCheck] | None] = None
    sites_compared: Shared[bool] = False  # otherwise only their sizes were checked
    sites_unchecked: Shared[dict[str, list[str]]] = {}  # noqa: RUF012  # by check
    proxies_sought: Shared[bool] = False
    proxies: Shared[list[Proxy] | None] = None  # None if the rows are too few to tell
    tested_on: Shared[TestedOn | None] = None
    derived_from: str | None = None
    card: Shared[Card] = Card.model_construct()

    @property
    def is_validation(self) -> bool:
        """Its privacy and its sites are then those of the validation, and not of the training."""
        return self.tested_on is not None and self.tested_on.kind == "validation"
