"""Options that several commands share. None means that an option was not given."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from secure_dbfed.errors import InputError


def described(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=text, rich_help_panel=panel, show_default=False, metavar=metavar
    )


Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A folder that train or adapt wrote.")]
Client = Annotated[str | None, typer.Option(help="Whose model to use, in a local run.")]
Device = Annotated[
    Literal["auto", "cpu", "cuda"] | None, typer.Option(help="Default: a GPU if there is one.")
]

Target = Annotated[str | None, described("Columns", "The column to predict.", metavar="COLUMN")]
Sensitive = Annotated[
    list[str] | None,
    described(
        "Columns", "The groups to compare; repeat to cross. Never an input.", metavar="COLUMN"
    ),
]
Drop = Annotated[list[str] | None, described("Columns", "Leave out; repeats.", metavar="COLUMN")]
Bins = Annotated[
    list[str] | None,
    described(
        "Columns",
        "Cut a numeric target or group: age=30,50 gives <=30, >30 to 50 and >50.",
        metavar="COLUMN=CUTS",
    ),
]
PositiveLabel = Annotated[
    str | None, described("Columns", "The favourable class. Default: the last in sorted order.")
]
Columns = Annotated[
    str | None, described("Reading", "Names for a file without a header.", metavar="A,B,C")
]
Missing = Annotated[
    list[str] | None, described("Reading", "Text that means unknown, beside ? and NA; repeats.")
]
Encoding = Annotated[str | None, described("Reading", "Of a text file. Default: UTF-8.")]
Decimal = Annotated[
    Literal[".", ","] | None, described("Reading", "The decimal mark, where a file is ambiguous.")
]
Sheet = Annotated[str | None, described("Reading", "Which sheet of a workbook.")]


def stated(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, as settings of a config."""
    settings = {name: value for name, value in options.items() if value is not None}
    if "columns" in settings:
        settings["columns"] = [name.strip() for name in settings["columns"].split(",")]
    if "bins" in settings:
        settings["bins"] = dict(map(_cuts, settings["bins"]))
    return settings


def _cuts(text: str) -> tuple[str, list[float]]:
    name, _, cuts = text.rpartition("=")
    parts = [part.strip() for part in cuts.split(",")]
    try:
        if name and not any(
            len(part) == 3 and part[0] == "0" and part.isdecimal() for part in parts
        ):
            return name, [float(part) for part in parts]
    except ValueError:
        pass
    raise InputError(
        f"--bins {text} is not understood. Write it as age=30,50, with no thousands separator."
    )
