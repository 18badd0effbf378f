"""What a finished run leaves: its model, its predictions and its report."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from secure_dbfed.config.groups import (
    NetworkSettings,
    TrainingSettings,
    ValidationSettings,
    names_in,
)
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.holding_back import HELD_BACK_SHARE
from secure_dbfed.errors import listing
from secure_dbfed.fairness.assessment import average
from secure_dbfed.fairness.gap_changes import sure_changes, widening_notices
from secure_dbfed.fairness.groups import is_catch_all, small_groups_by_test_rows
from secure_dbfed.fairness.sections import (
    Findings,
)
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.notices import Code, Notice
from secure_dbfed.parts import shown
from secure_dbfed.report.run import run_page
from secure_dbfed.results.below_chance import below_chance
from secure_dbfed.results.by_attribute import add_attributes, attributes_of
from secure_dbfed.results.by_site import SiteResults, add_noised_sites, training_mix
from secure_dbfed.results.card import card_of, protected_warnings
from secure_dbfed.results.effects import effects_of, write_effects
from secure_dbfed.results.encryption import encryption_section, encryption_warnings
from secure_dbfed.results.findings import (
    CountedRows,
    FitSection,
    findings_of,
    fit_section,
    report_of,
)
from secure_dbfed.results.learning import add_learning, curves_csv, stopping_warnings
from secure_dbfed.results.one_site import add_federation, attendance_notices
from secure_dbfed.results.outcome import Outcome
from secure_dbfed.results.own_metrics import Models, OwnMetrics
from secure_dbfed.results.privacy import (
    privacy_section,
    privacy_warnings,
)
from secure_dbfed.results.site_checks import (
    check_notices,
    dwarfing_site,
    site_checks,
    unchecked_sites,
)
from secure_dbfed.results.validation import drift_notices, few_in_a_sum, tested_on, training_profile
from secure_dbfed.storage import to_csv, to_json, write_atomically
from secure_dbfed.store.arrays import write_arrays
from secure_dbfed.store.fit import Scored, StoredFit
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.report import (
    DataReport,
    Provenance,
    RunReport,
    SiteRows,
    TrainingReport,
)

_REPORTED_SETTINGS = {
    "partition",
    "group_priors",
    *names_in(NetworkSettings, TrainingSettings, ValidationSettings),
}
_POOLED = Notice.of(
    Code.POOLED,
    "All rows were pooled at one site, as a reference for what a federation could reach. Whoever "
    "holds that site sees every row.",
)
_HEAD_SHOWS_GROUPS = Notice.of(
    Code.UPDATES_SHOW_GROUPS,
    "Without --dp-epsilon, DBFed and --fair give away the attribute that they protect: a site's "
    "update shows which groups it holds and in what mix, and a small batch shows each row's "
    "group. --dp-epsilon protects the rows, though not the mix. See what leaks with: "
    "secure-dbfed attack RUN",
)


def write_results(folder: RunFolder, outcome: Outcome, metrics: OwnMetrics | None = None) -> None:
    spec, schema, models = outcome.state.spec, outcome.dataset.schema, outcome.scored()
    test, curves = models[0][1], outcome.trained.curves
    checks = site_checks(outcome.state, schema, outcome.site_rows, outcome.config.accept or ())
    notices = [
        *check_notices(checks),
        *run_warnings(outcome),
        *protected_warnings(schema),
        *_slice_warnings(outcome),
        *_widened_gaps(outcome),
        *stopping_warnings(outcome.trained),
    ]
    by_site = SiteResults.of(spec, [rows for _, rows in models], outcome.dataset.ownership())
    profile = training_profile(outcome)
    tested = tested_on(outcome, profile)
    notices += [*drift_notices(tested), *few_in_a_sum(outcome)]
    if spec.rule:
        fit = StoredFit(outcome.fit, test, by_site.owners, list(notices))
        if outcome.evaluated and "test" in outcome.held_out:
            first, *others = outcome.config.targets
            tables = tuple(map(str, (first, None, *others)))
            fit = replace(fit, counts=outcome.evaluated.arrays(), tables=tables)
        fit.write(folder.path)
    is_protected = outcome.config.noise_test_counts  # then not even a metric's failure may show
    own_metrics = metrics.values(models, [] if is_protected else notices) if metrics else {}
    notices += below_chance(spec, by_site.test, by_site.owners)
    report = _report(outcome, models, by_site, notices)
    if profile:
        report.data.profile = profile
    if tested:
        report.tested_on = tested
    report.site_checks, report.sites_compared = checks, bool(outcome.config.site_checks)
    report.sites_unchecked = unchecked_sites(outcome)
    if own_metrics and is_protected:
        write_atomically(folder.metrics, to_json(own_metrics))
    elif own_metrics:
        report.metrics = own_metrics

    predictions = {"prediction": test.predictions(spec)}
    if outcome.evaluated is None:
        own = zip(spec.clients, models, strict=True)
        predictions |= {f"prediction:{name}": rows.predictions(spec) for name, (_, rows) in own}
    if schema and not folder.schema.exists():  # a rebuild's folder; the card reads it
        write_atomically(folder.schema, schema.to_toml())
    write_arrays(folder.model, outcome.model_arrays(), spec)
    write_predictions(folder, spec, test, predictions)
    write_atomically(folder.scores, by_site.scores_csv())
    if curves:
        write_atomically(folder.curves, curves_csv(curves))
    write_report(folder, report, outcome.config)


def _report(
    outcome: Outcome, models: Models, by_site: SiteResults, notices: list[Notice]
) -> RunReport:
    spec, counts, test = outcome.state.spec, outcome.evaluated, models[0][1]
    if counts is None:  # each site has a model of its own
        each = (_findings(outcome, CountedRows.exact(*model)) for model in models)
        counted, findings = None, average(dict(zip(spec.clients, each, strict=True)))
    else:
        if outcome.judges_own_rows:
            counted = CountedRows.exact(spec, test)
        else:
            counted = CountedRows.of(spec.vocabulary, counts)
        findings = _findings(outcome, counted, fit_section(spec, outcome.fit))
    made = provenance_of(outcome, findings)
    report = report_of(RunReport, made, spec, findings, notices)
    report.test_count_noise = counted.noise if counted and counted.noise else None
    report.training = training_section(outcome)
    if counted:
        add_attributes(report, counted, attributes_of(outcome.dataset.schema))
    if not (counts and counts.noise):
        by_site.add_to(report, counts.confusion[0].sum(-1) if counts else None)
    elif not spec.clients:  # there a row's model need not be its site's
        add_noised_sites(report, counts, spec.vocabulary, by_site.owners)
    add_learning(report, outcome.trained, shows_test_rows=outcome.judges_own_rows)
    if outcome.judges_own_rows and not outcome.ledgers:  # exact counts of training rows
        report.training_mix = training_mix(outcome.dataset)
    if effects := effects_of(outcome):
        report.effects = effects
    if outcome.config.proxies:
        report.proxies_sought, report.proxies = True, outcome.proxies
    add_federation(report, outcome)
    return report


def run_warnings(outcome: Outcome) -> list[Notice]:
    config = outcome.config
    shows_groups = outcome.state.spec.slices > 1 or config.fair
    return [
        *outcome.dataset.notices.warnings,
        *[_HEAD_SHOWS_GROUPS] * bool(shows_groups and config.dp_epsilon is None),
        *[_POOLED] * config.pools_rows,
        *privacy_warnings(outcome.ledgers, outcome.forfeited),
        *encryption_warnings(config),
        *attendance_notices(outcome),
    ]


def training_section(outcome: Outcome, further_settings: Iterable[str] = ()) -> TrainingReport:
    config = outcome.config
    return TrainingReport(
        **config.model_dump(include={*_REPORTED_SETTINGS, *further_settings}),
        schedule="summed-step" if config.local_steps == 1 else "local-training",
        sums=outcome.sums,
        pretrained_revision=outcome.learner.revision,
        device=outcome.learner.trainer.device.type,
        forfeited_rounds=list(outcome.forfeited),
    )


def write_predictions(
    folder: RunFolder, spec: ModelSpec, test: Scored, predictions: dict[str, np.ndarray]
) -> None:
    classes, names = np.array(spec.classes), np.array([*spec.groups, ""])
    columns = [classes[test.labels], names[test.groups], *map(classes.take, predictions.values())]
    rows = zip(*(column.tolist() for column in columns), strict=True)
    write_atomically(folder.predictions, to_csv(["label", "group", *predictions], rows))


def write_report(folder: RunFolder, report: RunReport, config: TrainConfig) -> None:
    report.card = card_of(folder, config.purpose)
    content = report.content()
    write_effects(folder, report)
    write_atomically(folder.page, run_page(content, config.to_toml()))
    write_atomically(folder.report, to_json(content))


def provenance_of(
    outcome: Outcome, findings: Findings, also_not_covered: Sequence[str] = ()
) -> Provenance:
    config, dataset, schema = outcome.config, outcome.dataset, outcome.dataset.schema
    privacy = privacy_section(outcome, also_not_covered)
    sites = {name: rows for name, rows in outcome.site_rows.items() if name != dataset.test_site}
    data = DataReport(
        name=dataset.name,
        target=schema.target if schema else None,
        sensitive=list(schema.sensitive) if schema else [],
        training_rows=sum(sites.values()),
        test_rows=sum(shown(group.rows) or 0 for group in findings.parts_of_rows()),
        rows_left_out=None if privacy else dataset.rows_left_out,
        clients=[SiteRows(name=name, rows=rows) for name, rows in sites.items()],
    )
    if (counts := outcome.evaluated) and counts.noise:
        data.test_rows = CountedRows.of(outcome.state.spec.vocabulary, counts).noised().totals.rows
    if dataset.held_back:
        data.held_back = HELD_BACK_SHARE
    if dataset.coverage and not privacy:
        data.coverage = dataset.coverage
    if dataset.by_person:
        data.counted = "people" if privacy else "rows"
        data.person = schema.person if schema else None
        data.test_people = dataset.test.size(private=True) if outcome.judges_own_rows else None
        if counts and counts.noise:
            data.most_rows_of_a_person = counts.people.most
    encryption = encryption_section(config, outcome.meter, outcome.keys)
    return Provenance(method=config.method, privacy=privacy, encryption=encryption, data=data)


def _findings(outcome: Outcome, counts: CountedRows, fit: FitSection | None = None) -> Findings:
    state, config = outcome.state, outcome.config
    spec, rows = state.spec, state.counted_rows
    if outcome.fit.fits:
        small = outcome.fit.small_groups
    elif spec.active_slices:
        small = _without_a_vote(spec)
    else:
        test = counts.confusion[0]
        small = small_groups_by_test_rows(test, spec.groups, rows, config.min_group_size)
    cause = _likely_cause_of_collapse(config, state.site_rows)
    return findings_of(
        spec,
        counts,
        fit,
        small_groups=small,
        collapse_cause=cause,
        aim=config.aim,
        placed=outcome.placed,
    )


def _likely_cause_of_collapse(config: TrainConfig, site_rows: Mapping[str, int]) -> str:
    if config.aim:
        return "The cut-off that you asked for is the likely cause."
    if large := dwarfing_site(site_rows):
        return f"The likely cause is the rows of {large.site!r}, which outweigh all others."
    if len(site_rows) > 1 and config.is_federated and config.local_steps != 1:
        cause = "noise adds up" if config.dp_epsilon else "sites that differ drift apart"
        return f"The likely cause is local training, in which {cause}. Try --local-steps 1."
    if config.dp_epsilon:
        return "The likely cause is too much noise for these rows. Raise --dp-epsilon, or add rows."
    return "The inputs may say little about the target, or --lr and --rounds may not suit them."


def _without_a_vote(spec: ModelSpec) -> list[str]:
    voting = spec.active_slices or range(len(spec.groups))
    return [name for group, name in enumerate(spec.groups) if group not in voting]


def _widened_gaps(outcome: Outcome) -> Iterator[Notice]:
    if (counts := outcome.evaluated) and counts.own_slices:
        positive, effect = outcome.state.spec.positive, counts.people.design_effect
        yield from widening_notices(
            sure_changes(counts.own_slices, positive, effect),
            "Compared with the same model when it is told each row's group, as it was in training",
        )


def _slice_warnings(outcome: Outcome) -> Iterator[Notice]:
    absent = _without_a_vote(outcome.state.spec)
    if not (absent := [name for name in absent if not (outcome.ledgers and is_catch_all(name))]):
        return
    few = "to stand out of the noise" if outcome.ledgers else "for --min-group-size"
    yield Notice.of(
        Code.GROUPS_NOT_DEBIASED,
        f"DBFed does not debias for {listing(absent)}, whose training rows are too few {few}.",
    )
