import json
import os
import re
import shutil
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.config.stated import settings_of
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.store.arrays import read_arrays, write_arrays
from secure_dbfed.store.folder import fresh_path
from tests.runs.small_runs import contents, on_file
from tests.samples import patients


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    patients(150, seed=1).to_csv(folder / "test.csv", index=False)
    return secure_dbfed.train(on_file(folder, test=folder / "test.csv"), out=folder / "run")


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.path, tmp_path / "copy")


def test_the_folder_holds_its_files_and_its_guide_names_them(run):
    files = contents(run.path)
    assert files.keys() >= {
        "checkpoint.safetensors",
        "config.toml",
        "model.safetensors",
        "predictions.csv",
        "report.json",
        "run.json",
        "schema.toml",
    }
    guide = files.pop("README.txt").decode()
    assert [name for name in files if name not in guide] == []
    assert json.loads(files["report.json"]) == run.report


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_only_the_owner_can_read_the_files(run):
    assert {stat.S_IMODE((run.path / name).stat().st_mode) for name in contents(run.path)} == {
        0o600
    }


def test_predictions_are_the_test_rows_in_order_and_give_the_reports_figures(run):
    rows, test = pd.read_csv(run.path / "predictions.csv"), patients(150, seed=1)
    assert rows.to_dict("list") == {
        "label": test.outcome.tolist(),
        "group": test.sex.tolist(),
        "prediction": run.predict(test).tolist(),
    }
    gap = demographic_parity_difference(
        rows.label == "yes", rows.prediction == "yes", sensitive_features=rows.group
    )
    assert run.report["accuracy"] == pytest.approx((rows.label == rows.prediction).mean())
    assert run.report["fairness"]["demographic_parity_gap"] == pytest.approx(gap)


def test_a_runs_own_config_repeats_it_and_another_seed_does_not(run, tmp_path):
    again = secure_dbfed.train(run.path / "config.toml", out=tmp_path / "again")
    reseeded = settings_of(run.path / "config.toml") | {"seed": 1}
    other = secure_dbfed.train(reseeded, out=tmp_path / "other")
    for name in ("config.toml", "model.safetensors", "predictions.csv", "report.json"):
        assert contents(again.path)[name] == contents(run.path)[name], name
    assert contents(other.path)["model.safetensors"] != contents(run.path)["model.safetensors"]


def test_paths_in_a_config_are_relative_to_the_file(tmp_path):
    on_file(tmp_path)
    text = 'data = "patients.csv"\ntarget = "outcome"\nsensitive = "sex"\nrounds = 1\n'
    (tmp_path / "mine.toml").write_text(text + "batch-size = 50\n")
    report = secure_dbfed.train(tmp_path / "mine.toml", out=tmp_path / "run").report
    assert (report["data"]["name"], report["training"]["batch_size"]) == ("patients.csv", 50)


def test_a_run_is_never_overwritten(copy):
    before = contents(copy)
    with pytest.raises(InputError, match="never overwritten"):
        secure_dbfed.train(copy / "config.toml", out=copy)
    assert contents(copy) == before


@pytest.mark.parametrize("out", ["", "patients.csv", "patients.csv/below"])
def test_the_users_own_files_are_never_overwritten(tmp_path, out):
    settings = on_file(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="another --out"):
        secure_dbfed.train(settings, out=tmp_path / out)
    assert contents(tmp_path) == before


def test_default_folders_do_not_collide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(3):
        fresh_path("dbfed").mkdir(parents=True)
    assert len(list((tmp_path / "runs").iterdir())) == 3


@pytest.mark.parametrize("name", ["model.safetensors", "report.json", "schema.toml"])
@pytest.mark.parametrize("content", [None, b"", b"{}", b"[]", b"\xff" * 64])
def test_a_lost_or_garbled_file_is_named(copy, name, content):
    (copy / name).unlink()
    if content is not None:
        (copy / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        secure_dbfed.load(copy).predict(patients(5))


@pytest.mark.parametrize(
    "damage",
    [lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]), lambda raw: raw.replace(b'"F32"', b'"I32"', 1)],
    ids=["one bit of a weight", "a type in the header"],
)
def test_damage_that_still_parses_is_noticed(copy, damage):
    model = copy / "model.safetensors"
    model.write_bytes(damage(model.read_bytes()))
    with pytest.raises(InputError, match="checksum"):
        secure_dbfed.load(copy).predict(patients(5))


@pytest.mark.parametrize("name", ["report.json", "run.json", "config.toml", "schema.toml"])
def test_a_newer_format_is_refused(copy, name):
    text = (copy / name).read_text()
    (copy / name).write_text(re.sub(r'(format_version(?:":| =) )\d', r"\g<1>17", text, count=1))
    with pytest.raises(InputError, match=r"version 17.*Upgrade"):
        secure_dbfed.resume(copy).predict(patients(5))


def test_a_newer_model_is_refused(copy):
    arrays, spec = read_arrays(copy / "model.safetensors", ModelSpec)
    write_arrays(copy / "model.safetensors", arrays, spec.model_copy(update={"format_version": 17}))
    with pytest.raises(InputError, match=r"version 17.*Upgrade"):
        secure_dbfed.load(copy).predict(patients(5))


def test_an_edited_schema_is_refused(copy):
    schema = copy / "schema.toml"
    schema.write_text(schema.read_text().replace('"east"', '"south"'))
    with pytest.raises(InputError, match="changed after training"):
        secure_dbfed.load(copy).predict(patients(5))


def test_the_manual_names_every_field_of_the_report(run):
    manual = (Path(__file__).parents[2] / "docs/report-json.md").read_text(encoding="utf-8")
    report = run.report
    fields = [
        *report,
        *report["fairness"],
        *report["groups"][0],
        *report["data"],
        *report["training"],
    ]
    assert [name for name in fields if not re.search(rf"`{name}(\[\])?`", manual)] == []


def test_the_files_that_may_be_shared_are_enough_to_predict(run, copy):
    for name in ("predictions.csv", "run.json", "checkpoint.safetensors"):
        (copy / name).unlink()
    np.testing.assert_array_equal(
        secure_dbfed.load(copy).predict(patients()), run.predict(patients())
    )
