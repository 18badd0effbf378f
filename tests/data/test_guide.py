import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from secure_dbfed.cli.main import app
from tests.samples import patients

GUIDE = Path(__file__).parents[2] / "docs" / "own-data.md"


@pytest.mark.slow
def test_the_guides_examples_run_as_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["north", "south", "new", "later"]):
        patients(60, seed).to_csv(f"{name}.csv", index_label="patient_id")
    blocks = re.findall(r"```(\w+)\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL)
    for language, text in blocks:
        if language == "toml":
            Path("schema.toml").write_text(text)
        elif language == "python":
            exec(text, {})
        else:
            for line in text.splitlines():
                result = CliRunner().invoke(app, shlex.split(line)[1:])
                assert result.exit_code == 0, (line, result.output)
    assert len(Path("predictions.csv").read_text().splitlines()) == 61
