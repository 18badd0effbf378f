"""What a report says of rows that were chosen to test on: which they are, and how they differ."""

from collections.abc import Iterator, Mapping

import numpy as np

from secure_dbfed.data.schema import Schema
from secure_dbfed.errors import listing
from secure_dbfed.fairness.drift import Profile, drift_between
from secure_dbfed.models.binning import column_bins
from secure_dbfed.notices import Code, Notice
from secure_dbfed.results.outcome import Outcome
from secure_dbfed.stages.proxies import PROXIES
from secure_dbfed.store.report import TestedOn


def training_profile(outcome: Outcome) -> Profile | None:
    """From sums that the run has made anyway. Each column comes from the less noisy one."""
    from secure_dbfed.stages.additive.steps import HISTOGRAM, NOISE  # slow to import

    state, schema = outcome.state, outcome.dataset.schema
    if not (schema and state.sums.keys() & {PROXIES, HISTOGRAM}) or state.spec.adaptation:
        return None
    bins = column_bins(schema)
    unknown = np.full((2, bins.matrix.shape[1]), np.inf)
    counts, variances = np.array(state.sums.get(PROXIES, unknown))
    for curve in state.spec.curves:
        own, inputs = bins.places[curve.column], slice(curve.first, curve.first + curve.width)
        into = curve.inputs() @ bins.matrix[inputs, own]
        by_outcome = state.sums[HISTOGRAM][curve.points]
        noise = 2 * state.sums[NOISE][1] ** 2 * (into**2).sum(0)
        if noise.sum() < variances[own].sum():
            counts[own], variances[own] = by_outcome.sum(1) @ into, noise
    profile = Profile.of(bins.places, counts, variances)
    return profile.weighing(state.people.most, state.people.design_effect, bool(outcome.ledgers))


def tested_on(outcome: Outcome, trained: Profile | None) -> TestedOn | None:
    config, counts = outcome.config, outcome.evaluated
    if config.test_site:
        found = TestedOn(kind="site", site=outcome.dataset.test_site)
    elif config.boundary:
        found = TestedOn(kind="later", column=config.boundary[0], after=config.boundary[1])
    else:
        return None
    if counts and outcome.dataset.schema:
        add_drift(found, outcome.dataset.schema, trained, counts.inputs)
    return found


def add_drift(
    found: TestedOn,
    schema: Schema,
    trained: Profile | None,
    tested: Profile | None,
    by_site: Mapping[str, Profile | None] = {},
) -> None:
    ordered = {column.name: column.is_quantity for column in schema.inputs}
    found.has_profile = bool(trained and tested and trained.suits(tested))
    found.drift, found.drift_by_site = None, {}
    if not (trained and tested):
        return
    found.drift = drift_between(trained, tested, ordered)
    for site, own in by_site.items():
        each = own and drift_between(trained, own, ordered, len(by_site))
        if columns := [one.column for one in each or () if one.drifted]:
            found.drift_by_site[site] = columns


def drift_notices(found: TestedOn | None) -> Iterator[Notice]:
    if found and found.drifted:
        yield Notice.of(
            Code.INPUTS_DRIFTED,
            f"The test rows differ from those of training in {listing(found.drifted, 20)}. Check "
            "units and codes first. If those agree, the people differ.",
        )


def few_in_a_sum(outcome: Outcome) -> Iterator[Notice]:
    config = outcome.config
    if outcome.site and config.test_site and config.encrypt and len(outcome.site_rows) == 3:
        yield Notice.of(
            Code.SUM_OF_FEW_SITES,
            "Only two sites train, so each can work out the other's update from the encrypted sum. "
            "Only --dp-epsilon protects records from that.",
        )
