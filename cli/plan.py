"""`secure-dbfed plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import show, tell
from secure_dbfed.config.groups import DecisionSettings, names_in
from secure_dbfed.errors import InputError

_SETTINGS = (
    *("schema", "person", "dp_epsilon", "dp_delta", "encrypt", "noise", "colluding_sites"),
    *("budget", "lifetime_epsilon", "method", "model", "fair", "max_gap"),
    *names_in(DecisionSettings),
)


@options.with_settings(_SETTINGS, repeating={"dp_epsilon"})
def plan(
    rows: Annotated[
        list[int], typer.Option(metavar="N", help="A site's rows, or its people if named; repeats.")
    ],
    test_rows: Annotated[
        int | None, typer.Option(metavar="N", help="Those of a --test file, if there will be one.")
    ] = None,
    share: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN:VALUE=SHARE", help="Expected of a group or class; repeats."),
    ] = None,
    rows_per_person: Annotated[
        float | None, typer.Option(metavar="MEAN", help="On average. Default: any from 1 to 5.")
    ] = None,
    config: options.Config = None,
    out: Annotated[Path | None, typer.Option(help="A new folder. Default: under runs/.")] = None,
    as_json: options.Json = False,
    **given: Any,
) -> None:
    """Show what each ε would cost and buy, without reading data. Default: ε of 1, 3 and 8."""
    from secure_dbfed.config.stated import settings_of
    from secure_dbfed.store.folder import fresh_path

    settings, shares = settings_of(config) | options.stated(given), _shares(share or [])

    from secure_dbfed.planning import running
    from secure_dbfed.planning.page import describe_plan

    out = out or fresh_path("plan")
    found = running.plan(
        settings,
        rows=rows,
        test_rows=test_rows,
        shares=shares,
        rows_per_person=rows_per_person,
        out=out,
        progress=True,
    )
    show(found, as_json, describe_plan)
    tell(f"Open {out / 'report.html'}")


def _shares(texts: list[str]) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {}
    for text in texts:
        named, _, share = text.rpartition("=")
        column, _, value = (part.strip() for part in named.partition(":"))
        try:
            number = float(share.strip().removesuffix("%")) / (100 if "%" in share else 1)
        except ValueError:
            value = ""
        if not value:
            raise InputError(f"--share {text} is not understood. Write it as sex:Female=0.3.")
        found.setdefault(column, {})[value] = number
    return found
