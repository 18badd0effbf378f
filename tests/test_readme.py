"""The manual's commands run as printed. tests/test_packaging.py covers the `pip install`."""

import inspect
import re
import shlex
import subprocess
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest

import secure_dbfed
from secure_dbfed.config.settings import TrainConfig, settings_of
from secure_dbfed.data.schema import Schema
from secure_dbfed.deploy.policy import Policy
from secure_dbfed.deploy.record import offer_of
from tests.cli.calling import succeeds, words
from tests.samples import patients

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


@pytest.mark.slow
def test_the_readmes_command_gives_the_figures_in_its_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    install, train = (line for block in blocks("sh") for line in block.splitlines())
    assert install == "pip install ."
    command(train)
    (page,) = Path("runs").glob("*/report.html")
    report = secure_dbfed.load(page.parent).report
    accuracy, gap = re.search(rf"DBFed, ε = 8 \| ({NUMBER}) \| ({NUMBER})", README).groups()
    assert report["accuracy"] == pytest.approx(float(accuracy), abs=0.01)
    assert report["fairness"]["demographic_parity_gap"] == pytest.approx(float(gap), abs=0.06)


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The folder that the tutorial leaves behind, and its variables."""
    with chdir(folder := tmp_path_factory.mktemp("tutorial")):
        return folder, follow(manual("tutorial.md"))


@pytest.mark.slow
def test_the_tutorial_ends_with_a_private_and_fairer_model_in_onnxruntime(tutorial):
    folder, names = tutorial
    draft, edited = (Schema.read(folder / name) for name in ("draft.toml", "schema.toml"))
    assert not draft.public and edited.public and draft.names == edited.names

    plain, fair = (secure_dbfed.load(folder / "runs" / run).report for run in ("private", "fair"))
    assert all(2.8 < report["privacy"]["epsilon"] <= 3 for report in (plain, fair))
    assert fair["fair_target"]["gap"] < 0.1 < plain["fairness"]["demographic_parity_gap"]
    assert (folder / "runs/fair.private/audit.html").exists()

    predicted = pd.read_csv(folder / "predictions.csv")
    assert list(names["labels"]) == list(predicted["prediction"])
    assert names["scores"][:, 1] == pytest.approx(predicted["score:>50K"].to_numpy(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["python-api.md", "using-a-model.md"])
def test_pages_that_build_on_the_tutorial_run(tutorial, page):
    with chdir(tutorial[0]):
        follow(manual(page))


@pytest.mark.slow
def test_the_commands_for_own_tables_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["north", "south"]):
        rows = patients(300, seed)
        rows.set_index(rows.index + 1000 * seed).to_csv(f"{name}.csv", index_label="patient_id")
    follow(manual("own-data.md"))
    assert Path("runs/first/report.json").exists() and Path("schema.toml").exists()


@pytest.mark.parametrize(
    "page",
    [
        "```sh\nsecure-dbfed train --no-such-option\n```",
        "```sh\nsecure-dbfed --help\nsecure-dbfed predict absent --data new.csv\n```",
        "```sh\nsecure-dbfed --help\n```\n```text\nAccuracy 0.9\n```",
        "```bash\nsecure-dbfed --help\n```",
    ],
)
def test_a_broken_page_is_noticed(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AssertionError):
        follow(page)


@pytest.mark.parametrize("name", secure_dbfed.__all__)
def test_the_api_page_has_each_public_name_with_its_parameters(name):
    page, thing = manual("python-api.md"), getattr(secure_dbfed, name)
    if inspect.isfunction(thing):
        (listed,) = re.findall(rf"`{name}\((.*?)\)`", page)
        assert listed.replace("*, ", "").split(", ") == list(inspect.signature(thing).parameters)
    else:
        assert f"`{name}`" in page


@pytest.mark.parametrize("target", sorted(set(re.findall(r"`make (\w+)`", README))))
def test_each_make_target_ends_in_its_command(target):
    planned = subprocess.check_output(["make", "--dry-run", "-s", target], cwd=ROOT, text=True)
    expected = {"demo": blocks("sh")[0].splitlines()[1], "test": 'pytest -m "not slow"'}
    assert f".venv/bin/{expected[target]}" in planned.splitlines()[-1]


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
