"""Blocks as a page: one file, with no script and no network use. Users' text stays text."""

from base64 import b64encode
from collections.abc import Iterable
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from secure_dbfed.notices import paragraphs
from secure_dbfed.report.blocks import COLOURS, Block
from secure_dbfed.report.terminal import plain

# Dashes tell lines apart on grey paper.
_DASHES = ("none", "7 3", "2 2", "9 3 2 3", "4 4", "1 3", "12 3")


def page(title: str, blocks: Iterable[Block]) -> str:
    return _template().render(title=title, blocks=list(blocks))


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: plain(value).plain if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "kind": lambda block: type(block).__name__,
        "base64": lambda content: b64encode(content).decode(),
        "paragraphs": lambda notices: paragraphs(notices, exact=False),
    }
    looks = list(zip(("#000", *COLOURS), _DASHES, strict=True))
    return environment.get_template("page.html", globals={"looks": looks})
