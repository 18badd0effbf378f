"""What a finished run leaves: its model, its predictions and its report."""

from collections.abc import Callable

import numpy as np

from secure_dbfed.config.groups import (
    NetworkSettings,
    TrainingSettings,
    ValidationSettings,
    names_in,
)
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.errors import listing
from secure_dbfed.fairness.assessment import average
from secure_dbfed.fairness.groups import small_groups_by_test_rows
from secure_dbfed.models.classifier import ModelSpec
from secure_dbfed.report.html import run_page
from secure_dbfed.results.by_attribute import attribute_section, attributes_of
from secure_dbfed.results.by_site import SiteResults, training_mix
from secure_dbfed.results.card import card_of
from secure_dbfed.results.findings import (
    CountedRows,
    FitSection,
    findings_of,
    fit_section,
    report_of,
)
from secure_dbfed.results.privacy import (
    privacy_section,
    privacy_warnings,
    with_noise_stated,
    with_other_runs,
)
from secure_dbfed.runs.budget import lifetime_of, unit_of
from secure_dbfed.runs.callbacks import Models, OwnMetrics
from secure_dbfed.runs.encryption import encryption_section, encryption_warnings
from secure_dbfed.runs.learning import curves_csv, learning_section, stopping_warnings
from secure_dbfed.runs.sites import LocalSites
from secure_dbfed.stages.rule import fitter_of
from secure_dbfed.storage import to_csv, to_json, write_atomically
from secure_dbfed.store.arrays import write_arrays
from secure_dbfed.store.fit import Scored, StoredFit
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.report import AdaptReport, DataReport, Provenance, Section

_REPORTED_SETTINGS = {"partition", *names_in(NetworkSettings, TrainingSettings, ValidationSettings)}
_POOLED = (
    "All rows were pooled at one site, as a reference for what a federation could reach. Whoever "
    "holds that site sees every row."
)
_OWN_METRICS = "your own metrics in this report, which are exact figures of the test rows"


def write_results(
    folder: RunFolder,
    local: LocalSites,
    metrics: OwnMetrics | None = None,
    amend: Callable[[AdaptReport], AdaptReport] = lambda report: report,
) -> None:
    """`amend` adds what only a site across machines has to say."""
    config, session, models = local.config, local.session, local.scored()
    spec, counts, test = session.state.spec, session.test_counts, models[0][1]
    warnings = [
        *run_warnings(local),
        *_slice_warnings(spec),
        *stopping_warnings(session),
    ]
    predictions, noise = {"prediction": test.predictions(spec)}, 0.0
    by_site = SiteResults.of(spec, [rows for _, rows in models], local.dataset.ownership())
    if counts is None:
        own = zip(spec.clients, models, strict=True)
        predictions |= {f"prediction:{name}": rows.predictions(spec) for name, (_, rows) in own}
        findings = _findings_of_clients(local, models) | by_site.section(exact=True)
    else:
        noise, fit = float(np.sqrt(counts.variance or 0)), fit_section(spec, session.state.fitting)
        counted = CountedRows(
            spec.vocabulary, counts.values["confusion"], local.score_counts(), noise
        )
        if local.judges_own_rows:
            counted = counted.with_people(spec, test)
        findings = _findings(local, counted, fit)
        findings |= attribute_section(counted, attributes_of(local.dataset.schema))
        everyone = counted.confusion[0].sum(-1)
        findings |= by_site.section(exact=not config.noise_test_counts, everyone=everyone)
    if spec.rule:
        StoredFit(session.state.fitting, test, by_site.owners, list(warnings)).write(folder.path)
    further = metrics.section(models, warnings) if metrics else {}
    further["test_count_noise"] = noise or None
    further["training"] = training_section(local)
    further |= learning_section(session, shows_test_rows=local.judges_own_rows)
    if local.judges_own_rows and not session.ledgers:  # exact counts of training rows
        further["training_mix"] = training_mix(local.dataset)
    made = provenance_of(local, findings, [_OWN_METRICS] * bool(metrics))
    if local.dataset.schema and not folder.schema.exists():  # a rebuild's folder; the card reads it
        write_atomically(folder.schema, local.dataset.schema.to_toml())
    write_arrays(folder.model, local.model_arrays(), spec)
    write_predictions(folder, spec, test, predictions)
    write_atomically(folder.scores, by_site.scores_csv())
    if session.curves:
        write_atomically(folder.curves, curves_csv(session.curves))
    write_report(folder, amend(report_of(made, spec, findings, warnings, **further)), config)


def run_warnings(local: LocalSites) -> list[str]:
    config, session = local.config, local.session
    return [
        *local.dataset.notices.warnings,
        *[_POOLED] * config.pools_rows,
        *privacy_warnings(session.ledgers, session.forfeited),
        *encryption_warnings(config),
    ]


def training_section(local: LocalSites) -> Section:
    config, session = local.config, local.session
    return config.model_dump(include=_REPORTED_SETTINGS) | {
        "schedule": "summed-step" if config.local_steps == 1 else "local-training",
        "pretrained_revision": local.learner.revision,
        "device": local.learner.trainer.device.type,
        "forfeited_rounds": list(session.forfeited),
    }


