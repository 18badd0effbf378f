"""Interruptions, failures and lost files never hide budget, or spend it twice."""

import numpy as np
import pandas as pd
import pytest
from opacus.accountants import PRVAccountant

from secure_dbfed import InputError, load, sweep
from secure_dbfed.fairness.criteria import Target
from secure_dbfed.federation.session import Session
from secure_dbfed.results.totals import total_of_reports
from secure_dbfed.runs import kinds
from secure_dbfed.sweeps import results
from secure_dbfed.sweeps.retarget import retarget
from tests.cli.calling import call, document, succeeds, training, words
from tests.folders import file_of, remove_run
from tests.report.pages import Page
from tests.samples import COLUMNS, patients
from tests.sweeps.sweeps import command, ledgers, read_json

FIRST, SECOND = (f"dbfed-eps-8-seed-{seed}-demographic-parity-0.1" for seed in (0, 1))


@pytest.fixture(autouse=True)
def no_plots(monkeypatch, request):
    """They take most of a small sweep's time."""
    if "page" not in request.node.name:
        monkeypatch.setattr(results, "sweep_files", lambda *_: {})


@pytest.fixture
def private(tmp_path):
    return command(tmp_path, "--method", "dbfed", "--dp-epsilon", 8, "--max-gap", 0.1, "--seeds", 2)


def stopping(patch, failure, *, seeds, round_=1):
    """Raise after the clients have paid for a round and answered, and before it is saved."""
    save = Session.save

    def stop_or_save(session, number):
        folder = session.journal.checkpoints.folder.path.name
        if any(f"seed-{seed}" in folder for seed in seeds) and number == round_:
            raise failure
        save(session, number)

    patch.setattr(Session, "save", stop_or_save)


def steps(privacy):
    return sum(r["count"] for r in privacy["clients"][0]["releases"] if r["what"] == "dp-sgd")


@pytest.mark.filterwarnings("ignore:Optimal order", "ignore:divide by zero")
@pytest.mark.slow
def test_the_page_states_the_epsilon_of_every_training_counted_once(private, tmp_path):
    report = document(*private)
    trained = [run["privacy"] for run in report["runs"] if "derived_from" not in run]
    assert (len(report["runs"]), len(trained), report["privacy"]["trainings"]) == (4, 2, 2)
    total, client = report["privacy"], report["privacy"]["clients"][0]
    epsilons = []
    for part in ("releases", "test_releases", "validation_releases"):
        made = [one for privacy in trained for one in privacy["clients"][0][part]]
        if part == "releases":  # both list the one draft
            made.remove(next(one for one in made if one["what"] == "schema"))
        assert sum(one["count"] for one in client[part]) == sum(one["count"] for one in made)
        accountant = PRVAccountant()
        accountant.history = [
            (r["noise_multiplier"], r["sample_rate"], r["count"]) for r in client[part]
        ]
        epsilons.append(accountant.get_epsilon(total["delta"] - total["extra_delta"]))
    assert total["extra_epsilon"] == trained[0]["extra_epsilon"] > 0
    assert client["epsilon"] == pytest.approx(max(epsilons) + total["extra_epsilon"], abs=0.03)
    assert 8 < client["epsilon"] <= total["epsilon"] < 16
    assert len(total["not_covered"]) == 5
    assert "Composed ε = " in Page(tmp_path / "sweep/report.html").text
    for run in report["runs"]:
        assert run["privacy"]["total"]["epsilon"] == total["epsilon"]
    folder = tmp_path / "sweep/runs" / FIRST
    for text in Page(folder / "report.html").text, words(succeeds("report", folder).stdout):
        assert text.index("The sweep's total is ε") < text.index("Accuracy")


@pytest.mark.slow
def test_runs_from_one_sweep_count_as_that_sweep_and_later_ones_are_added(private, tmp_path):
    report, runs = document(*private), tmp_path / "sweep/runs"
    reports = {runs / run["name"]: run for run in report["runs"]}
    assert total_of_reports(reports).epsilon == report["privacy"]["epsilon"]
    options = ["--dp-epsilon", 8, "--fair", "demographic-parity", "--init-from", runs / FIRST]
    later = document(*training(tmp_path), *options, "--out", tmp_path / "later")["privacy"]
    assert later["total"]["runs"] == 3
    assert later["total"]["epsilon"] == report["privacy"]["epsilon"] + later["epsilon"]


@pytest.mark.slow
def test_each_rule_is_judged_on_noised_counts_of_its_own(tmp_path):
    rows = patients(6000)
    rows.loc[(rows["sex"] == "Male") & (rows.index % 2 == 0), "outcome"] = "yes"
    rows["ward"] = rows["sex"]
    settings = {"method": "fedavg", "dp_epsilon": 8, "seeds": 1, "max_gap": [0.01, 0.15]}
    settings |= COLUMNS | {
        "clients": 2,
        "rounds": 8,
        "local_epochs": 1,
        "batch_size": 256,
        "lr": 0.03,
    }
    report, measured = sweep(settings, data=rows, out=tmp_path / "sweep").report, []
    for run in report["runs"]:
        exact = pd.read_csv(file_of(tmp_path / "sweep/runs" / run["name"], "predictions.csv"))
        measured.append(np.ptp((exact["prediction"] == "yes").groupby(exact["group"]).mean()))
        assert run["fairness"]["demographic_parity_gap"] == pytest.approx(measured[-1], abs=0.025)
        assert (
            run["test_count_noise"]
            and run["sites"]
            and run["scores"] == report["runs"][0]["scores"]
        )
    assert measured[1] > measured[0] + 0.05  # so neither could pass with the counts of the other
    trained = load(tmp_path / "sweep/runs" / report["runs"][0]["name"])
    with pytest.raises(InputError, match="keeps no rule for this target"):
        retarget(trained, tmp_path / "another", Target("demographic-parity", 0.07))


