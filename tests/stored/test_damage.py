"""Damage to what an earlier release stored is noticed, and mended where it can be."""

import json

import pytest

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.config.stated import settings_of
from secure_dbfed.store.checksums import damaged_results
from secure_dbfed.store.folder import RunFolder
from tests.runs.small_runs import contents


def test_every_whole_config_is_read_and_every_result_is_sound(stored):
    for config in stored.rglob("config.toml"):
        assert settings_of(config)
    for name in ("finished", "local", "site", "audited"):
        assert not any(path.exists() for path in damaged_results(RunFolder(stored / name)))


def test_a_run_without_checksums_keeps_its_page_and_gets_lost_predictions_again(stored):
    folder = RunFolder(stored / "audited")
    page, predictions = folder.page.read_bytes(), folder.predictions.read_text()
    folder.predictions.unlink()
    assert damaged_results(folder) == [folder.predictions]
    secure_dbfed.resume(folder.path)
    assert (folder.page.read_bytes(), folder.predictions.read_text()) == (page, predictions)


@pytest.mark.parametrize("name", ["audited", "sweep"])
def test_a_config_in_its_folder_shows_a_cut_at_any_byte(stored, name):
    config = stored / name / "config.toml"
    whole = config.read_bytes().rstrip()
    for size in range(len(whole)):
        config.write_bytes(whole[:size])
        with pytest.raises(InputError, match="lost its end"):
            settings_of(config)


def test_a_model_and_a_report_are_rebuilt_from_the_stored_ledgers(stored):
    folder = stored / "audited"
    before = contents(folder)
    (folder / "model.safetensors").write_bytes(b"")
    (folder / "report.json").write_bytes(b"{}")
    report, then = secure_dbfed.resume(folder).report, json.loads(before["report.json"])
    assert report["privacy"]["epsilon"] == pytest.approx(then["privacy"]["epsilon"])
    assert report["accuracy"] == pytest.approx(then["accuracy"], abs=0.01)
    assert all(contents(folder)[name] == before[name] for name in before if "ledger" in name)
