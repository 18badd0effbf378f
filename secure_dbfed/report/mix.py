"""Each site's mix of classes and of groups, as the parts of stacked bars."""

from typing import NamedTuple

from secure_dbfed.report.curves import COLOURS
from secure_dbfed.report.wording import Report

MOST_SITES = 30
REST = "Other or hidden"

_GREY = "#c5ccd6"


class Part(NamedTuple):
    name: str
    colour: str
    shares: list[float]  # one for each site


class Mix(NamedTuple):
    caption: str
    sites: list[str]
    panels: dict[str, list[Part]]


def mix_of(report: Report) -> Mix | None:
    """Of the training rows. Under DP they are not counted, and a site's own test rows stand in."""
    sites, kind, size = report.get("training_mix"), "training", "rows"
    if not sites and report.get("sites_own_test_rows"):
        sites, kind, size = report.get("sites"), "test", "test_rows"
    known = [site for site in sites or () if any(map(_shown, site["classes"].values()))]
    if len(known) < 2:
        return None
    largest = sorted(known, key=lambda site: -_shown(site[size]))[:MOST_SITES]
    drawn = [site for site in known if site in largest]
    caption = f"The mix of each site's {kind} rows, with their number in brackets."
    if hidden := len(sites or ()) - len(known):
        caption += f" {hidden} site(s) are left out, since their mix would show small counts."
    if len(drawn) < len(known):
        caption += f" Only the largest {len(drawn)} of {len(known)} sites are drawn."
    return Mix(
        caption,
        [f"{site['name']} ({site[size]:,})" for site in drawn],
        {"Classes": _parts(drawn, "classes"), "Groups": _parts(drawn, "groups")},
    )


def _parts(sites: list[Report], field: str) -> list[Part]:
    shares = {name: [_shown(site[field][name]) for site in sites] for name in sites[0][field]}
    common = sorted(shares, key=lambda name: -sum(shares[name]))[: len(COLOURS) - 1]
    names = [name for name in shares if name in common and any(shares[name])]
    parts = [
        Part(name, colour, shares[name]) for name, colour in zip(names, COLOURS[1:], strict=False)
    ]
    rest = [1 - sum(part.shares[site] for part in parts) for site in range(len(sites))]
    return [*parts, Part(REST, _GREY, rest)] if max(rest) > 1e-6 else parts


def _shown(value: object) -> float:
    return value if isinstance(value, int | float) else 0.0
