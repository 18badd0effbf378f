"""What a report says of the sites: their results, their mix, and who was there when."""

from collections.abc import Sequence

from secure_dbfed.errors import listing
from secure_dbfed.fairness.sections import Metrics
from secure_dbfed.parts import Figure, shown
from secure_dbfed.report.blocks import (
    COLOURS,
    Block,
    Blocks,
    Column,
    Folded,
    Heading,
    Note,
    PageOnly,
    Segment,
    StackedBars,
    Table,
    word_columns,
)
from secure_dbfed.report.wording import count_text, figure
from secure_dbfed.store.description import DescriptionReport
from secure_dbfed.store.report import Attendance, Presence, RunReport, SiteShares

MOST_LISTED, MOST_DRAWN = 10, 30
REST = "Other or hidden"

_GREY = "#c5ccd6"
_OWN_ROWS = (
    "Each site is judged on its own test rows. A figure is n/a where the rows are too few for it, "
    "or where their counts are kept private."
)
_NOISED = (
    " Each site's figures are noised, and may be off by up to 0.2, so a difference may be noise."
)
_COMPARED = (
    "The checks look for a reversed outcome, a column apart from all other sites' or outside its "
    "range, an empty column, a repeated row and a site that dwarfs the others. Only gross faults "
    "show, and not in a column that few rows fill."
)
_HIDDEN = {"outcome": "a reversed outcome", "values": "a column in another unit"}
_RANDOM_ROWS = (
    "The sites' test rows are only random shares of all test rows, so differences between sites "
    "are chance."
)


def by_site(report: RunReport) -> Blocks:
    if not any(site.test_rows or site.accuracy for site in report.sites or ()):
        return
    rows = [
        [
            site.name,
            count_text(site.test_rows),
            *map(figure, (site.accuracy, site.auc)),
            *(_mix_text(own, report.withholds) for own in (site.classes, site.groups)),
        ]
        for site in report.sites or ()
    ]
    mixes = [Column(title, words=True, page_only=True) for title in ("Classes", "Groups")]
    table = Table(["Site", "Test rows", "Accuracy", "AUC", *mixes], rows, dense=True)
    own = bool(report.sites_own_test_rows)
    blocks: list[Block] = [
        Heading("By site"),
        Note((_OWN_ROWS if own else _RANDOM_ROWS) + _NOISED * report.withholds),
        Folded("The figures of each site", [table], own or len(rows) <= MOST_LISTED),
    ]
    yield from blocks if own else [PageOnly(blocks)]
    if mix := mix_of(report):
        yield PageOnly([Heading("Each site's mix of classes and groups", 3), mix])


def checks(report: RunReport | DescriptionReport, left_out: str | None = None) -> Blocks:
    """The terminal has the failed ones as warnings."""
    failed, were_compared = report.site_checks, report.sites_compared
    if failed is None:
        return
    blocks: list[Block] = [Heading("Site checks")]
    if failed:
        rows = [[c.site, c.check, c.finding + " This was accepted." * c.accepted] for c in failed]
        blocks.append(Table(word_columns("Site", "Check", "Finding"), rows))
    note = _COMPARED if were_compared else "The sites' columns and outcomes were not compared."
    if were_compared and left_out:
        note = f"{note} The site {left_out!r} did not train, and was not checked."
    verdicts = [
        f"At {listing(sites)}, there is too little to compare to rule out {_HIDDEN[check]}."
        for check, sites in report.sites_unchecked.items()
    ]
    if verdicts:
        verdicts.append("Have those sites check their files by hand.")
    elif were_compared and not failed:
        verdicts.append("No check failed.")
    yield PageOnly([*blocks, Note(" ".join([*verdicts, note]))])


def _mix_text(shares: Metrics, noised: bool) -> str:
    known = [f"{name} {share:.0%}" for name, share in shares.items() if isinstance(share, float)]
    rest = ["others hidden" if known else "hidden"] * (len(known) < len(shares) and not noised)
    return ", ".join([*known, *rest]) or "n/a"


def mix_of(report: RunReport) -> StackedBars | None:
    """Of the training rows. Under DP they are not counted, and a site's own test rows stand in."""
    sites: list[tuple[SiteShares, Figure]] = [(one, one.rows) for one in report.training_mix or ()]
    kind = "training"
    if not sites and report.sites_own_test_rows:
        sites, kind = [(one, one.test_rows) for one in report.sites or ()], "test"
    known = [
        (site, rows) for site, rows in sites if rows and any(map(shown, site.classes.values()))
    ]
    if len(known) < 2:
        return None
    largest = sorted(range(len(known)), key=lambda place: -(shown(known[place][1]) or 0))
    drawn = [known[place] for place in sorted(largest[:MOST_DRAWN])]
    caption = f"The mix of each site's {kind} rows, with their number in brackets."
    caption += " All are noised." * report.withholds
    if hidden := len(sites) - len(known):
        caption += f" {hidden} site(s) are left out, since they have too few rows."
    if len(drawn) < len(known):
        caption += f" Only the largest {len(drawn)} of {len(known)} sites are drawn."
    panels = {
        "Classes": _segments([site.classes for site, _ in drawn]),
        "Groups": _segments([site.groups for site, _ in drawn]),
    }
    return StackedBars([f"{site.name} ({rows:,})" for site, rows in drawn], panels, caption)


def _segments(sites: list[Metrics]) -> list[Segment]:
    shares = {name: [shown(own.get(name)) or 0.0 for own in sites] for name in max(sites, key=len)}
    common = sorted(shares, key=lambda name: -sum(shares[name]))[: len(COLOURS)]
    names = [name for name in shares if name in common and any(shares[name])]
    parts = [Segment(name, COLOURS[place], shares[name]) for place, name in enumerate(names)]
    rest = [1 - sum(part.shares[site] for part in parts) for site in range(len(sites))]
    return [*parts, Segment(REST, _GREY, rest)] if max(rest) > 1e-6 else parts


def attendance(presence: Presence, sites: Sequence[str]) -> Table | None:
    """There is no table if every site was there throughout."""
    rows = [(rounds_text(span), span.sites) for span in presence.attendance]
    rows.append(("closing sums", presence.closing_sites or list(sites)))
    if all(set(there) >= set(sites) for _, there in rows):
        return None
    cells = [[when.capitalize(), ", ".join(there)] for when, there in rows]
    return Table(word_columns("When", "Sites"), cells)


def rounds_text(span: Attendance) -> str:
    first, last = span.first_round, span.last_round
    return f"round {first}" if first == last else f"rounds {first} to {last}"
