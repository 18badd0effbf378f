"""How a run across machines ended, as far as its coordinator may know."""

from secure_dbfed.fairness.sections import Estimated
from secure_dbfed.parts import Part
from secure_dbfed.registry import ADAPT, title_of
from secure_dbfed.report.blocks import Blocks, Heading, Table, Text, headlines
from secure_dbfed.report.description import verdicts
from secure_dbfed.report.fairness import WITHHELD, uncertainty, unmeasured
from secure_dbfed.report.protection import noise_assumption
from secure_dbfed.report.sites import attendance
from secure_dbfed.report.wording import METRICS, USUAL, epsilon_text, figure
from secure_dbfed.store.description import DescriptionReport
from secure_dbfed.store.report import Presence, Section, SiteRows


class _Site(SiteRows):
    epsilon: float | None


class _Settings(Part):
    method: str
    job: str | None = None
    colluding_sites: int | None = None


class _Result(Presence):
    run: str
    settings: _Settings
    sites: list[_Site]
    forfeited_rounds: list[int]
    metrics: Estimated | None


def describe_federation(content: Section) -> Blocks:
    result = _Result.model_validate(content)
    settings, sites = result.settings, result.sites
    title = f"{(settings.job or '').title() or title_of(settings.method)} across {len(sites)} sites"
    yield Heading(f"{title}: run {result.run} is finished.", 1)
    rows = [
        [s.name, f"{s.rows:,}", "no privacy" if s.epsilon is None else epsilon_text(s.epsilon)]
        for s in sites
    ]
    yield Table(["Site", "Rows" if settings.job else "Training rows", "ε spent"], rows)
    if presence := attendance(result, [site.name for site in sites]):
        yield Text("A site that was not in the closing sums shows the most that it can have spent.")
        yield presence
    yield from map(Text, noise_assumption(settings.colluding_sites))
    if lost := result.forfeited_rounds:
        yield Text(f"Interrupted, with their budget spent: round(s) {', '.join(map(str, lost))}.")
    if report := content.get("report"):
        yield from headlines(verdicts(DescriptionReport.model_validate(report)))
    if settings.job == "describe":
        kept = "The sums were exact and encrypted, so only the sites have the cohort table."
        yield from [Text(kept)] * (not report)
        return
    yield Heading("Accuracy and fairness")
    if found := result.metrics:
        rows = [[METRICS[n].title, figure(found.metric(n)), uncertainty(found, n)] for n in USUAL]
        yield Table(["", "Model", "95% interval"], rows)
        yield from map(Text, [*unmeasured(found), *[WITHHELD] * found.withholds])
    elif settings.method == ADAPT:
        yield Text("Each site scores its own rows, so the coordinator knows no metric.")
    else:
        yield Text("The sums were encrypted, so the coordinator knows no metric.")
    yield Text(f"Each site has {'the model and ' * (not settings.job)}the full report.")
