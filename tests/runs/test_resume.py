import shutil

import pytest
from torch import nn

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.store.folder import RunFolder
from tests.runs.small_runs import QUICK, contents, on_file, train_until
from tests.samples import patients, triple

RESULTS = ("model.safetensors", "predictions.csv", "report.json")


def results(run):
    return {name: (run.path / name).read_bytes() for name in RESULTS}


@pytest.fixture
def stopped(tmp_path):
    return train_until(3, on_file(tmp_path), tmp_path / "stopped")


def refuses(folder, match, config=None):
    before = contents(folder)
    with pytest.raises(InputError, match=match):
        secure_dbfed.resume(folder, config)
    return contents(folder) == before


@pytest.mark.parametrize("method", ["dbfed", "fedavg", "fairfed", "local"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, method):
    settings = on_file(tmp_path, method=method)
    unbroken = secure_dbfed.train(settings, out=tmp_path / "unbroken")
    for turn in (0, 3, 5):  # in the first, the middle and the last round
        folder = train_until(turn, settings, tmp_path / f"stopped-{turn}")
        assert results(secure_dbfed.resume(folder)) == results(unbroken), turn


def test_own_tensors_and_a_model_with_dropout_resume_exactly(tmp_path):
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 2))
    given, settings = {"data": triple(), "model": model}, QUICK | {"device": "cpu"}
    unbroken = secure_dbfed.train(settings, out=tmp_path / "unbroken", **given)
    folder = train_until(3, settings, tmp_path / "stopped", **given)
    assert refuses(folder, "data=")
    with pytest.raises(InputError, match="does not match"):
        secure_dbfed.resume(folder, data=triple(), model=nn.Linear(6, 2))
    assert results(secure_dbfed.resume(folder, **given)) == results(unbroken)


def test_a_run_resumes_after_a_move_and_on_another_device(stopped, tmp_path, device):
    run = secure_dbfed.resume(stopped.rename(tmp_path / "moved"), {"device": device})
    assert run.report["training"]["device"] == device
    assert run.report["accuracy"] > 0.75


def test_resuming_a_finished_run_changes_nothing(stopped):
    before = contents(secure_dbfed.resume(stopped).path)
    assert contents(secure_dbfed.resume(stopped).path) == before


def test_an_unfinished_run_says_how_to_finish_it(stopped):
    with pytest.raises(InputError, match="--resume"):
        secure_dbfed.load(stopped)
    with pytest.raises(InputError, match="--resume"):
        secure_dbfed.train(stopped / "config.toml", out=stopped)


def test_changed_settings_are_refused(stopped):
    assert refuses(stopped, "--rounds", {"rounds": 9})
    config = stopped / "config.toml"
    config.write_text(config.read_text().replace("lr = 0.03", "lr = 0.5"))
    assert refuses(stopped, "--lr")


def test_changed_data_is_refused(stopped, tmp_path):
    rows = patients()
    rows.loc[0, "dose"] = 5 - rows.dose[0]
    rows.to_csv(tmp_path / "patients.csv", index=False)
    assert refuses(stopped, "has changed")


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "run.json", "config.toml"])
def test_a_damaged_folder_is_left_as_it_is_and_resumes_once_restored(stopped, name):
    whole = (stopped / name).read_bytes()
    (stopped / name).write_bytes(b"\xff" + whole[1:30])
    assert refuses(stopped, name)
    (stopped / name).unlink()
    assert refuses(stopped, name)
    (stopped / name).write_bytes(whole)
    assert secure_dbfed.resume(stopped).report["accuracy"] > 0.75


def test_the_checkpoint_of_other_clients_is_refused(stopped, tmp_path):
    other = train_until(0, on_file(tmp_path, clients=3), tmp_path / "other")
    shutil.copy(other / "checkpoint.safetensors", stopped)
    assert refuses(stopped, "other sites")


def test_a_folder_in_use_is_refused_until_it_is_free(stopped):
    with RunFolder(stopped).locked():
        assert refuses(stopped, "Another process")
    assert secure_dbfed.resume(stopped).report["accuracy"] > 0.75
