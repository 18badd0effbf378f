"""Each command's --help: plain text that fits 80 columns, with its options in sections."""

import re
from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup

EXAMPLES = {
    "train": "--data north.csv --data south.csv --target outcome --sensitive sex --dp-epsilon 8",
    "plan": "--schema schema.toml --rows 2500 --rows 1800 --lifetime-epsilon 10",
    "describe": "--data north.csv --data south.csv --target outcome --sensitive sex --dp-epsilon 2",
    "predict": "runs/mine --data new.csv --out predictions.csv --scores",
    "evaluate": "runs/mine --data later.csv",
    "export": "runs/mine --out model.onnx",
    "personalize": "runs/mine",
    "report": "runs/mine runs/other",
    "sweep": "--method dbfed --dp-epsilon 1 --dp-epsilon 8 --max-gap 0.05",
    "adapt": "--source north.csv --target-domain new.csv --target outcome --sensitive sex",
    "schema": "north.csv --target outcome --sensitive sex",
    "attack": "runs/mine",
    "keygen": "--site north",
    "roster": "north.public south.public west.public --out roster.toml",
    "provision": "--host hub.example.org --site north --site south --site west",
    "serve": "--kit kits/coordinator --schema schema.toml --dp-epsilon 3 --encrypt --out trained",
    "join": "--kit north --data patients.csv --schema schema.toml --policy policy.toml "
    "--identity north.identity --roster roster.toml",
}
_PLACEHOLDERS = {"int": "N", "float": "NUMBER", "path": "PATH", "str": "TEXT"}
_WIDEST_NAME, _WIDTH = 26, 76


class PlainHelpCommand(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        with formatter.section("Example"):
            for line in _example(str(self.name)):
                formatter.write(f"  {line}\n")
        sections = defaultdict(list)
        for one in self.get_params(ctx):
            if record := one.get_help_record(ctx):
                kind = "Options" if one.param_type_name == "option" else "Arguments"
                names = re.sub(r"<(?:list\[)?(.*?)\]?>", _placeholder, record[0])
                names = names.split()[0] if kind == "Arguments" else names
                sections[getattr(one, "rich_help_panel", None) or kind].append((names, record[1]))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=_WIDEST_NAME)


def _placeholder(found: re.Match[str]) -> str:
    """In place of a Python type. A list of choices stays as it is."""
    return _PLACEHOLDERS.get(found[1].lower(), found[1])


class WholeSentencesGroup(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            texts = {name: one.help or "" for name, one in self.commands.items()}
            formatter.write_dl([(name, text.split("\n\n")[0]) for name, text in texts.items()])


def _example(command: str) -> list[str]:
    """Broken only before an option, so that it can be pasted into a shell."""
    first, *options = f"secure-dbfed {command} {EXAMPLES[command]}".split(" --")
    lines = [first]
    for option in options:
        if len(lines[-1]) + len(option) + 5 > _WIDTH:
            lines[-1] += " \\"
            lines.append(" ")
        lines[-1] += f" --{option}"
    return lines
