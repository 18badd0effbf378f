"""The manual's commands run as printed. tests/test_packaging.py covers the `pip install`."""

import inspect
import re
import subprocess
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest

import secure_dbfed
from secure_dbfed.data.schema import Schema
from tests.manual import NUMBER, README, ROOT, blocks, command, follow, manual
from tests.samples import patients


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
