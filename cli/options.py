"""Options that several commands share. None means that an option was not given."""

from collections.abc import Callable, Container, Iterable
from inspect import Parameter, signature
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer

from secure_dbfed.cli.help import PlainHelpCommand
from secure_dbfed.cli.output import warn
from secure_dbfed.config.groups import ADAPT_GROUPS, GROUPS
from secure_dbfed.config.settings import with_test_counts
from secure_dbfed.errors import InputError

Command = Callable[..., None]

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A folder that train or adapt wrote.")]
Client = Annotated[
    str | None,
    typer.Option(help="Whose model to use in a local run, or whose calibration after personalize."),
]
Accept = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN",
        help="Go on although this input is empty or out of range throughout; repeats, or 'all'.",
    ),
]
Config = Annotated[Path | None, typer.Option(help="A TOML file; options override it.")]
PrivateOut = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run's private folder, if it was moved.")
]
Device = Annotated[
    Literal["auto", "cpu", "cuda"] | None, typer.Option(help="Default: a GPU if there is one.")
]

READING = ("missing", "encoding", "decimal", "sheet", "header_rows", "footer_rows")

_USUAL_WEIGHTS = "imagenet"
# Settings that are typed in another form than a config holds them. `stated` converts them.
_TYPED_AS: dict[str, Any] = {
    "augment": list[str],
    "bins": list[str],
    "columns": str,
    "model": str,
    "monotone": list[str],
    "pretrained": str,
}


class PretrainedCommand(PlainHelpCommand):
    """Lets --pretrained stand alone or take a value, which typer cannot declare.

    In a sweep most options repeat, so it also warns of a repeated one whose last value would win.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        completed = [
            f"{word}={_USUAL_WEIGHTS}" if word == "--pretrained" and after.startswith("-") else word
            for word, after in pairwise([*args, "-"])
        ]
        given = self.make_parser(ctx).parse_args([*completed])[2] if self.name == "sweep" else []
        warn(
            f"A sweep does not vary {one.opts[0]}, so only the last of its values counts."
            for one in dict.fromkeys(given)
            if given.count(one) > 1 and not one.multiple
        )
        return super().parse_args(ctx, completed)


def described(panel: str, text: str | None, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=text, rich_help_panel=panel, show_default=False, metavar=metavar
    )


def with_settings(
    names: Iterable[str], repeating: Container[str] = ()
) -> Callable[[Command], Command]:
    """Give a command these settings as options. It receives them in its `**settings`.

    Those that are `repeating` come as lists.
    """
    wanted = set(names)

    def extend(command: Command) -> Command:
        own = signature(command)
        parameters = [p for p in own.parameters.values() if p.kind is not Parameter.VAR_KEYWORD]
        for group in (*ADAPT_GROUPS, *GROUPS):
            for name, field in group.model_fields.items():
                if (name := field.alias or name) in wanted and name not in own.parameters:
                    kind = _TYPED_AS.get(name) or _as_typed(field.annotation)
                    if name in repeating:  # typer repeats no choice, and the config checks those
                        kind = list[str if get_origin(kind) is Literal else kind]  # type: ignore[misc]
                    option = described(group.heading, field.description, metavar=field.title)
                    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
                    parameters.append(
                        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
                    )
        command.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return extend


def _as_typed(annotation: Any) -> Any:
    """Without None and validators, and with a tuple as an option that repeats."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        return _as_typed(arguments[0])
    return list[_as_typed(arguments[0])] if origin is tuple else annotation  # type: ignore[misc]


def stated(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, as settings of a config."""
    settings = {name: value for name, value in options.items() if value is not None}
    if "columns" in settings:
        settings["columns"] = [name.strip() for name in settings["columns"].split(",")]
    if "bins" in settings:
        settings["bins"] = dict(map(_cuts, settings["bins"]))
    if "monotone" in settings:
        settings["monotone"] = _directions(settings["monotone"])
    if settings.get("pretrained") == _USUAL_WEIGHTS:
        settings["pretrained"] = True
    return with_test_counts(settings)


def _directions(texts: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts:
        name, _, way = (part.strip() for part in text.rpartition("="))
        if not name or way.lower() not in ("up", "down"):
            raise InputError(
                f"--monotone {text} is not understood. Write it as income=up or dti=down."
            )
        if found.setdefault(name, way.lower()) != way.lower():
            raise InputError(f"--monotone holds {name!r} both up and down. Choose one.")
    return found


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
