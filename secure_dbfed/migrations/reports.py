"""Earlier forms of report.json, and of the warnings that a run keeps until it writes one."""

from typing import Any

from secure_dbfed.notices import Code, Exact, Notice
from secure_dbfed.storage import Content

_DRAFTED_SCHEMA = "the schema: "  # how those releases listed it as not covered
_SEE_THE_REPORT = (
    "An earlier release warned about this run, in words that may show small cells. The warnings "
    "may be serious: read them in report.json, or with secure-dbfed report."
)


def _notices(warnings: list[str]) -> list[Content]:
    """Nothing says which words of a warning without a code are safe, so a page shows none."""
    return [
        Notice.of(Code.EARLIER_RELEASE, Exact(one, _SEE_THE_REPORT)).content() for one in warnings
    ]


def with_coded_warnings(content: Content) -> Content:
    return content | {"warnings": _notices(content["warnings"])}


def upgraded_report(report: Any) -> Any:
    """Of a run or a sweep. Fields have only ever been added, so all have the format version 1."""
    if not isinstance(report, dict) or "notices" in report:
        return report
    report = dict(report)
    if isinstance(warnings := report.get("warnings"), list):
        report["notices"] = _notices(list(map(str, warnings)))
    if isinstance(privacy := report.get("privacy"), dict):
        drafted = _DRAFTED_SCHEMA in str(privacy.get("not_covered"))
        report["privacy"] = privacy | {"schema_drafted": drafted}
    return report
