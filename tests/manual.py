"""Reading the manual's pages, and doing what they say."""

import re
import shlex
from pathlib import Path

from tests.cli.calling import succeeds, words

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
NUMBER = r"\d+\.\d+"


def manual(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def blocks(language, text=README):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def command(line):
    program, *arguments = shlex.split(line)
    assert program == "secure-dbfed", line
    return words(succeeds(*arguments).stdout)


def follow(page):
    """Do in the working directory what a page says, and return its Python variables.

    A `toml` block is the schema. A `text` block is part of the last output, up to its figures.
    """
    names, printed = {}, ""
    for language, text in re.findall(r"```(\w*)\n(.*?)```", page, re.DOTALL):
        if language == "sh":
            *_, printed = map(command, text.splitlines())
        elif language == "python":
            exec(text, names)
        elif language == "toml":
            Path("schema.toml").replace("draft.toml")
            Path("schema.toml").write_text(text)
        else:
            assert language == "text"
            pattern = NUMBER.join(map(re.escape, re.split(NUMBER, words(text))))
            assert re.search(pattern, re.sub("─+ ", "", printed)), text
    return names
