"""The privacy part of a report, worked out from what the ledgers say was spent."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from secure_dbfed.core.ledger import Ledger
from secure_dbfed.core.release import Release
from secure_dbfed.core.sharing import alone, noise_in_steps
from secure_dbfed.core.units import PERSON, ROW, unit_of
from secure_dbfed.data.examples import Dataset
from secure_dbfed.notices import Code, Notice
from secure_dbfed.results.outcome import Outcome
from secure_dbfed.results.totals import total_of, training_of
from secure_dbfed.store.report import ClientPrivacy, Lifetime, PrivacyReport

_SEVERAL = {
    ROW: "a person with several rows, who is protected only row by row, unless you give --person",
    PERSON: "a person who is known by several identifiers, or is at sites on several machines",
}
_TEST_FILE = ". The test file is assumed to hold other people than the training files"
_CRAFTED_WEIGHTS = ", or rounding errors, if another party crafts the weights to magnify them"
_EARLIER_RELEASE = (
    "the split by position, with which this run began in an earlier release: one person more "
    "moves others between sites and parts, so the promise starts from each site's training rows",
    "counts: each site's exact number of rows or people",
)


def not_covered(
    dataset: Dataset,
    *,
    protected: Collection[str],
    is_split: bool,
    has_test_file: bool,
    across_machines: bool = False,
) -> list[str]:
    """Of a run or a sweep. `protected` names the held-out parts whose figures are noised."""
    items = [*dataset.notices.not_covered, *_EARLIER_RELEASE * dataset.survey.by_position]
    if "test" not in protected:
        items.append("the test rows, whose figures are exact")
    if not is_split:
        items.append("the test rows in predictions.csv, scores.csv and curves.csv, which are exact")
    if dataset.validation is not None and "validation" not in protected:
        items.append("the validation rows, whose figures are exact")
    return [
        *items,
        "the names of the columns, the file's format, the settings and a declared schema",
        "whether a file is refused, and how long a site takes to answer"
        + _CRAFTED_WEIGHTS * across_machines,
        "other runs on the same rows, including those that chose the settings: their ε adds up"
        + _TEST_FILE * (has_test_file and "test" in protected),
        "what many people share, such as a site's mix of groups, which its updates can show",
        _SEVERAL[unit_of(dataset.by_person)],
    ]


def privacy_section(outcome: Outcome, also_not_covered: Sequence[str]) -> PrivacyReport | None:
    if not (ledgers := outcome.ledgers):
        return None
    from secure_dbfed.core.accounting import accountant_error

    dataset, plan, clipper = outcome.dataset, ledgers[0].plan, outcome.learner.trainer.clipper
    clients = client_entries(outcome)
    epsilon, unit = max(client.epsilon or 0 for client in clients), unit_of(dataset.by_person)
    manifest = outcome.folder.read_manifest()
    uncovered = not_covered(
        dataset,
        protected=[*outcome.held_out, *["test"] * bool(outcome.config.noise_test_counts)],
        is_split=outcome.folder.is_split,
        has_test_file=outcome.has_test_file,
        across_machines=outcome.site is not None,
    )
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
        not_covered=[*also_not_covered, *uncovered],
        schema_drafted=dataset.has_drafted_schema,
        clients=clients,
        noise="own" if plan.colluding_sites is None else "shared",
        colluding_sites=plan.colluding_sites,
        epsilon_alone=epsilon,
    )
    if plan.colluding_sites is not None:
        # The whole plan, with every site there, since that is when each adds least.
        rows = outcome.site_rows.values()
        plans = plan, *(one.plan for one in outcome.held_out.get("test", ())[:1])
        delta = plan.delta - plan.extra_delta
        own = max(epsilon_alone(one.releases, len(rows), delta) for one in plans)
        privacy.epsilon_alone = max(epsilon, own + plan.extra_epsilon)
        if plan.rounds:
            privacy.noise_in_rounding_steps = math.floor(noise_in_steps(plan, rows))
    if earlier := manifest.earlier_runs:
        privacy.total = total_of([*earlier, training_of(privacy, outcome.folder.path.name)])
        privacy.earlier_runs = earlier
    if outcome.sweep_total:
        privacy.total = outcome.sweep_total
    if outcome.lifetime and not outcome.site:  # a site's own is stated with its federation
        privacy.lifetime = Lifetime.model_validate(outcome.lifetime.balance())
    return privacy


def epsilon_alone(releases: Iterable[Release], sites: int, delta: float) -> float:
    from secure_dbfed.core.composition import compose  # slow to import

    return compose(alone(releases, sites), delta).epsilon


def client_entries(outcome: Outcome) -> list[ClientPrivacy]:
    """When a run stops early depends on its rows, so only its whole plan gives a guarantee.

    The validation rows' whole plan counts too, since a sweep draws on it after the run has ended.
    """
    tests, has_stopped = outcome.held_out.get("test"), outcome.trained.has_stopped
    aside = [one.plan for one in outcome.held_out.get("validation", ())]
    validation = aside[0].releases if aside else ()
    entries, left_out = [], outcome.dataset.test_site
    for place, ledger in enumerate(outcome.ledgers):
        plan = ledger.plan
        spent = plan.releases if has_stopped else tuple(ledger.spent())
        tested = tuple(tests[place].spent()) if tests else ()
        epsilons = [plan.epsilon_of(spent), *(one.epsilon_of(validation) for one in aside)]
        epsilons += [tests[place].plan.epsilon_of(tested)] if tests else []
        tested = spent if outcome.config.validates else tested
        entries.append(
            ClientPrivacy(
                name=ledger.client,
                epsilon=max(epsilons),
                releases=() if outcome.config.validates else spent,
                test_releases=tested if left_out in (None, ledger.client) else (),
                validation_releases=validation,
            )
        )
    if left_out and tests and not outcome.site:  # in a simulation it is no client
        tested = tuple(tests[0].spent())
        epsilon = tests[0].plan.epsilon_of(tested)
        entries.append(
            ClientPrivacy(name=left_out, epsilon=epsilon, releases=(), test_releases=tested)
        )
    return entries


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
