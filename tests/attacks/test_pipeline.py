import shutil

import numpy as np
import pytest

import secure_dbfed
from secure_dbfed.attacks import pipeline
from secure_dbfed.core import counts
from secure_dbfed.data.survey import Survey
from secure_dbfed.runs import sources
from secure_dbfed.runs.sources import Supplied
from secure_dbfed.store.folder import RunFolder
from tests.attacks.audited import target_of
from tests.privacy import test_neighbouring_files as faults
from tests.runs.small_runs import contents
from tests.samples import COLUMNS, patients, triple

QUICK = {"dp_epsilon": 8, "rounds": 1, "clients": 2, "device": "cpu"}
SOUND = dict.fromkeys(pipeline.LEAKS, "no-leak-found")
EXPORT = pipeline.export_onnx


@pytest.fixture(autouse=True)
def no_export(monkeypatch):
    """It takes seconds, so only one test has it."""
    monkeypatch.setattr(pipeline, "export_onnx", lambda *_, **__: None)


def findings_of(run, **rows):
    folder = RunFolder(run.path)
    return pipeline.pipeline_findings(
        target_of(run, **rows), folder, Supplied(**rows), folder.private, 0.001
    )


def audited(run, **rows):
    return {finding["check"]: finding["verdict"] for finding in findings_of(run, **rows)}


def on_file(folder, table=None, **settings):
    (patients(1500) if table is None else table).to_csv(folder / "patients.csv", index=False)
    settings = QUICK | COLUMNS | {"data": folder / "patients.csv"} | settings
    return secure_dbfed.train(settings, out=folder / "run")


def test_a_default_run_has_no_leak_and_is_neither_changed_nor_charged(tmp_path):
    run = on_file(tmp_path, budget=tmp_path / "budget.json", lifetime_epsilon=100, validation=0.1)
    before = contents(tmp_path)
    found = {finding["check"]: finding for finding in findings_of(run)}
    assert {check: finding["verdict"] for check, finding in found.items()} == SOUND
    assert found["secrets"]["control_score"] == 1  # both the name and the number
    assert contents(tmp_path) == before


def noise_that_is_only_stated(patch):
    patch.setattr(counts, "laplace", lambda exact, epsilon: exact)


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (faults.split_by_position, "placement"),
        (faults.exact_schema, "secrets"),
        (faults.exact_counts, "counts"),
        (noise_that_is_only_stated, "counts"),
        (faults.one_folder, "files"),
    ],
)
def test_a_planted_fault_is_found_by_its_own_check(tmp_path, monkeypatch, fault, check):
    fault(monkeypatch)
    assert audited(on_file(tmp_path)) == SOUND | {check: "leak"}


def test_exact_test_figures_are_a_leak_though_they_were_asked_for(tmp_path):
    assert audited(on_file(tmp_path, exact_test_counts=True)) == SOUND | {"test-figures": "leak"}


@pytest.mark.slow
def test_the_export_is_searched_too(tmp_path, monkeypatch):
    def telling(run, out, **options):
        EXPORT(run, out, **options)
        out.write_bytes(out.read_bytes() + b"ab" * 12)

    names = ("ab" * n for n in range(12, 6, -1))
    monkeypatch.setattr("secure_dbfed.attacks.neighbours._fresh_name", names.__next__)
    monkeypatch.setattr(pipeline, "export_onnx", telling)
    assert audited(on_file(tmp_path))["secrets"] == "leak"


@pytest.mark.slow
def test_people_at_sites_that_a_column_names(tmp_path):
    table = patients(3000).assign(patient=[f"p{n // 2}" for n in range(3000)])
    run = on_file(tmp_path, table, person="patient", partition="column:ward", clients=None)
    assert audited(run) == SOUND


@pytest.mark.slow
def test_several_data_frames_with_identifiers_and_a_test_frame(tmp_path):
    def frame(seed):
        return patients(700, seed).assign(patient_id=np.arange(700) + 1000 * (seed + 1))

    rows = {"data": {"north": frame(0), "south": frame(1)}, "test": frame(2)}
    run = secure_dbfed.train(QUICK | COLUMNS, out=tmp_path / "run", **rows)
    assert audited(run, **rows) == SOUND | {"placement": "not-applicable"}


@pytest.mark.slow
def test_tensors_have_all_but_the_secrets(tmp_path):
    run = secure_dbfed.train(QUICK, data=triple(1500), out=tmp_path / "run")
    assert audited(run, data=triple(1500)) == SOUND | {"secrets": "not-applicable"}


@pytest.mark.slow
def test_images_get_no_clean_bill_but_their_folder_is_searched(tmp_path):
    run = secure_dbfed.train(QUICK | {"dataset": "digits", "model": "linear"}, out=tmp_path / "run")
    shutil.copy(RunFolder(run.path).predictions, run.path / "notes.txt")
    assert audited(run) == dict.fromkeys(SOUND, "inconclusive") | {"files": "leak"}


@pytest.mark.slow
def test_a_run_of_an_earlier_release_gets_the_verdicts_of_what_it_did(tmp_path, monkeypatch):
    split_of = sources.split_of
    with monkeypatch.context() as patch:
        patch.setattr(
            sources, "split_of", lambda c, *_: split_of(c, None, Survey(by_position=True))
        )
        faults.one_folder(patch)
        run = on_file(tmp_path)
    assert audited(run) == dict.fromkeys(SOUND, "leak") | {"secrets": "inconclusive"}
