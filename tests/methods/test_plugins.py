"""A method from another package goes wherever a built-in one does."""

import re
import shlex
import sys

import numpy as np
import pytest

import secure_dbfed
from secure_dbfed import InputError, Method, SideRelease
from tests.cli.calling import document, refusal, succeeds, training
from tests.deploy.parties import PRIVATE, SITES, attempt, offer_in, set_policy, write_sites
from tests.methods.plugin import FILES, GUIDE
from tests.methods.reference import assert_close, weights
from tests.runs.small_runs import on_file, train_until
from tests.samples import patients


def with_proxy(rows):
    """Men have the outcome far more often, and height gives their sex away."""
    table, generator = patients(rows), np.random.default_rng(0)
    table.loc[(table.sex == "Male") & (table.index % 2 == 0), "outcome"] = "yes"
    return table.assign(height=generator.normal(165 + 14 * (table.sex == "Male"), 5))


def releases(report):
    return {one["what"]: one["count"] for one in report["privacy"]["clients"][0]["releases"]}


def test_the_example_is_short_and_uses_public_names_only():
    assert len(FILES["balanced.py"].splitlines()) < 40
    (imported,) = re.findall(r"from secure_dbfed(.*) import", FILES["balanced.py"])
    assert imported == ""


def test_it_trains_under_privacy_and_encryption_and_does_its_job(tmp_path, installed_plugin):
    def report(method):
        private = ["--dp-epsilon", 8, "--encrypt", "--method", method, "--out", tmp_path / method]
        return document(*training(tmp_path, with_proxy(6000)), *private)

    def gap(report):
        return report["fairness"]["demographic_parity_gap"]

    balanced = report(installed_plugin)
    assert balanced["method"] == "balanced" and balanced["encryption"]["upload_bytes"]
    assert releases(balanced)["cell-counts"] == 1 and 7.8 < balanced["privacy"]["epsilon"] <= 8
    assert gap(balanced) < gap(report("fedavg")) - 0.04


def test_its_run_predicts_and_reports_without_it(tmp_path, plugin_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(plugin_folder)
        succeeds(*training(tmp_path), "--method", "balanced", "--out", tmp_path / "run")
    del sys.modules["balanced"]
    for command in ("predict", "evaluate"):
        succeeds(command, tmp_path / "run", "--data", tmp_path / "rows.csv")
    assert "balanced on rows.csv" in succeeds("report", tmp_path / "run").stdout
    assert "balanced" not in sys.modules
    assert not any(b"balanced:" in path.read_bytes() for path in (tmp_path / "run").glob("*.*"))
    assert "needs its package installed" in refusal(*training(tmp_path), "--method", "balanced")


def test_its_state_survives_an_interruption(tmp_path, installed_plugin):
    settings = on_file(tmp_path, method=installed_plugin)
    resumed = secure_dbfed.resume(train_until(3, settings, tmp_path / "stopped"))
    assert_close(weights(resumed), weights(secure_dbfed.train(settings, out=tmp_path / "whole")), 0)


def test_a_site_runs_it_only_if_its_policy_names_it(tmp_path, installed_plugin):
    sites = write_sites(tmp_path)
    offer = offer_in(sites, PRIVATE | {"method": installed_plugin, "encrypt": True})
    with pytest.raises(
        InputError, match=r"refused: The site's policy allows the methods .* not 'bal"
    ):
        attempt(sites).run(offer)
    assert "balanced" not in sys.modules and not list(sites.glob("run-*"))
    for site in SITES:
        set_policy(sites, site, methods=["balanced", "absent"], max_epsilon=8)
    assert attempt(sites).run(offer)["settings"]["method"] == "balanced"
    assert releases(secure_dbfed.load(sites / "run-west").report)["cell-counts"] == 1
    for method, cause in ("dbfed", "allows the methods"), ("absent", "has not installed"):
        other = offer.model_copy(update={"settings": PRIVATE | {"method": method}})
        with pytest.raises(InputError, match=cause):
            attempt(sites, out="other").run(other)


@pytest.mark.slow
def test_the_guides_commands_and_program_run(tmp_path, monkeypatch, installed_plugin):
    monkeypatch.chdir(tmp_path)
    train, sweep = (shlex.split(line) for line in re.findall(r"^secure-dbfed (.*)", GUIDE, re.M))
    assert document(*train)["accuracy"] > 0.78
    swept = document(*sweep)
    assert [run["method"] for run in swept["runs"]] == ["balanced", "fedavg"]
    assert all(run["encryption"] for run in swept["runs"]) and swept["privacy"]["epsilon"] > 8
    names = {}
    exec(re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)[-1], names)
    assert names["curve"][-1].items() > names["run"].report["metrics"].items()


@pytest.mark.parametrize("name", ["dbfed", "adapt", "../up", "Mine", ""])
def test_a_name_is_plain_and_never_a_built_in_one(register, name):
    with pytest.raises(InputError, match=r"built-in|lower-case"):
        secure_dbfed.register_method(name, Method)


@pytest.mark.parametrize(
    "declared",
    [
        [SideRelease("dp-sgd", 1, 0.1)],
        [SideRelease("test-counts", 1, 0.1)],
        [SideRelease("a", 1, 0.1), SideRelease("a", 1, 0.1)],
        [SideRelease("a", 0, 0.1)],
        [SideRelease("a", 1, 0.6), SideRelease("b", 1, 0.6)],
    ],
)
def test_side_releases_that_cannot_be_budgeted_are_refused(tmp_path, register, declared):
    mine = register(type("Mine", (Method,), {"side_releases": declared}))
    with pytest.raises(InputError, match="The side releases of 'mine' need"):
        secure_dbfed.train(on_file(tmp_path, **mine), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
