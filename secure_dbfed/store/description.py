"""The fields of the report.json that `describe` writes. A figure that is withheld is None."""

from typing import Literal

from secure_dbfed.parts import Part, Shared
from secure_dbfed.store.report import (
    DataReport,
    EncryptionReport,
    Federation,
    Noticed,
    PrivacyReport,
    Section,
    SiteCheck,
)


class Estimate(Part):
    value: Shared[float]
    interval: Shared[list[float] | None]  # 95%, for the noise. An exact figure has none


class Level(Part):
    value: Shared[str | None]  # None for the missing cells
    count: Shared[Estimate | None]
    share: Shared[Estimate | None]  # of the cohort, whether or not the cell is filled


class Summary(Part):
    """Of one column. Dates are in days since 1970."""

    name: Shared[str]
    type: Shared[str]
    missing: Shared[Level]
    levels: Shared[list[Level]]
    mean: Shared[Estimate | None]
    sd: Shared[Estimate | None]
    median: Shared[Estimate | None]


class Cohort(Part):
    outcome: Shared[str | None]  # None for all outcomes together
    size: Shared[Estimate | None]
    columns: Shared[list[Summary]]


class DescriptionReport(Noticed):
    job: Shared[Literal["describe"]]
    data: Shared[DataReport]
    cohort: Shared[list[Cohort]]
    site_checks: Shared[list[SiteCheck]]
    sites_compared: Shared[bool]
    sites_unchecked: Shared[dict[str, list[str]]] = {}  # noqa: RUF012  # by check
    privacy: Shared[PrivacyReport | None]
    encryption: Shared[EncryptionReport | None]
    federation: Shared[Federation | None] = None


def is_description(content: Section) -> bool:
    return "cohort" in content
