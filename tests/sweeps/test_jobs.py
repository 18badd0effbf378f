import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import joblib
import pytest

import secure_dbfed
from secure_dbfed.errors import InputError
from secure_dbfed.sweeps import jobs
from secure_dbfed.sweeps.folder import SweepFolder
from tests.deploy.parties import SCHEMA
from tests.samples import patients

BRIEF = {"data": "rows.csv", "schema": "schema.toml", "rounds": 2, "clients": 2, "seeds": 2}
PRIVATE = BRIEF | {"dp_epsilon": 2, "lifetime_epsilon": 6}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patients(600).to_csv("rows.csv", index=False)
    Path("schema.toml").write_text(SCHEMA.to_toml())


@pytest.mark.slow
def test_two_jobs_give_the_runs_of_one():
    one, two = (
        secure_dbfed.sweep(BRIEF | {"dp_epsilon": "none"}, out=f"{count}", jobs=count).report
        for count in (1, 2)
    )
    assert [run["name"] for run in two["runs"]] == [run["name"] for run in one["runs"]]
    assert [run["scores"]["auc"] for run in two["runs"]] == pytest.approx(
        [run["scores"]["auc"] for run in one["runs"]]
    )
    assert len(SweepFolder(Path("2")).read_manifest().begun) == len(two["runs"]) == 4


@pytest.mark.slow
def test_the_budget_holds_on_a_dask_cluster(tmp_path):
    from dask.distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )  # fmt: skip
    settings = PRIVATE | {"budget": "budget.json"}
    with cluster, Client(cluster) as client, joblib.parallel_config(backend="dask"):
        report = secure_dbfed.sweep(settings, out="first").report
        assert any(client.run(lambda: len(jobs._loaded)).values())
        paid = Path("budget.json").read_bytes()
        secure_dbfed.sweep(resume="first")
        with pytest.raises(InputError, match="over its lifetime budget"):
            secure_dbfed.sweep(settings, out="second")
    assert Path("budget.json").read_bytes() == paid
    entries = json.loads(paid)["entries"]
    assert sorted(one["run"] for one in entries) == sorted(run["name"] for run in report["runs"])
    assert len(entries) == 4 and report["privacy"]["lifetime"]["counted_epsilon"] <= 6


def test_a_worker_that_cannot_see_the_budget_trains_nothing(tmp_path, monkeypatch):
    @contextmanager
    def elsewhere(folder):
        yield folder / "unseen"

    monkeypatch.setattr(jobs, "_marked", elsewhere)
    with joblib.parallel_config(backend="threading"), pytest.raises(InputError, match="share"):
        secure_dbfed.sweep(PRIVATE | {"budget": "budget.json"}, out="sweep", jobs=2)
    assert not Path("budget.json").exists() and not Path("sweep/runs").exists()


def test_threads_take_turns_and_note_every_training():
    with joblib.parallel_config(backend="threading"):
        secure_dbfed.sweep(BRIEF | {"dp_epsilon": "none", "method": "fedavg"}, out="sweep", jobs=2)
    folder, names = SweepFolder(Path("sweep")), [f"run {number}" for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(folder.note_begun, names))
    assert len(folder.read_manifest().begun) == 42


def test_a_callback_that_would_run_elsewhere_is_refused():
    with pytest.raises(InputError, match="other processes"):
        secure_dbfed.sweep(PRIVATE, jobs=2, on_round=print)
