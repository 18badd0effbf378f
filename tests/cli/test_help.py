import re
import shlex

import pytest
from typer.main import get_command

from secure_dbfed.cli.help import EXAMPLES
from secure_dbfed.cli.main import app
from tests.cli.calling import succeeds

COMMANDS = get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_eighty_columns_with_whole_names_and_an_example_that_parses(name):
    shown, command = succeeds(name, "--help").stdout, COMMANDS[name]
    assert max(map(len, shown.splitlines())) <= 80
    assert not re.search(r"<\w+(\[\w+\])?>|…", shown)
    listed = (one for one in command.params if not one.hidden)
    options = [word for one in listed for word in one.opts if word.startswith("--")]
    assert set(options) <= set(re.findall(r"--[\w-]+", shown))
    example = shown.partition("Example:\n")[2].partition("\n\n")[0].replace("\\\n", "")
    assert shlex.split(example) == ["secure-dbfed", name, *EXAMPLES[name].split()]
    command.make_context(name, EXAMPLES[name].split())
