"""The one kind of release that the accountant knows."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from secure_dbfed.storage import Document

DP_SGD = "dp-sgd"
SCHEMA = "schema"  # the private draft, which is made before the plan and its ledger
COUNTS = "counts"  # the noisy sizes of the sites, likewise
CHECKED_BINS, CHECKED_TRENDS = "site-check-bins", "site-check-trends"
TEST_COUNTS, TEST_SCORES = "test-counts", "test-scores"
TEST_TOTALS, TEST_GROUP_SCORES, TEST_RANGE = "test-totals", "test-group-scores", "test-range"
TEST_OWN_SLICES, TEST_INPUTS = "test-own-slices", "test-inputs"
_SPARE = "spare-"


def spare(what: str) -> str:
    """The allowance for making the closing sums again, after a site has left during them."""
    return _SPARE + what


class Release(Document):
    """`count` Gaussian releases, each computed on a Poisson sample of a client's rows."""

    what: str
    noise_multiplier: float = Field(gt=0)  # the noise's deviation over the sensitivity
    sample_rate: float = Field(gt=0, le=1)
    count: int = Field(ge=0)
    # If set, the noise is shared: this is the noise in the sum of all sites but so many.
    colluding_sites: int | None = Field(None, ge=1)
    # Only in a lifetime ledger: the chance that a threshold let one person's value through.
    threshold_delta: float | None = Field(None, ge=0)

    @model_serializer(mode="wrap")
    def _without_assumption(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in serialise(self).items() if value is not None}


def with_extras(releases: Iterable[Release], epsilon: float, delta: float) -> tuple[Release, ...]:
    """For Rényi accounting, in which a pure ε costs no more than Gaussian noise of 1/ε does."""
    if not epsilon and not delta:
        return tuple(releases)
    noise, count = (1 / epsilon, 1) if epsilon else (1.0, 0)
    extra = Release(
        what=COUNTS, noise_multiplier=noise, sample_rate=1, count=count, threshold_delta=delta
    )
    return *releases, extra


def before_training(releases: Iterable[Release]) -> tuple[Release, ...]:
    """All that a run has released when its site checks stop it."""
    early = COUNTS, SCHEMA, CHECKED_BINS, CHECKED_TRENDS
    return tuple(release for release in releases if release.what in early)


def is_spare(release: Release) -> bool:
    return release.what.startswith(_SPARE)
