"""What the validation of an existing model leaves: its report and its page."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from secure_dbfed.data.examples import Ownership
from secure_dbfed.errors import listing
from secure_dbfed.notices import Code, Notice
from secure_dbfed.report.run import run_page
from secure_dbfed.results.below_chance import below_chance
from secure_dbfed.results.by_attribute import add_attributes, attributes_of
from secure_dbfed.results.by_site import SiteResults, add_noised_sites
from secure_dbfed.results.encryption import encryption_warnings
from secure_dbfed.results.findings import CountedRows, findings_of, report_of
from secure_dbfed.results.one_site import add_federation
from secure_dbfed.results.outcome import Outcome
from secure_dbfed.results.privacy import privacy_warnings
from secure_dbfed.results.validation import add_drift, drift_notices
from secure_dbfed.results.writing import provenance_of
from secure_dbfed.storage import to_json, write_atomically
from secure_dbfed.store.fit import Scored
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.parcel import Parcel
from secure_dbfed.store.report import Card, RowsAre, RunReport, TestedOn


def write_validation(
    folder: RunFolder, outcome: Outcome, parcel: Parcel, rows_are: Mapping[str, RowsAre]
) -> None:
    spec, dataset, counts = outcome.state.spec, outcome.dataset, outcome.evaluated
    assert counts is not None and dataset.schema is not None
    counted = CountedRows.of(spec.vocabulary, counts)
    fit = (parcel.fit, list[Notice]()) if spec.rule else None
    findings = findings_of(spec, counted, fit, small_groups={*parcel.small_groups} & {*spec.groups})
    tested = TestedOn(kind="validation", rows_are=dict(rows_are), model_epsilon=parcel.epsilon)
    own = {site: one.inputs for site, one in counts.by_site.items() if len(outcome.site_rows) > 1}
    add_drift(tested, dataset.schema, parcel.profile, counts.inputs, own)
    here = _own_rows(outcome)
    notices = [
        *dataset.notices.warnings,
        *privacy_warnings(outcome.ledgers, ()),
        *encryption_warnings(outcome.config),
        *drift_notices(tested),
        *_unchecked(rows_are),
        *below_chance(spec, here.test, here.owners),
    ]
    of_training = "the rows that the model was trained on, from which its schema and drift follow"
    made = provenance_of(outcome, findings, [of_training])
    made.method, made.data.training_rows = parcel.method, parcel.training_rows
    made.data.rows_left_out = made.data.test_people = None
    report = report_of(RunReport, made, spec, findings, notices)
    report.test_count_noise, report.tested_on = counts.noise or None, tested
    report.card = Card(model_sha256=parcel.fingerprint)
    add_attributes(report, counted, attributes_of(dataset.schema))
    if not counts.noise:
        here.add_to(report, counts.confusion[0].sum(-1))
    elif outcome.site:
        add_noised_sites(report, counts, spec.vocabulary, here.owners)
    add_federation(report, outcome)
    content = report.content()
    write_atomically(folder.page, run_page(content, None))
    write_atomically(folder.report, to_json(content))


def _own_rows(outcome: Outcome) -> SiteResults:
    ((site, rows),), trainer = outcome.dataset.clients.items(), outcome.learner.trainer
    logits = torch.zeros(0, trainer.objective.outputs)
    if len(rows):
        logits = trainer.outputs(outcome.state.weights, rows.inputs)
    scored = Scored(logits, rows.labels, rows.groups, people=rows.people)
    owners = Ownership([site], np.zeros(len(rows), np.int64), known=True)
    return SiteResults(outcome.state.spec, scored, owners)


def _unchecked(rows_are: Mapping[str, RowsAre]) -> Iterator[Notice]:
    if sites := [site for site, kind in rows_are.items() if kind == "unchecked"]:
        yield Notice.of(
            Code.TESTED_ON_TRAINING_ROWS,
            f"The model was trained at {listing(sites)}, where nothing told which rows it has "
            "seen. If any are among these, the figures flatter it. With `join --validate RUN` and "
            "its own run folder, a site uses only the rows that it held out.",
        )
