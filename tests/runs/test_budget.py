"""Several runs on the same rows: one budget file, and a start from earlier weights."""

import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from secure_dbfed import BudgetError, InputError, load, sweep, train
from secure_dbfed.cli.main import app
from tests.methods.reference import assert_close, weights
from tests.privacy.kit import PLAIN, PRIVATE, ledgers_of, two_clients
from tests.privacy.test_killed import HELD_COMMAND, OPTIONS
from tests.samples import COLUMNS, patients


@pytest.fixture
def run(tmp_path):
    def run(name, settings=PRIVATE, **changed):
        return train(settings | changed, out=tmp_path / name, **two_clients())

    return run


def charged(path):
    return [entry["run"] for entry in json.loads(path.read_text())["entries"]]


def test_a_run_that_would_overspend_is_refused_before_it_starts(run, tmp_path):
    budget = {"budget": tmp_path / "budget.json", "lifetime_epsilon": 3.5}
    counted = [run(name, **budget).report["privacy"]["lifetime"] for name in "ab"]
    assert 2 < counted[0]["counted_epsilon"] < counted[1]["counted_epsilon"] <= 3.5
    with pytest.raises(BudgetError, match="over its lifetime budget"):
        run("c", **budget)
    assert charged(budget["budget"]) == ["a", "b"] and not (tmp_path / "c").exists()
    with pytest.raises(InputError, match="--dp-epsilon"):
        run("open", PLAIN, **budget)


@pytest.mark.slow
def test_a_sweep_must_fit_as_a_whole(tmp_path):
    settings = PRIVATE | COLUMNS | {"method": ["fedavg"], "clients": 2}
    settings |= {"budget": tmp_path / "budget.json", "lifetime_epsilon": 3.5}
    with pytest.raises(BudgetError, match="3 in all"):
        sweep(settings | {"seed": [0, 1, 2]}, out=tmp_path / "three", data=patients(200))
    assert not settings["budget"].exists()
    report = sweep(settings | {"seed": [0, 1]}, out=tmp_path / "two", data=patients(200)).report
    assert report["privacy"]["lifetime"]["runs"] == 2


def test_rows_and_people_do_not_share_a_budget(run, tmp_path):
    budget = {"budget": tmp_path / "budget.json", "lifetime_epsilon": 20}
    run("rows", **budget)
    frame = patients(1000).assign(who=np.arange(1000))
    with pytest.raises(BudgetError, match="do not add up"):
        train(PRIVATE | COLUMNS | budget | {"person": "who"}, out=tmp_path / "people", data=frame)


def test_retraining_starts_from_the_weights_and_carries_their_epsilon(run, tmp_path):
    first = run("first", lr=0.3)
    second = run("second", init_from=first.path, lr=1e-9)
    assert_close(weights(second), weights(first), 1e-6)

    third = run("third", init_from=second.path).report["privacy"]
    assert third["total"]["runs"] == 3
    assert third["total"]["epsilon"] == pytest.approx(3 * third["epsilon"], rel=0.02)
    assert "with earlier runs" in (tmp_path / "third/report.html").read_text("utf-8")

    shown = CliRunner().invoke(app, ["report", str(first.path), str(second.path), "--json"])
    assert json.loads(shown.stdout)["total_privacy"]["runs"] == 2  # the first counts once


def test_weights_without_privacy_void_the_total_and_are_refused_by_a_budget(run, tmp_path):
    first = run("first", PLAIN)
    assert run("second", init_from=first.path).report["privacy"]["total"].get("epsilon") is None
    assert "No ε covers this model" in (tmp_path / "second/report.html").read_text("utf-8")
    with pytest.raises(BudgetError, match="would void --budget"):
        run("third", init_from=first.path, budget=tmp_path / "b.json", lifetime_epsilon=20)


def test_a_budget_is_charged_for_first_weights_that_it_has_not_seen(run, tmp_path):
    budget = {"budget": tmp_path / "budget.json", "lifetime_epsilon": 20}
    run("second", init_from=run("first").path, **budget)
    run("third", init_from=tmp_path / "second", **budget)
    assert charged(budget["budget"]) == ["first", "second", "third"]


# Both runs have found room before either one pays.
RACING_COMMAND = """
import sys
from secure_dbfed.cli.main import main
from secure_dbfed.core.lifetime import LifetimeLedger

charge = LifetimeLedger.charge

def held(*arguments):
    print("held", flush=True)
    sys.stdin.read()
    charge(*arguments)

LifetimeLedger.charge = held
main()
"""


def started(script, folder, name):
    arguments = ["train", "--data", folder / "rows.csv", "--out", folder / name, *OPTIONS.split()]
    arguments += ["--budget", folder / "budget.json", "--lifetime-epsilon", "2.6"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", script, *arguments], **pipes)


@pytest.mark.slow
def test_two_runs_at_once_cannot_overspend(tmp_path):
    patients(900).to_csv(tmp_path / "rows.csv", index=False)
    with started(RACING_COMMAND, tmp_path, "a") as a, started(RACING_COMMAND, tmp_path, "b") as b:
        assert a.stdout.readline() == b.stdout.readline() == b"held\n"
        a.stdin.close(), b.stdin.close()
        errors = {"a": a.stderr.read(), "b": b.stderr.read()}
    assert {a.returncode, b.returncode} == {0, 2}
    paid, refused = "ba" if a.returncode else "ab"
    assert b"lifetime budget" in errors[refused]
    lifetime = load(tmp_path / paid).report["privacy"]["lifetime"]
    assert lifetime["counted_epsilon"] <= lifetime["epsilon"]
    # The loser may have got as far as its site checks, and has then paid for those.
    made = {one.what for ledger in ledgers_of(tmp_path / refused) for one in ledger.spent()}
    assert made <= {"schema", "site-check-bins", "site-check-trends"}
    has_sent = any(ledger.charges() for ledger in ledgers_of(tmp_path / refused))
    assert not has_sent or refused in charged(tmp_path / "budget.json")


@pytest.mark.slow
def test_a_killed_run_stays_charged_and_pays_once(tmp_path):
    patients(900).to_csv(tmp_path / "rows.csv", index=False)
    with started(HELD_COMMAND, tmp_path, "killed") as process:
        assert process.stdout.readline() == b"held\n"
        process.kill()
    before = (tmp_path / "budget.json").read_bytes()
    assert charged(tmp_path / "budget.json") == ["killed"]
    assert CliRunner().invoke(app, ["train", "--resume", str(tmp_path / "killed")]).exit_code == 0
    assert (tmp_path / "budget.json").read_bytes() == before