@pytest.mark.slow
def test_an_interrupted_sweep_forfeits_one_round_and_keeps_the_rest(private, tmp_path):
    folder = tmp_path / "sweep"
    with pytest.MonkeyPatch.context() as patch:
        stopping(patch, KeyboardInterrupt(), seeds=[1])
        result = call(*private)
    assert result.exit_code == 130
    assert f"sweep --resume {folder}" in result.stderr
    assert "train --resume" not in result.stderr
    model = (folder / "runs" / FIRST / "model.safetensors").read_bytes()

    report = document("sweep", "--resume", folder)
    assert (folder / "runs" / FIRST / "model.safetensors").read_bytes() == model
    assert [run["training"]["forfeited_rounds"] for run in report["runs"]] == [[], [], [1], [1]]
    assert steps(report["privacy"]) == 2 * steps(report["runs"][0]["privacy"])


@pytest.mark.slow
def test_a_failed_run_is_charged_and_reported_and_can_be_finished(private, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        stopping(patch, RuntimeError("the row 'Jane, 54' broke it"), seeds=[0])
        report = document(*private)
    assert report["failures"] == [{"name": FIRST, "error": "RuntimeError"}]
    assert "Jane" not in str(report)
    assert [run["training"]["seed"] for run in report["runs"]] == [1, 1]
    assert steps(report["privacy"]) == 2 * steps(report["runs"][0]["privacy"])  # its whole plan

    with pytest.MonkeyPatch.context() as patch:
        stopping(patch, KeyboardInterrupt(), seeds=[0], round_=2)
        assert call("sweep", "--resume", tmp_path / "sweep").exit_code == 130
    assert not (tmp_path / "sweep/report.json").exists()  # it would be out of date
    finished = document("sweep", "--resume", tmp_path / "sweep")
    assert (len(finished["runs"]), finished["failures"]) == (4, [])
    assert finished["privacy"]["epsilon"] == report["privacy"]["epsilon"]


def test_when_every_run_fails_the_budget_is_still_recorded(private, tmp_path, monkeypatch):
    stopping(monkeypatch, RuntimeError("broken"), seeds=[0, 1])
    result = call(*private)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "Every run" in result.stderr
    assert read_json(tmp_path / "sweep/report.json")["privacy"]["epsilon"] > 1


def test_a_failed_run_without_dp_still_ends_the_guarantee(tmp_path, monkeypatch):
    write = kinds.write_results

    def write_if_private(folder, outcome, metrics):
        if outcome.config.dp_epsilon is None:
            raise OSError("disk full")
        write(folder, outcome, metrics)

    monkeypatch.setattr(kinds, "write_results", write_if_private)
    budgets = ["--dp-epsilon", 8, "--dp-epsilon", "none"]
    report = document(
        *command(tmp_path, "--method", "dbfed", *budgets, "--max-gap", 0.1, "--seeds", 1)
    )
    assert report["runs"]
    assert all(run["privacy"]["total"]["epsilon"] is None for run in report["runs"])
    card = Page(tmp_path / "sweep/runs" / FIRST / "report.html").text
    assert "The sweep as a whole has no privacy guarantee" in card
    assert report["privacy"] is None


@pytest.mark.slow
def test_a_crash_in_the_set_up_spent_nothing_so_the_run_starts_again(private, tmp_path):
    def crash(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Session, "save", crash)
        assert call(*private).exit_code == 130
    assert ledgers(tmp_path / "sweep")
    report = document("sweep", "--resume", tmp_path / "sweep")
    assert (len(report["runs"]), report["failures"]) == (4, [])


def test_a_deleted_run_is_not_trained_again_and_leaves_no_guarantee(private, tmp_path):
    document(*private)
    remove_run(tmp_path / "sweep/runs" / SECOND)
    spent = ledgers(tmp_path / "sweep")
    report = document("sweep", "--resume", tmp_path / "sweep")
    assert ledgers(tmp_path / "sweep") == spent
    assert [failure["name"] for failure in report["failures"]] == [SECOND]
    assert report["privacy"] is None
    assert SECOND in report["no_guarantee"]


@pytest.mark.slow
def test_other_data_is_refused_on_resume(private, tmp_path):
    report = document(*private)
    patients(seed=1).to_csv(tmp_path / "rows.csv", index=False)
    result = call("sweep", "--resume", tmp_path / "sweep")
    assert result.exit_code == 2
    assert "has changed" in result.stderr
    assert read_json(tmp_path / "sweep/report.json") == report


def test_an_emptied_folder_is_never_trained_again(private, tmp_path):
    call(*private)
    emptied = tmp_path / "sweep/runs" / FIRST
    remove_run(emptied)
    emptied.mkdir()
    (tmp_path / "sweep/report.json").unlink()
    call("sweep", "--resume", tmp_path / "sweep")
    assert not any(emptied.iterdir())
    assert read_json(tmp_path / "sweep/report.json")["privacy"] is None
