"""Sentences on which sites were in which rounds."""

from collections.abc import Sequence

from secure_dbfed.errors import listing
from secure_dbfed.report.wording import Report


def attendance_rows(federation: Report, sites: Sequence[str]) -> list[list[str]]:
    """Rounds and their sites. There are none if every site was there throughout."""
    entries = federation.get("attendance", [])
    rows = [(_rounds(entry), entry["sites"]) for entry in entries]
    rows.append(("Closing sums", federation.get("closing_sites", sites)))
    if all(len(there) == len(sites) for _, there in rows):
        return []
    return [[when.capitalize(), ", ".join(there)] for when, there in rows]


def attendance_table(report: Report) -> list[list[str]]:
    sites = [client["name"] for client in report["data"]["clients"]]
    return attendance_rows(report.get("federation") or {}, sites)


def attendance_warnings(federation: Report, sites: Sequence[str]) -> list[str]:
    warnings = []
    for site in sites:
        if missed := [_rounds(one) for one in federation["attendance"] if site not in one["sites"]]:
            warnings.append(
                f"The site {site!r} was absent from {' and '.join(missed)}, so the model has "
                "learnt less from its rows."
            )
    if left := [site for site in sites if site not in federation["closing_sites"]]:
        warnings.append(
            f"The run ended without {listing(left)}. The calibration, any fairness rule and every "
            "test figure rest on the other sites' rows alone, and may not hold there."
        )
    return warnings


def _rounds(entry: Report) -> str:
    first, last = entry["first_round"], entry["last_round"]
    return f"round {first}" if first == last else f"rounds {first} to {last}"
