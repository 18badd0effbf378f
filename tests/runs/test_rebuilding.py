"""A finished run's damaged results come back by the advice given, and cost nothing."""

import json
import shlex
import shutil

import pytest

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.federation.session import Session
from secure_dbfed.store.checksums import rewrite_page
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.sweeps import results
from tests.cli.calling import refusal, succeeds
from tests.folders import copy_run, file_of, private
from tests.runs.small_runs import QUICK, contents, on_file
from tests.samples import triple

RESULTS = ["report.json", "report.html", "predictions.csv", "model.safetensors"]
PRIVATE = {"dp_epsilon": 8, "fair": "demographic-parity", "noise_test_counts": True}


def lose(path):
    path.unlink()


def cut(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


def change_a_byte(path):
    path.write_bytes(path.read_bytes().replace(b"e", b"a", 1))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """With a copy of its checkpoint and ledgers from before the last round."""
    folder, save = tmp_path_factory.mktemp("finished"), Session.save

    def keeping(session, round_):
        save(session, round_)
        shutil.copytree(private(folder / "run"), folder / f"after-{round_}")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Session, "save", keeping)
        return secure_dbfed.train(on_file(folder, **PRIVATE), out=folder / "run").path


@pytest.fixture
def run(finished, tmp_path):
    return copy_run(finished, tmp_path / "run")


def follow(advice):
    return succeeds(*shlex.split(advice.partition("with: secure-dbfed ")[2]))


@pytest.mark.parametrize("name", [*RESULTS, "targets.safetensors"])
@pytest.mark.parametrize("damage", [lose, cut, change_a_byte])
def test_a_damaged_result_comes_back_as_it_was(run, name, damage):
    before = contents(run)
    damage(file_of(run, name))
    secure_dbfed.resume(run)
    assert contents(run) == before


@pytest.mark.parametrize("name", ["report.json", "model.safetensors"])
def test_a_result_that_cannot_be_opened_is_found_without_checksums_too(run, name):
    before = contents(run)
    (private(run) / "checksums.json").unlink()
    (file_of(run, name)).write_bytes(before[name][:-3])
    secure_dbfed.resume(run)
    assert contents(run) == before


def test_a_run_whose_private_files_were_removed_still_opens(run, caplog):
    for name in ("predictions.csv", "checkpoint.safetensors", "report.html"):
        lose(file_of(run, name))
    assert secure_dbfed.resume(run).report and (run / "report.html").exists()
    assert "predictions.csv cannot be rebuilt" in caplog.text


def test_all_results_come_back_at_once(run):
    before = contents(run)
    for name in RESULTS:
        lose(file_of(run, name))
    secure_dbfed.resume(run)
    assert contents(run) == before


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("predict", "model.safetensors"),
        ("evaluate", "model.safetensors"),
        ("report", "report.json"),
    ],
)
@pytest.mark.parametrize("damage", [lose, cut])
def test_the_advice_works_when_followed(run, finished, command, name, damage):
    call = [command, run, *["--data", finished.parent / "patients.csv"] * (command != "report")]
    damage(file_of(run, name))
    assert f"Rebuilt {name}" in follow(refusal(*call)).stderr
    succeeds(*call)


def test_a_run_on_data_from_python_is_advised_in_python(tmp_path):
    secure_dbfed.train(QUICK, data=triple(), out=tmp_path)
    cut(tmp_path / "report.json")
    with pytest.raises(InputError, match=r"secure_dbfed\.resume\(.*, data=\.\.\.\)"):
        secure_dbfed.load(tmp_path)
    secure_dbfed.resume(tmp_path, data=triple())


def test_a_ledger_that_lacks_the_closing_answers_gives_no_new_ones(run, finished):
    shutil.copytree(finished.parent / "after-3/ledger", private(run) / "ledger", dirs_exist_ok=True)
    lose(run / "report.json")
    before = contents(run)
    with pytest.raises(InputError, match="lacks one of its answers"):
        secure_dbfed.resume(run)
    assert contents(run) == before


@pytest.mark.parametrize("lost", [RESULTS[:1], RESULTS[-1:], RESULTS])
def test_an_older_checkpoint_rebuilds_nothing(run, finished, lost):
    shutil.copy(finished.parent / "after-1/checkpoint.safetensors", private(run))
    for name in lost:
        lose(file_of(run, name))
    before = contents(run)
    with pytest.raises(InputError, match="does not give the model"):
        secure_dbfed.resume(run)
    assert contents(run) == before


def test_an_audited_page_is_no_damage_and_is_rebuilt_with_its_leak(tmp_path):
    run = secure_dbfed.train(on_file(tmp_path), out=tmp_path / "run").path
    rewrite_page(RunFolder(run), "audited")
    secure_dbfed.resume(run)
    assert (run / "report.html").read_text() == "audited"
    finding = {"attack": "canary", "view": "coordinator", "scenario": "as-trained", "round": None}
    (private(run) / "audit.json").write_text(
        json.dumps({"findings": [finding | {"verdict": "leak"}]})
    )
    lose(run / "report.html")
    secure_dbfed.resume(run)
    assert "Canaries" in (run / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_sweep_rebuilds_its_trained_and_its_derived_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "sweep_files", lambda *_: {})
    settings = on_file(tmp_path, method="dbfed", dp_epsilon=8, max_gap=0.1, seeds=1)
    folder = secure_dbfed.sweep(settings, out=tmp_path / "sweep").path
    derived, trained = sorted((folder / "runs").iterdir())
    (derived / "notes.txt").write_text("mine")
    before = contents(folder)
    for name in RESULTS:
        cut(file_of(trained, name))
        lose(file_of(derived, name))
    follow(refusal("report", derived))
    assert contents(folder) == before
    cut(folder / "report.json")
    follow(refusal("report", folder))
    assert contents(folder) == before
