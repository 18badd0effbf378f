"""What `describe` leaves: the schema with blanks to fill in, and the report."""

from secure_dbfed.notices import gravest_first
from secure_dbfed.report.description import description_files
from secure_dbfed.results.encryption import encryption_section, encryption_warnings
from secure_dbfed.results.one_site import add_federation
from secure_dbfed.results.outcome import Outcome
from secure_dbfed.results.privacy import privacy_section, privacy_warnings
from secure_dbfed.results.site_checks import check_notices, site_checks, unchecked_sites
from secure_dbfed.stages.cohort import DescribingCohort
from secure_dbfed.storage import write_atomically
from secure_dbfed.store.description import DescriptionReport
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.report import DataReport, SiteRows


def write_description(folder: RunFolder, outcome: Outcome) -> None:
    config, dataset, schema = outcome.config, outcome.dataset, outcome.dataset.agreed
    assert schema is not None
    privacy = privacy_section(outcome, ())
    data = DataReport(
        name=dataset.name,
        target=schema.target,
        sensitive=list(schema.sensitive),
        training_rows=sum(outcome.site_rows.values()),
        test_rows=None,
        rows_left_out=None if privacy or outcome.site else dataset.rows_left_out,
        clients=[SiteRows(name=name, rows=rows) for name, rows in outcome.site_rows.items()],
        counted="people" if privacy and dataset.by_person else "rows",
        person=schema.person,
    )
    checks = site_checks(outcome.state, dataset.schema, outcome.site_rows, (), has_trained=False)
    found = [*privacy_warnings(outcome.ledgers, ()), *encryption_warnings(config)]
    notices = gravest_first([*check_notices(checks), *dataset.notices.warnings, *found])
    report = DescriptionReport(
        format_version=1,
        job="describe",
        data=data,
        cohort=outcome.result_of(DescribingCohort),
        site_checks=checks,
        sites_compared=bool(config.site_checks),
        sites_unchecked=unchecked_sites(outcome),
        privacy=privacy,
        encryption=encryption_section(config, outcome.meter, outcome.keys),
        warnings=list(map(str, notices)),
        notices=notices,
    )
    add_federation(report, outcome)
    for name, text in description_files(schema, report.content()).items():
        write_atomically(folder.path / name, text)
