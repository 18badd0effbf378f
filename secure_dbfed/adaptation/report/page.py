"""The report.html of `adapt`."""

from base64 import b64encode

from secure_dbfed.adaptation.report import words
from secure_dbfed.report.html import render
from secure_dbfed.report.shareable import shareable
from secure_dbfed.report.verdict import of_audit
from secure_dbfed.report.wording import Report

# In the PNG's description. An older plot lacks it, and has a dot for each record.
MEANS = "Each dot is the mean of at least ten records."


def adapt_page(report: Report, config: str, plot: bytes | None, audit: Report | None = None) -> str:
    """`config` is the text of config.toml, and `plot` the content of features.png."""
    report = shareable(report)
    return render(
        "adapt.html",
        report=report,
        config=config,
        words=words,
        verdicts=[*words.verdicts(report), *[of_audit(audit)] * bool(audit and audit["findings"])],
        plot=b64encode(plot).decode() if plot and MEANS.encode() in plot else None,
    )
