"""The privacy part of a report, worked out from what the ledgers say was spent."""

import math
from collections.abc import Iterable, Iterator, Sequence

from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.release import Release
from secure_dbfed.core.sharing import alone, noise_in_steps
from secure_dbfed.core.units import PERSON, ROW, unit_of
from secure_dbfed.notices import Code, Notice
from secure_dbfed.results.outcome import Outcome
from secure_dbfed.results.totals import total_of, training_of
from secure_dbfed.store.report import ClientPrivacy, Lifetime, PrivacyReport

_EXACT_TEST = (
    "test rows: their metrics are exact, and predictions.csv and scores.csv hold their labels"
)
_NOISED_TEST = (
    "test rows in predictions.csv, scores.csv, curves.csv and the evaluate command, which are "
    "exact. The counts behind the training run's own metrics were noised and charged"
)
_COUNTS = {
    ROW: "row counts: each site's number of training and test rows, and how many were left out",
    PERSON: "each site's number of people, the number of test rows, and how many were left out",
}
_SEVERAL = {
    ROW: "a person with several rows, who is protected only row by row, unless you give --person",
    PERSON: "a person with rows at several sites, who is charged at each: those ε add up",
}


def always_not_covered(unit: str, *, noised_tests: bool = False) -> list[str]:
    return [
        _COUNTS[unit],
        _NOISED_TEST if noised_tests else _EXACT_TEST,
        "the split into test rows and sites: the promise starts from each site's training rows",
        "other runs on the same rows, including those that chose the settings: their ε adds up",
        "what many rows share, such as a site's mix of groups, which its updates can show",
        _SEVERAL[unit],
        "how long a site takes to answer, and whether its data is refused as malformed",
    ]


def privacy_section(outcome: Outcome, also_not_covered: Sequence[str]) -> PrivacyReport | None:
    if not (ledgers := outcome.ledgers):
        return None
    from secure_dbfed.core.accounting import accountant_error

    dataset, plan, clipper = outcome.dataset, ledgers[0].plan, outcome.learner.trainer.clipper
    clients = [client_entry(one, has_stopped=outcome.trained.has_stopped) for one in ledgers]
    epsilon, unit = max(client.epsilon or 0 for client in clients), unit_of(dataset.by_person)
    always = always_not_covered(unit, noised_tests=bool(outcome.config.noise_test_counts))
    manifest = outcome.folder.read_manifest()
    privacy = PrivacyReport(
        id=manifest.id,
        epsilon=epsilon,
        delta=plan.delta,
        requested_epsilon=plan.epsilon,
        unit=unit,
        accountant="Opacus PRV",
        accountant_error=accountant_error(plan.epsilon - plan.extra_epsilon),
        extra_epsilon=plan.extra_epsilon,
        extra_delta=plan.extra_delta,
        engine=clipper.name if clipper else None,
        clip_norm=plan.clip_norm,
        not_covered=[*dataset.notices.not_covered, *also_not_covered, *always],
        schema_drafted=dataset.has_drafted_schema,
        clients=clients,
        noise="own" if plan.colluding_sites is None else "shared",
        colluding_sites=plan.colluding_sites,
        epsilon_alone=epsilon,
    )
    if plan.colluding_sites is not None:
        # The whole plan, with every site there, since that is when each adds least.
        rows = outcome.site_rows.values()
        privacy.epsilon_alone = max(epsilon, epsilon_alone(plan.releases, len(rows), plan.delta))
        privacy.noise_in_rounding_steps = math.floor(noise_in_steps(plan, rows))
    if earlier := manifest.earlier_runs:
        privacy.total = total_of([*earlier, training_of(privacy, outcome.folder.path.name)])
        privacy.earlier_runs = earlier
    if outcome.lifetime and not outcome.site:  # a site's own is stated with its federation
        privacy.lifetime = Lifetime.model_validate(outcome.lifetime.balance())
    return privacy


def epsilon_alone(releases: Iterable[Release], sites: int, delta: float) -> float:
    from secure_dbfed.core.composition import compose  # slow to import

    return compose(alone(releases, sites), delta).epsilon


def client_entry(ledger: Ledger, *, has_stopped: bool = False) -> ClientPrivacy:
    """When a run stops early depends on its rows, so only its whole plan gives a guarantee."""
    plan = ledger.plan
    spent = plan.releases if has_stopped else ledger.spent()
    return ClientPrivacy(name=ledger.client, epsilon=plan.epsilon_of(spent), releases=tuple(spent))


def privacy_warnings(ledgers: Sequence[Ledger], forfeited: Sequence[int]) -> Iterator[Notice]:
    if not ledgers:
        return
    delta, rows = ledgers[0].plan.delta, max(ledger.plan.rows for ledger in ledgers)
    if delta > 1 / rows:
        yield Notice.of(
            Code.DELTA_TOO_LARGE,
            f"δ={delta:g} is above 1/rows for a site with {rows:,} rows, which would even allow "
            f"publishing a few records. Use a --dp-delta of {0.1 / rows:.1g} or less.",
        )
    if forfeited:
        yield Notice.of(
            Code.FORFEITED_ROUNDS,
            f"Round(s) {', '.join(map(str, forfeited))} were interrupted. Their training is lost, "
            "and their budget stays spent.",
        )
