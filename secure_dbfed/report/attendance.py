"""Sentences on which sites were in which rounds."""

from collections.abc import Sequence

from secure_dbfed.report.wording import Report


def attendance_rows(federation: Report, sites: Sequence[str]) -> list[list[str]]:
    """Rounds and their sites. There are none if every site was there throughout."""
    entries = federation.get("attendance", [])
    rows = [(rounds_text(entry), entry["sites"]) for entry in entries]
    rows.append(("Closing sums", federation.get("closing_sites", sites)))
    if all(len(there) == len(sites) for _, there in rows):
        return []
    return [[when.capitalize(), ", ".join(there)] for when, there in rows]


def attendance_table(report: Report) -> list[list[str]]:
    sites = [client["name"] for client in report["data"]["clients"]]
    return attendance_rows(report.get("federation") or {}, sites)


def rounds_text(entry: Report) -> str:
    first, last = entry["first_round"], entry["last_round"]
    return f"round {first}" if first == last else f"rounds {first} to {last}"
