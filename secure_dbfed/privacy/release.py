"""The one kind of release that the accountant knows."""

from pydantic import Field

from secure_dbfed.storage import Document

DP_SGD = "dp-sgd"
TEST_COUNTS, TEST_SCORES = "test-counts", "test-scores"


class Release(Document):
    """`count` Gaussian releases, each computed on a Poisson sample of a client's rows."""

    what: str
    noise_multiplier: float = Field(gt=0)  # the noise's deviation over the sensitivity
    sample_rate: float = Field(gt=0, le=1)
    count: int = Field(ge=0)
