"""The entry point. Nothing here or in a command's file imports torch before the command runs."""

import atexit
import gc
import io
import sys
from collections.abc import Callable

import typer

from secure_dbfed.cli import (
    adapt,
    attack,
    describe,
    evaluate,
    export,
    join,
    keygen,
    personalize,
    plan,
    predict,
    provision,
    report,
    roster,
    schema,
    serve,
    sweep,
    train,
)
from secure_dbfed.cli.help import WholeSentencesGroup
from secure_dbfed.cli.options import PretrainedCommand
from secure_dbfed.cli.output import handling_failures

app = typer.Typer(
    help="Train one classifier across sites, and show that it is fair and private. "
    "Start with: secure-dbfed train --dp-epsilon 8",
    no_args_is_help=True,
    cls=WholeSentencesGroup,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they would print local variables, which hold data
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: list[Callable[..., None]] = [
    train.train,
    plan.plan,
    predict.predict,
    evaluate.evaluate,
    export.export,
    personalize.personalize,
    report.report,
    sweep.sweep,
    adapt.adapt,
    schema.schema,
    describe.describe,
    attack.attack,
    keygen.keygen,
    roster.roster,
    provision.provision,
    serve.serve,
    join.join,
]
for command in _COMMANDS:
    app.command(cls=PretrainedCommand)(handling_failures(command))


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"secure-dbfed {version('secure-dbfed')}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a legacy code page has no ε
        sys.stdout.reconfigure(errors="backslashreplace")
    # PyTorch brings so many lasting objects that searching them for garbage takes a second.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    app(prog_name="secure-dbfed")
