"""Under DP the run folder may be handed on whole, and all that is exact lies in RUN.private."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

import secure_dbfed
from secure_dbfed.attacks.audit import audit
from secure_dbfed.errors import InputError, WriteError
from secure_dbfed.runs.personal import personalize
from secure_dbfed.store.checkpoint import Checkpoints
from tests.samples import patients

SHARED = {
    "README.txt",
    "config.toml",
    "model.safetensors",
    "report.html",
    "report.json",
    "run-id.json",
    "schema.toml",
}
EXACT = {"run.json", "predictions.csv", "scores.csv", "checkpoint.safetensors", "checksums.json"}


def names(folder):
    """Only an additive model has effects, and the default depends on noisy counts."""
    return {path.name for path in folder.iterdir()} - {"effects.csv"}


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def stop(_):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    table = tmp_path_factory.mktemp("table") / "patients.csv"
    patients(2000).to_csv(table, index=False)
    roles = {"data": table, "target": "outcome", "sensitive": "sex"}
    return roles | {"clients": 2, "rounds": 2, "dp_epsilon": 8}


@pytest.fixture(scope="module")
def trained(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    secure_dbfed.train(settings | {"fair": "demographic-parity"}, out=folder / "run")
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "both") / "run"


@pytest.fixture
def handed_on(trained, tmp_path):
    return shutil.copytree(trained / "run", tmp_path / "copy")


def test_all_that_is_exact_is_in_the_private_folder(trained):
    private = trained / "run.private"
    assert names(trained / "run") == SHARED
    assert names(private) >= EXACT | {"ledger", "targets.safetensors", "README.txt"}
    assert os.name != "posix" or stat.S_IMODE(private.stat().st_mode) == 0o700
    digest = json.loads((private / "run.json").read_text())["data_fingerprint"].encode()
    assert not any(digest in content for content in contents(trained / "run").values())


def test_without_dp_there_is_one_folder(settings, tmp_path):
    secure_dbfed.train(settings | {"dp_epsilon": None}, out=tmp_path / "run")
    assert names(tmp_path) == {"run"} and names(tmp_path / "run") >= EXACT
    assert "nothing here is protected" in (tmp_path / "run/README.txt").read_text()


def test_a_model_is_used_without_its_private_folder(handed_on, settings, tmp_path):
    before, rows = contents(handed_on), patients(200, seed=1)
    model = secure_dbfed.load(handed_on)
    assert len(model.predict(rows)) == 200 and model.evaluate(rows)["accuracy"] > 0
    again = settings | {"init_from": handed_on, "fair": "demographic-parity"}
    total = secure_dbfed.train(again, out=tmp_path / "next").report["privacy"]["total"]
    assert total["epsilon"] > 8
    assert contents(handed_on) == before and not (tmp_path / "copy.private").exists()


def test_a_report_does_not_tell_whether_the_first_weights_had_the_same_rows(
    handed_on, settings, tmp_path, caplog
):
    again = settings | {"init_from": handed_on, "fair": "demographic-parity"}
    report = secure_dbfed.train(again, out=tmp_path / "next").report
    assert "other rows" in caplog.text and "other rows" not in str(report["warnings"])


@pytest.mark.parametrize("command", [secure_dbfed.resume, audit, personalize])
def test_what_needs_the_private_folder_names_it(handed_on, command):
    with pytest.raises(InputError, match=r"copy\.private is missing.*--private-out"):
        command(handed_on)
    assert names(handed_on.parent) == {"copy"}


def test_the_private_folder_of_another_run_is_refused(handed_on, settings, tmp_path):
    secure_dbfed.train(settings | {"fair": "demographic-parity"}, out=tmp_path / "other")
    (tmp_path / "other.private").rename(tmp_path / "copy.private")
    with pytest.raises(InputError, match="belongs to another run"):
        secure_dbfed.resume(handed_on)


@pytest.mark.slow
def test_an_audit_and_a_calibration_leave_the_run_folder_as_it_was(run):
    before = contents(run)
    audit(run, time_budget=0)
    personalize(run)
    assert names(run.with_suffix(".private")) >= {"audit.json", "audit.html", "personal.json"}
    (run / "report.html").unlink()
    secure_dbfed.resume(run)
    assert contents(run) == before
    with pytest.raises(InputError, match="outside"):
        audit(run, out=run / "audit")


def test_results_are_rebuilt_in_both_folders(run):
    before = contents(run.parent)
    (run / "model.safetensors").unlink()
    (run.parent / "run.private/predictions.csv").unlink()
    secure_dbfed.resume(run)
    assert contents(run.parent) == before


def test_both_folders_may_be_renamed(settings, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        secure_dbfed.train(settings, out=tmp_path / "a", on_round=stop)
    assert names(tmp_path / "a") < SHARED
    for ending in ("", ".private"):
        (tmp_path / f"a{ending}").rename(tmp_path / f"b{ending}")
    assert secure_dbfed.resume(tmp_path / "b").report["training"]["forfeited_rounds"] == []


def test_private_out_is_found_again(settings, tmp_path):
    first = tmp_path / "first"
    secure_dbfed.train(settings | {"private_out": first / "vault"}, out=first / "run")
    assert names(first) == {"run", "vault"} and names(first / "vault") >= EXACT
    second = first.rename(tmp_path / "second")
    secure_dbfed.resume(second / "run")

    (second / "vault").rename(tmp_path / "safe")
    with pytest.raises(InputError, match="vault is missing"):
        secure_dbfed.resume(second / "run")
    secure_dbfed.resume(second / "run", {"private_out": tmp_path / "safe"})
    secure_dbfed.resume(second / "run")

    secure_dbfed.train(second / "run/config.toml", out=tmp_path / "anew")
    assert names(tmp_path / "anew.private") >= EXACT


@pytest.mark.parametrize("place", ["run", "run/private", "."])
def test_private_out_must_lie_apart(settings, tmp_path, place):
    with pytest.raises(InputError, match="inside"):
        secure_dbfed.train(settings | {"private_out": tmp_path / place}, out=tmp_path / "run")
    assert not names(tmp_path)


@pytest.mark.parametrize("out", [".", "../mounted"])
def test_a_mount_point_needs_private_out(settings, tmp_path, monkeypatch, out):
    for name in ("here", "mounted"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == "mounted")
    with pytest.raises(InputError, match="--private-out"):
        secure_dbfed.train(settings, out=out)
    secure_dbfed.train(settings | {"private_out": tmp_path / "vault"}, out=out)
    assert names(Path(out)) == SHARED


def test_a_private_folder_is_never_overwritten(run, settings, tmp_path):
    shutil.rmtree(run)
    (tmp_path / "own.private").mkdir()
    (tmp_path / "own.private/notes.txt").write_text("mine")
    before = contents(tmp_path)
    for out in (run, tmp_path / "own"):
        with pytest.raises(InputError, match=r"private folder .* never overwritten"):
            secure_dbfed.train(settings, out=out)
    assert contents(tmp_path) == before


def test_a_run_without_its_private_folder_is_never_overwritten(handed_on, settings):
    with pytest.raises(InputError, match="holds a run"):
        secure_dbfed.train(settings, out=handed_on)


def test_a_failed_start_can_be_made_again(settings, tmp_path, monkeypatch):
    def fail(*_):
        raise WriteError.of(OSError(28, "No space left on device"), tmp_path)

    with monkeypatch.context() as patch, pytest.raises(WriteError, match="same command again"):
        patch.setattr(Checkpoints, "save", fail)
        secure_dbfed.train(settings, out=tmp_path / "run")
    secure_dbfed.train(settings, out=tmp_path / "run")
    assert names(tmp_path / "run") == SHARED


def test_an_adaptation_keeps_the_rule_for_both_models(tmp_path):
    settings = {"target": "outcome", "sensitive": "sex", "rounds": 4, "dp_epsilon": 8}
    source, target = patients(2000), patients(2000, seed=1)
    secure_dbfed.adapt(settings, source=source, target_domain=target, out=tmp_path / "run")
    assert names(tmp_path / "run") == SHARED | {"source-only", "adapted"}
    for model in ("source-only", "adapted"):
        assert names(tmp_path / "run" / model) == SHARED | {"adapt.json"}
    assert (tmp_path / "run.private/local.safetensors").exists()
    assert (tmp_path / "run.private/source-only/predictions.csv").exists()
    shutil.rmtree(tmp_path / "run.private")
    for path in ("run", "run/source-only"):
        assert len(secure_dbfed.load(tmp_path / path).predict(target)) == 2000


@pytest.mark.slow
def test_a_sweep_keeps_its_runs_exact_files_and_its_leakage_outside(settings, tmp_path):
    swept = {"method": "fedavg", "seed": 0, "fair": "demographic-parity", "max_gap": [0.05, 0.1]}
    vault = tmp_path / "vault"
    sweep = secure_dbfed.sweep(settings | swept | {"private_out": vault}, out=tmp_path / "sweep")
    assert len(sweep.runs) == 3 and "sweep.json" in names(vault) - names(sweep.path)
    for name, run in sweep.runs.items():
        assert names(run.path) == SHARED and names(vault / "runs" / name) >= EXACT

    before = contents(sweep.path)
    assert all(run["leakage"] for run in audit(sweep)["runs"])
    assert "report.html" in names(vault) and contents(sweep.path) == before
    assert not any(
        run.get("leakage") for run in secure_dbfed.sweep(resume=sweep.path).report["runs"]
    )


@pytest.mark.slow
def test_a_mixed_sweep_says_that_it_is_unprotected(settings, tmp_path):
    swept = {"method": "fedavg", "seed": 0, "dp_epsilon": [8, None]}
    sweep = secure_dbfed.sweep(settings | swept, out=tmp_path / "sweep")
    private, exposed = (names(run.path) for run in sweep.runs.values())
    assert private == SHARED and exposed >= EXACT
    assert "unprotected" in (sweep.path / "README.txt").read_text()


def test_a_failed_start_leaves_no_draft_that_was_never_paid_for(settings, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoints, "save", lambda *_, **__: stop(None))
        secure_dbfed.train(settings, out=tmp_path / "run")
    assert not names(tmp_path / "run") & {"schema.toml", "config.toml"}
    assert secure_dbfed.train(settings, out=tmp_path / "run").report["privacy"]
