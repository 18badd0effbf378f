"""What only the report of a site across machines has to say."""

from collections.abc import Iterator

from secure_dbfed.errors import listing
from secure_dbfed.notices import Code, Notice
from secure_dbfed.report.sites import rounds_text
from secure_dbfed.results.outcome import OneSite, Outcome
from secure_dbfed.store.attendance import attendance_of
from secure_dbfed.store.description import DescriptionReport
from secure_dbfed.store.report import Attendance, Federation, PrivacyReport, Report


def add_federation(report: Report | DescriptionReport, outcome: Outcome) -> None:
    if (site := outcome.site) is None:
        return
    sites = [*outcome.site_rows]
    if privacy := report.privacy:
        # This site's own entry is from its ledger, whatever the coordinator says.
        known = {one.name: one for one in (*site.spending, *privacy.clients)}
        privacy.clients = [known[name] for name in sites]
        privacy.epsilon = max(one.epsilon or 0 for one in privacy.clients)
        privacy.epsilon_at_two_sites = _at_two_sites(privacy)
    report.federation = Federation(
        run=site.run,
        site=site.name,
        lifetime=outcome.lifetime and outcome.lifetime.balance(),
        own_test_rows=_own_test_rows(outcome, site),
        attendance=_attendance(outcome, site),
        closing_sites=[*outcome.state.site_rows],
    )


def _at_two_sites(privacy: PrivacyReport) -> float:
    from secure_dbfed.core.two_sites import at_two_sites  # slow to import

    parts = (releases for site in privacy.clients for releases in site.parts.values())
    return at_two_sites(parts, privacy.delta - 2 * privacy.extra_delta) + 2 * privacy.extra_epsilon


def _own_test_rows(outcome: Outcome, site: OneSite) -> int | None:
    if not (outcome.evaluated and outcome.evaluated.noise):
        return len(outcome.dataset.test)
    own = outcome.evaluated.by_site.get(site.name)
    return own.totals[0].rows if own else None


def _attendance(outcome: Outcome, site: OneSite) -> list[Attendance]:
    sites, rounds = [*outcome.site_rows], outcome.trained.rounds
    spans = attendance_of(sites, rounds, outcome.forfeited, site.absences)
    return [Attendance.model_validate(span) for span in spans]


def attendance_notices(outcome: Outcome) -> Iterator[Notice]:
    if outcome.site is None:
        return
    sites, spans = [*outcome.site_rows], _attendance(outcome, outcome.site)
    for site in sites:
        if missed := [rounds_text(span) for span in spans if site not in span.sites]:
            yield Notice.of(
                Code.SITE_WAS_ABSENT,
                f"The site {site!r} was absent from {' and '.join(missed)}, so the model has "
                "learnt less from its rows.",
            )
    if left := [site for site in sites if site not in outcome.state.site_rows]:
        yield Notice.of(
            Code.ENDED_WITHOUT_SITES,
            f"The run ended without {listing(left)}. The calibration, any fairness rule and every "
            "test figure rest on the other sites' rows alone, and may not hold there.",
        )