def write_predictions(
    folder: RunFolder, spec: ModelSpec, test: Scored, predictions: dict[str, np.ndarray]
) -> None:
    classes, names = np.array(spec.classes), np.array(spec.groups)
    columns = [classes[test.labels], names[test.groups], *map(classes.take, predictions.values())]
    rows = zip(*(column.tolist() for column in columns), strict=True)
    write_atomically(folder.predictions, to_csv(["label", "group", *predictions], rows))


def write_report(folder: RunFolder, report: AdaptReport, config: TrainConfig) -> None:
    content = report.content() | {"card": card_of(folder, config.purpose)}
    write_atomically(folder.page, run_page(content, config.to_toml()))
    write_atomically(folder.report, to_json(content))


def provenance_of(local: LocalSites, findings: Section, also_not_covered: list[str]) -> Provenance:
    config, dataset, session = local.config, local.dataset, local.session
    clipper, site_rows = local.learner.trainer.clipper, local.site_rows
    privacy = privacy_section(
        session.ledgers,
        [*dataset.notices.not_covered, *also_not_covered],
        clipper.name if clipper else None,
        bool(config.noise_test_counts),
        unit_of(dataset),
        has_stopped=session.has_stopped,
    )
    if privacy:
        privacy = with_noise_stated(privacy, session.ledgers, site_rows.values())
        privacy = with_other_runs(privacy, local.folder, lifetime_of(config, dataset))
    people: Section = {}
    if dataset.by_person:
        people = {"counted": "people" if privacy else "rows"}
        people["person"] = dataset.schema.person if dataset.schema else None
        # Unless the test rows are all here and exact, one of each person was counted.
        counted = sum(group["rows"] for group in findings["groups"])
        people["test_people"] = local.test.size(private=True) if local.judges_own_rows else counted
    return Provenance(
        method=config.method,
        privacy=privacy,
        encryption=encryption_section(config, session.meter, session.attendance.sent.keys),
        data=DataReport(
            name=dataset.name,
            target=dataset.schema.target if dataset.schema else None,
            sensitive=list(dataset.schema.sensitive) if dataset.schema else [],
            training_rows=sum(site_rows.values()),
            test_rows=sum(group["rows"] for group in findings["groups"]),
            rows_left_out=dataset.rows_left_out,
            clients=[{"name": name, "rows": rows} for name, rows in site_rows.items()],
            **people,
        ),
    )


def _findings(local: LocalSites, counts: CountedRows, fit: FitSection | None = None) -> Section:
    state, config = local.session.state, local.config
    spec, rows = state.spec, sum(state.site_rows.values())
    if spec.rule:
        small = fitter_of(spec, state.fitting).small_groups()
    elif spec.active_slices:
        small = _without_a_vote(spec)
    else:
        test = counts.confusion[0]
        small = small_groups_by_test_rows(test, spec.groups, rows, config.min_group_size)
    cause = _likely_cause_of_collapse(config, len(state.site_rows))
    return findings_of(spec, counts, fit, small_groups=small, collapse_cause=cause)


def _likely_cause_of_collapse(config: TrainConfig, sites: int) -> str:
    if config.select_share or config.min_recall:
        return "The cut-off that you asked for is the likely cause."
    if sites > 1 and config.is_federated and config.local_steps != 1:
        cause = "noise adds up" if config.dp_epsilon else "sites that differ drift apart"
        return f"The likely cause is local training, in which {cause}. Try --local-steps 1."
    if config.dp_epsilon:
        return "The likely cause is too much noise for these rows. Raise --dp-epsilon, or add rows."
    return "The inputs may say little about the target, or --lr and --rounds may not suit them."


def _findings_of_clients(local: LocalSites, models: Models) -> Section:
    """The mean over the clients' own models."""
    spec = local.session.state.spec
    found = [_findings(local, CountedRows.exact(*model)) for model in models]
    for scores in (one["scores"] for own in found for one in (own, *own["groups"])):
        scores.update(intervals=None, curve=[])  # neither has a mean
    for own in found:
        own.get("cell_sizes", {}).pop("people", None)  # nor do each model's cells
    warnings = {name: own.pop("warnings") for name, own in zip(spec.clients, found, strict=True)}
    everywhere = [
        w for w in warnings[spec.clients[0]] if all(w in own for own in warnings.values())
    ]
    return average(found) | {
        "clients": [
            {"name": name} | {key: own[key] for key in ("accuracy", "fairness", "intervals")}
            for name, own in zip(spec.clients, found, strict=True)
        ],
        "warnings": everywhere
        + [f"{name}: {w}" for name, own in warnings.items() for w in own if w not in everywhere],
    }


def _without_a_vote(spec: ModelSpec) -> list[str]:
    voting = spec.active_slices or range(len(spec.groups))
    return [name for group, name in enumerate(spec.groups) if group not in voting]


def _slice_warnings(spec: ModelSpec) -> list[str]:
    if not (absent := _without_a_vote(spec)):
        return []
    return [
        f"The groups {listing(absent)} have no training rows, fewer than --min-group-size, or too "
        "few to tell from the noise. DBFed leaves their slices out of its average, so it does not "
        "debias for them."
    ]
