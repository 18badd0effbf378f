"""report.html: one file, with no script and no network use, in which users' text stays text."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from secure_dbfed.notices import paragraphs
from secure_dbfed.report import card, curves, learning, scores, verdict, wording
from secure_dbfed.report.attendance import attendance_table
from secure_dbfed.report.audit.findings import overview
from secure_dbfed.report.mix import mix_of
from secure_dbfed.report.shareable import shareable
from secure_dbfed.report.terminal import plain
from secure_dbfed.report.wording import Report


def run_page(report: Report, config: str, audit: Report | None = None) -> str:
    """`config` is the text of config.toml, and `audit` the content of audit.json."""
    report = shareable(report)
    verdicts = verdict.of_run(report, audit)
    return render("run.html", report=report, config=config, audit=audit, verdicts=verdicts)


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: plain(value).plain if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals |= {"wording": wording, "verdict": verdict, "overview": overview}
    environment.globals |= {"scores": scores, "curves": curves, "about": card}
    environment.globals |= {"attendance_table": attendance_table}
    environment.globals |= {"learning": learning, "mix_of": mix_of}
    environment.filters |= {
        "ranked": lambda notices: paragraphs(notices, exact=False),
        "figure": wording.figure,
        "epsilon": wording.epsilon_text,
        "delta": wording.delta_text,
        "thousands": "{:,}".format,
    }
    return environment
