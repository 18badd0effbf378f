"""The privacy part of a report, worked out from what the ledgers say was spent."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.lifetime import LifetimeLedger
from secure_dbfed.core.release import Release
from secure_dbfed.core.sharing import alone, noise_in_steps
from secure_dbfed.core.units import PERSON, ROW
from secure_dbfed.notices import Code, Notice
from secure_dbfed.results.totals import total_of, training_of
from secure_dbfed.store.folder import RunFolder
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


def privacy_section(
    ledgers: Sequence[Ledger],
    not_covered: Sequence[str],
    engine: str | None,
    noised_tests: bool = False,
    unit: str = ROW,
    *,
    has_stopped: bool = False,
) -> PrivacyReport | None:
    if not ledgers:
        return None
    from secure_dbfed.core.accounting import accountant_error

    plan, clients = (
        ledgers[0].plan,
        [client_entry(ledger, has_stopped=has_stopped) for ledger in ledgers],
    )
    return PrivacyReport(
        epsilon=max(client.epsilon or 0 for client in clients),
        delta=plan.delta,
        requested_epsilon=plan.epsilon,
        unit=unit,
        accountant="Opacus PRV",
        accountant_error=accountant_error(plan.epsilon - plan.extra_epsilon),
        extra_epsilon=plan.extra_epsilon,
        extra_delta=plan.extra_delta,
        engine=engine,
        clip_norm=plan.clip_norm,
        not_covered=[*not_covered, *always_not_covered(unit, noised_tests=noised_tests)],
        clients=clients,
    )


def with_noise_stated(
    privacy: PrivacyReport, ledgers: Sequence[Ledger], site_rows: Collection[int]
) -> PrivacyReport:
    """Whose noise ε rests on, and what is left of it without the other sites' noise."""
    plan = ledgers[0].plan
    if plan.colluding_sites is None:
        own = {"noise": "own", "colluding_sites": None, "epsilon_alone": privacy.epsilon}
        return privacy.model_copy(update=own)
    # The whole plan, with every site there, since that is when each adds least.
    shared = {
        "noise": "shared",
        "colluding_sites": plan.colluding_sites,
        "epsilon_alone": max(
            privacy.epsilon, epsilon_alone(plan.releases, len(site_rows), plan.delta)
        ),
        "noise_in_rounding_steps": math.floor(noise_in_steps(plan, site_rows)),
    }
    return privacy.model_copy(update=shared)


def epsilon_alone(releases: Iterable[Release], sites: int, delta: float) -> float:
    from secure_dbfed.core.composition import compose  # slow to import

    return compose(alone(releases, sites), delta).epsilon


def with_other_runs(
    privacy: PrivacyReport, folder: RunFolder, lifetime: LifetimeLedger | None
) -> PrivacyReport:
    """Add the run's id, the total with those that its first weights came from, and any budget."""
    manifest = folder.read_manifest()
    privacy, earlier = privacy.model_copy(update={"id": manifest.id}), manifest.earlier_runs
    if earlier:
        total = total_of([*earlier, training_of(privacy, folder.path.name)])
        privacy = privacy.model_copy(update={"earlier_runs": earlier, "total": total})
    return (
        privacy.model_copy(update={"lifetime": Lifetime.model_validate(lifetime.balance())})
        if lifetime
        else privacy
    )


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
