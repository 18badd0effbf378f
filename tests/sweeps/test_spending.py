"""Interruptions, failures and lost files never hide budget, or spend it twice."""

import shutil

import pytest
from opacus.accountants import PRVAccountant

from secure_dbfed.federation.session import Session
from secure_dbfed.runs import kinds
from secure_dbfed.sweeps import results
from tests.cli.calling import call, document
from tests.report.pages import Page
from tests.samples import patients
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
        if session.training._method.config.seed in seeds and number == round_:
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
    accountant = PRVAccountant()
    accountant.history = [
        (release["noise_multiplier"], release["sample_rate"], release["count"])
        for privacy in trained
        for release in privacy["clients"][0]["releases"]
    ]
    epsilon = report["privacy"]["clients"][0]["epsilon"]
    assert epsilon == pytest.approx(accountant.get_epsilon(report["privacy"]["delta"]), abs=0.02)
    assert 8 < epsilon <= report["privacy"]["epsilon"] < 16
    text = Page(tmp_path / "sweep/report.html").text
    assert "Composed ε = " in text
    assert "validation rows: nothing is trained on them" in text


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

    def write_if_private(folder, simulation, forfeited):
        if simulation.config.dp_epsilon is None:
            raise OSError("disk full")
        write(folder, simulation, forfeited)

    monkeypatch.setattr(kinds, "write_results", write_if_private)
    budgets = ["--dp-epsilon", 8, "--dp-epsilon", "none"]
    report = document(
        *command(tmp_path, "--method", "dbfed", *budgets, "--max-gap", 0.1, "--seeds", 1)
    )
    assert report["runs"]
    assert all(run["privacy"] for run in report["runs"])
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
    shutil.rmtree(tmp_path / "sweep/runs" / SECOND)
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
    shutil.rmtree(emptied)
    emptied.mkdir()
    (tmp_path / "sweep/report.json").unlink()
    call("sweep", "--resume", tmp_path / "sweep")
    assert not any(emptied.iterdir())
    assert read_json(tmp_path / "sweep/report.json")["privacy"] is None
