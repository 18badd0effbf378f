"""audit.html: one file that loads nothing and runs nothing."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from secure_dbfed.attacks.updates import Display
from secure_dbfed.reporting import audit as words
from secure_dbfed.reporting import wording


def render_page(
    audit: Mapping[str, Any], displays: Sequence[Display], report: wording.Report
) -> str:
    source = files("secure_dbfed.attacks").joinpath("page.html.jinja").read_text(encoding="utf-8")
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    worst_first = sorted(displays, key=lambda d: (d.scenario == "as-trained", d.summed, d.round))
    return environment.from_string(source).render(
        audit=audit, displays=worst_first, run=wording.setting(report), words=words
    )
