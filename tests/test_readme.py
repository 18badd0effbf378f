"""The README's commands run as printed. tests/test_packaging.py covers its `pip install`."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from secure_dbfed.config.settings import TrainConfig, settings_of
from secure_dbfed.data.schema import Schema
from secure_dbfed.deploy.policy import Policy
from secure_dbfed.deploy.record import offer_of
from tests.cli.calling import succeeds, words
from tests.samples import patients

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
NUMBER = r"\d+\.\d+"


def blocks(language, text=README):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.slow
def test_every_command_runs_and_the_first_prints_what_is_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["north", "south", "new"]):
        patients(200, seed).to_csv(f"{name}.csv", index=False)
    install, *commands = (line for block in blocks("sh") for line in block.splitlines())
    assert install == "pip install ." and all(c.startswith("secure-dbfed ") for c in commands)
    printed, *_ = [words(succeeds(*shlex.split(line)[1:]).stdout) for line in commands]
    assert len(Path("predictions.csv").read_text().splitlines()) == 201

    (shown,) = blocks("text")
    for line in set(map(words, shown.splitlines())) - {"", "..."}:
        pattern = f"({NUMBER})".join(map(re.escape, re.split(NUMBER, line)))
        assert (found := re.search(pattern, printed)), line
        expected = list(map(float, re.findall(NUMBER, line)))
        margin = 0.01 if line.startswith("Accuracy") else 0.12
        assert list(map(float, found.groups())) == pytest.approx(expected, abs=margin)


@pytest.mark.parametrize("target", sorted(set(re.findall(r"`make (\w+)`", README))))
def test_each_make_target_ends_in_its_command(target):
    planned = subprocess.check_output(["make", "--dry-run", "-s", target], cwd=ROOT, text=True)
    expected = {"demo": blocks("sh")[0].splitlines()[1], "test": 'pytest -m "not slow"'}
    assert planned.splitlines()[-1] == f".venv/bin/{expected[target]}"


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, link)


def test_the_files_of_the_deployment_guide_fit_together(tmp_path):
    for text in blocks("toml", (ROOT / "docs/deployment.md").read_text(encoding="utf-8")):
        (tmp_path / text.split()[1]).write_text(text)
    offer = offer_of(settings_of(tmp_path / "config.toml"), ["north", "south", "west"], ())
    Policy.read(tmp_path / "policy.toml").check(TrainConfig(**offer.settings), len(offer.sites))
    assert offer.agreed_schema == Schema.read(tmp_path / "schema.toml")
    assert offer.agreed_schema.names == list(patients())
