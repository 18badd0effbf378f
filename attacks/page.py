"""The audit's pages. Each is one file that loads nothing and runs nothing."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from secure_dbfed.adaptation.report import words as adapt_words
from secure_dbfed.attacks.updates import Display
from secure_dbfed.report import wording
from secure_dbfed.report.audit import findings as words
from secure_dbfed.report.audit.summary import severity_text


def render_page(
    audit: Mapping[str, Any], report: wording.Report, displays: Sequence[Display] | None = None
) -> str:
    """Without `displays` it is the page to share: no record, and no figure for any group."""
    source = files("secure_dbfed.attacks").joinpath("page.html.jinja").read_text(encoding="utf-8")
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    worst_first = sorted(displays or (), key=lambda d: (d.scenario == "as-trained", d.summed))
    return environment.from_string(source).render(
        audit=audit,
        displays=worst_first,
        run=(adapt_words if adapt_words.is_adaptation(report) else wording).setting(report),
        words=words,
        severity_text=severity_text,
        is_private=displays is not None,
    )
