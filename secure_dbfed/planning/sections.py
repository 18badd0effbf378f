"""The fields of a plan's report.json. None of them follows from anybody's rows."""

from typing import Any, Literal

from secure_dbfed.core.release import Release
from secure_dbfed.parts import Part

Outlook = Literal["yes", "no", "uncertain", "unknown"]


class RowsNeeded(Part):
    """Test rows, for a rate among them to be shown. How many depends on the rate."""

    at_least: int
    at_most: int


class GroupOutlook(Part):
    name: str
    test_rows: int | None
    selection_rate: Outlook
    error_rates: Outlook


class Loss(Part):
    """What the noise cost on made-up rows."""

    auc: float
    accuracy: float
    auc_without_noise: float
    rows: int


class Charge(Part):
    counted_epsilon: float  # by the lifetime ledger, once the run is in it
    counted_at_a_site: float  # the same across machines, which is never less
    counted_before: float
    lifetime_epsilon: float  # the stated one, or else the least that would admit the run
    fits: bool


class Option(Part):
    epsilon: float
    delta: float
    model: str
    releases: tuple[Release, ...]  # of the first site's training rows
    test_count_noise: float  # in rows, at the least
    test_count_noise_at_most: float  # across machines, and if people's rows are least even
    loss: Loss
    group_rows_needed: RowsNeeded
    outcome_rows_needed: RowsNeeded
    groups: list[GroupOutlook]
    lifetime: Charge


class PlanReport(Part):
    format_version: int
    kind: Literal["plan"]
    date: str
    schema_sha256: str
    target: str
    sensitive: list[str]
    inputs: list[str]
    unit: str
    rows: list[int]
    rows_per_person: float | None  # on average, if stated
    test_rows: int
    class_shares: dict[str, float]
    states_class_shares: bool
    states_lifetime: bool
    schema_epsilon: float | None  # what a private draft has cost already
    settings: dict[str, Any]
    options: list[Option]
