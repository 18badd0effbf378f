"""What only the report of a site across machines has to say."""

from secure_dbfed.report.attendance import attendance_warnings
from secure_dbfed.results.outcome import Outcome
from secure_dbfed.store.attendance import attendance_of
from secure_dbfed.store.report import AdaptReport

_CRAFTED_WEIGHTS = "rounding errors, if another party crafts the model's weights to magnify them"


def with_federation(report: AdaptReport, outcome: Outcome) -> AdaptReport:
    if (site := outcome.site) is None:
        return report
    sites = [*outcome.site_rows]
    if privacy := report.privacy:
        # This site's own entry is from its ledger, whatever the coordinator says.
        known = {one.name: one for one in (*site.spending, *privacy.clients)}
        clients = [known[name] for name in sites]
        epsilon = max(one.epsilon or 0 for one in clients)
        not_covered = [*privacy.not_covered, _CRAFTED_WEIGHTS]
        changed = {"epsilon": epsilon, "clients": clients, "not_covered": not_covered}
        privacy = privacy.model_copy(update=changed)
    rounds = outcome.trained.rounds
    federation = {
        "run": site.run,
        "site": site.name,
        "lifetime": outcome.lifetime.balance() if outcome.lifetime else None,
        "own_test_rows": len(outcome.dataset.test),
        "attendance": attendance_of(sites, rounds, outcome.forfeited, site.absences),
        "closing_sites": [*outcome.state.site_rows],
    }
    warnings = [*report.warnings, *attendance_warnings(federation, sites)]
    return report.model_copy(
        update={"privacy": privacy, "federation": federation, "warnings": warnings}
    )
