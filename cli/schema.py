"""`secure-dbfed schema`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.output import require_new, tell, warn, write_new
from secure_dbfed.config.groups import ColumnSettings, PersonSettings, ReadingSettings, names_in
from secure_dbfed.errors import InputError

_DELTA = 1e-7  # it cannot follow the number of rows, which is private


@options.with_settings(names_in(ColumnSettings, PersonSettings, ReadingSettings))
def schema(
    data: Annotated[list[Path], typer.Argument(metavar="PATH...", help="One table, or several.")],
    out: Annotated[
        Path | None, typer.Option(help="A new .toml file, or a folder for one. Default: print it.")
    ] = None,
    dp_epsilon: Annotated[
        float | None, typer.Option(help="Draft it with this ε, so that it may be shared.")
    ] = None,
    dp_delta: Annotated[float | None, typer.Option(help=f"Its δ. Default: {_DELTA:g}.")] = None,
    as_json: options.Json = False,
    **given: Any,
) -> None:
    """Draft a schema to review, and to share among sites."""
    if out:
        out = out / "schema.toml" if out.is_dir() or not out.suffix else out
        require_new(out)
    from secure_dbfed.config.reading import column_choices, read_options
    from secure_dbfed.config.settings import TrainConfig
    from secure_dbfed.data.examples import Notices
    from secure_dbfed.data.preparation import draft_schema
    from secure_dbfed.data.reading import read_table
    from secure_dbfed.data.roles import with_group_columns
    from secure_dbfed.report.terminal import plain
    from secure_dbfed.storage import to_json

    budget = {"dp_epsilon": dp_epsilon, "dp_delta": dp_delta}
    config, notices = TrainConfig(**options.stated(given | budget)), Notices()
    if dp_delta and not dp_epsilon:
        raise InputError("--dp-delta needs --dp-epsilon.")
    tables = [read_table(path, read_options(config, None)) for path in data]
    held = [name for name in config.sensitive if any(name in table for table in tables)]
    tables = [with_group_columns(table, held, notices) for table in tables]
    if dp_epsilon:
        from secure_dbfed.runs.shared_schema import draft_to_share

        delta = dp_delta or _DELTA
        draft = draft_to_share(tables, column_choices(config), dp_epsilon, delta, notices)
        cover = (
            f"This draft may be shared. It cost ε = {dp_epsilon:g} at δ = {delta:g}, which adds "
            "to the ε of any run or other draft on the same people."
        )
    else:
        draft = draft_schema(tables, column_choices(config), notices)
        cover = "This draft came from the rows, so it lies outside ε. Review it before sharing."
    if out:
        write_new(out, draft.to_toml())
    if as_json:
        sys.stdout.write(to_json(draft.model_dump(exclude_none=True)))
    elif not out:
        sys.stdout.write(plain(draft.to_toml()).plain)
    warn([*notices.private, *notices.warnings])
    tell(f"Wrote {out}. {cover}" if out else cover)
