"""The command, called in this process."""

import json

from typer.testing import CliRunner

from secure_dbfed.cli.main import app
from tests.samples import patients


def call(*arguments):
    terminal = {"COLUMNS": "80", "FORCE_COLOR": None}  # whatever window the tests run in
    return CliRunner(env=terminal).invoke(app, list(map(str, arguments)), catch_exceptions=False)


def succeeds(*arguments):
    result = call(*arguments)
    assert result.exit_code == 0, result.output
    return result


def document(*arguments):
    """All of standard output as one strict JSON document."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(succeeds(*arguments, "--json").stdout, parse_constant=refuse)


def refusal(*arguments, code=2):
    """The one message of a call that fails."""
    result = call(*arguments)
    assert (result.exit_code, result.stdout) == (code, ""), result.output
    (message,) = [line for line in result.stderr.splitlines() if "Training rounds" not in line]
    assert message.startswith("Error: ")
    return message


def training(folder, rows=None):
    """A quick train command, on a file that is written to `folder`."""
    (patients() if rows is None else rows).to_csv(folder / "rows.csv", index=False)
    columns = ["--target", "outcome", "--sensitive", "sex"]
    schedule = ["--rounds", 2, "--local-epochs", 1, "--batch-size", 32, "--lr", 0.03]
    return ["train", "--data", folder / "rows.csv", *columns, *schedule, "--clients", 2]


def words(text):
    """Without the terminal's wrapping and padding."""
    return " ".join(text.split())
