"""What the site checks found, for a report."""

from collections.abc import Iterator, Mapping, Sequence

from secure_dbfed.data.schema import Schema
from secure_dbfed.federation.stage import State
from secure_dbfed.notices import Code, Notice
from secure_dbfed.results.outcome import Outcome
from secure_dbfed.stages.checks.stage import (
    STOPPING,
    Failure,
    failures_in,
    is_accepted,
    unchecked_in,
)
from secure_dbfed.store.report import SiteCheck

_DWARFING = 0.9  # of all rows
_MOST_TOLD = 3


def dwarfing_site(site_rows: Mapping[str, int]) -> Failure | None:
    """It takes no release, since the sites' sizes are public."""
    name = max(site_rows, key=lambda one: site_rows[one])
    share = site_rows[name] / sum(site_rows.values())
    if len(site_rows) < 2 or share < _DWARFING:
        return None
    words = f"there are {min(share, 0.99):.0%} of all rows, so the model and the test figures are "
    return Failure(name, "size", None, words + "nearly that site's alone")


def site_checks(
    state: State,
    schema: Schema | None,
    site_rows: Mapping[str, int],
    accepted: Sequence[str],
    *,
    has_trained: bool = True,
) -> list[SiteCheck]:
    failures = [*failures_in(state, schema, list(site_rows))] if schema else []
    return [
        SiteCheck(
            site=one.site,
            check=one.check,
            column=one.column,
            accepted=is_accepted(one, accepted) or (has_trained and one.check in STOPPING),
            finding=str(one),
        )
        for one in filter(None, [*failures, dwarfing_site(site_rows)])
    ]


def unchecked_sites(outcome: Outcome) -> dict[str, list[str]]:
    schema = outcome.dataset.schema
    return unchecked_in(outcome.state, schema, list(outcome.site_rows)) if schema else {}


def check_notices(checks: Sequence[SiteCheck]) -> Iterator[Notice]:
    def told(*kinds: str) -> str:
        found = [one.finding for one in checks if one.check in kinds]
        more = len(found) - _MOST_TOLD
        return " ".join(found[:_MOST_TOLD]) + f" The page lists {more} more." * (more > 0)

    if failed := told(*STOPPING):
        went_on = all(one.accepted for one in checks if one.check in STOPPING)
        sequel = "This was accepted with --accept." if went_on else "Training would stop here."
        yield Notice.of(Code.SITE_CHECK_FAILED, f"{failed} {sequel}")
    if odd := told("size"):
        yield Notice.of(Code.SITE_OUTWEIGHS, f"{odd} Check that site's file.")
    if empty := told("missing"):
        yield Notice.of(Code.SITE_LACKS_COLUMN, empty)
