"""Whole runs on two files that differ by one person, from the file to the run folder."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import secure_dbfed
from secure_dbfed.data import drafting, hashing, tabular
from secure_dbfed.data.faults import Faults
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.survey import Survey
from secure_dbfed.runs.survey import PrivateSurveyor
from secure_dbfed.store.folder import RunFolder
from tests.data.images import layouts
from tests.privacy.kit import ledgers_of
from tests.privacy.tape import LeakError, compare
from tests.samples import COLUMNS, patients, triple

ROWS = 3000
QUICK = {"dp_epsilon": 8, "rounds": 2, "local_steps": 2, "device": "cpu"}
TABLE = QUICK | COLUMNS | {"data": "patients.csv", "clients": 3}
USUAL = {"age": 57, "dose": 2.345, "ward": "west", "sex": "Male", "outcome": "yes"}
SMALL_IMAGES = {"model": "cnn", "image_size": 8, "clients": 2, "rounds": 1, "local_steps": 1}
ADDITIVE = {"model": "additive", "local_steps": 1}
SECRET = "Zellweger"
EXACT_TESTS = {"exact_test_counts": True}
AGES, PEOPLE = (50, 52, 56), (2, 3)  # whose hashes fall into every part


def with_first(table, count=1, **cells):
    first = pd.DataFrame([USUAL | cells] * count)
    first["age"] += np.arange(count) % 30
    return pd.concat([first, table], ignore_index=True)


def on_table(settings):
    def start(table):
        table.to_csv("patients.csv", index=False)
        secure_dbfed.train(settings, out="run")

    return start


def on_two_files(settings):
    def start(tables):
        tables[1].to_csv("test.csv", index=False)
        on_table(settings | {"test": "test.csv"})(tables[0])

    return start


def parts_of(ledgers):
    return {name.split("-")[0] for name in ledgers}


def first_rows(tmp_path, monkeypatch, settings=TABLE, ages=(57,)):
    table = patients(ROWS)
    neighbours = (with_first(table, age=age) for age in ages)
    return compare(tmp_path, monkeypatch, on_table(settings), table, *neighbours)


def odd_rows(tmp_path, monkeypatch, *oddities, tested=False, settings=TABLE):
    table, test = patients(ROWS), patients(900, seed=1)
    neighbours = (
        (table, with_first(test, **cells)) if tested else (with_first(table, **cells), test)
        for cells in oddities
    )
    return compare(tmp_path, monkeypatch, on_two_files(settings), (table, test), *neighbours)


@pytest.mark.slow
def test_a_first_row_in_each_part_of_a_run_with_every_stage(tmp_path, monkeypatch):
    stages = {"fair": "equalized-odds", "validation": 0.3, "patience": 1, "rounds": 3}
    moved = first_rows(tmp_path, monkeypatch, TABLE | stages, AGES)
    assert parts_of(moved) == {"survey", "client", "validation", "test"}


def test_the_sums_and_the_effects_of_an_additive_model(tmp_path, monkeypatch):
    settings = TABLE | ADDITIVE | {"fair": "demographic-parity", "monotone": {"age": "up"}}
    oddities = {"age": 10**9, "dose": None, "ward": SECRET}, {"sex": None}
    assert "client" in parts_of(odd_rows(tmp_path, monkeypatch, *oddities, settings=settings))
    assert (tmp_path / "run/effects.csv").exists()
    paid = {charge.what for charge in ledgers_of(tmp_path / "run")[0].charges()}
    assert {"column-histogram", "proxy-counts", "fair-histogram", "fair-checks"} <= paid


def test_a_first_row_under_an_uneven_partition(tmp_path, monkeypatch):
    moved = first_rows(tmp_path, monkeypatch, TABLE | {"partition": "dirichlet:0.5"})
    assert "client" in parts_of(moved)


ODDITIES = {
    "values": [{"dose": 1e12}, {"dose": -7.5}, {"dose": None}, {"dose": SECRET}],
    "a category": [{"ward": SECRET}, {"ward": "WEST "}],
    "a class": [{"outcome": SECRET}, {"outcome": None}],
    "a group": [{"sex": SECRET}, {"sex": None}],
}


@pytest.mark.parametrize("oddities", ODDITIES.values(), ids=ODDITIES)
def test_a_row_with_something_new(tmp_path, monkeypatch, oddities):
    assert parts_of(odd_rows(tmp_path, monkeypatch, *oddities)) <= {"survey", "client"}


def test_a_test_row(tmp_path, monkeypatch):
    oddities = {}, {"dose": 1e12, "ward": SECRET}, {"sex": SECRET}, {"outcome": SECRET}
    oddities += ({"sex": None},)
    assert parts_of(odd_rows(tmp_path, monkeypatch, *oddities, tested=True)) == {"test"}


def test_a_row_beside_limits_far_codes_dates_and_padded_codes(tmp_path, monkeypatch):
    steps, usual = np.arange(ROWS), {"stay": "3", "seen": "02/03/2021", "code": "38"}
    table = patients(ROWS).assign(
        stay=np.select([steps % 4 == 0, steps % 4 == 1], ["9999", ">40"], (steps % 41).astype(str)),
        seen=pd.date_range("2015-01-01", periods=ROWS).strftime("%d/%m/%Y"),
        code=np.resize(["038", "38", "V57"], ROWS),
    )
    oddities = {"stay": "999999", "seen": "01/31/2020", "code": "0038"}, {"stay": "<1"}
    neighbours = (with_first(table, **usual | cells) for cells in oddities)
    assert "survey" in compare(tmp_path, monkeypatch, on_table(TABLE), table, *neighbours)


def test_equal_rows_that_are_spelt_differently(tmp_path, monkeypatch):
    table = patients(ROWS).assign(dose=1)
    table["ward"] = table["ward"].where(table.index % 2 == 0, table["ward"].str.title())
    table["age"] = 57 + table["age"] % 2
    neighbour = with_first(table, dose=1)
    assert compare(tmp_path, monkeypatch, on_table(TABLE), table, neighbour)


def test_an_empty_cell_among_long_whole_numbers_in_a_data_frame(tmp_path, monkeypatch):
    def start(frame):
        secure_dbfed.train(QUICK | COLUMNS | {"person": "none"}, data=frame, out="run")

    steps = np.arange(ROWS)
    table = patients(ROWS).assign(code=17_000_000_001 + steps % 3, stamp=17 * 10**17 + steps * 7919)
    assert compare(tmp_path, monkeypatch, start, table, with_first(table))


def test_an_index_and_a_note_in_columns_without_a_name(tmp_path, monkeypatch):
    def start(table):
        table[["note", *USUAL]].rename(columns={"note": " "}).to_csv("patients.csv")
        secure_dbfed.train(TABLE, out="run")

    table = patients(ROWS).assign(note="")
    assert compare(tmp_path, monkeypatch, start, table, with_first(table, note=SECRET))


def test_the_one_test_row_that_names_a_training_site(tmp_path, monkeypatch):
    start = on_two_files(TABLE | {"clients": None, "partition": "column:ward"})
    table, test = patients(ROWS), patients(900, seed=1).assign(ward="elsewhere")
    moved = compare(tmp_path, monkeypatch, start, (table, test), (table, with_first(test)))
    assert parts_of(moved) == {"test"}


def test_a_new_site(tmp_path, monkeypatch):
    settings, table = TABLE | {"clients": None, "partition": "column:ward"}, patients(ROWS)
    neighbours = (with_first(table, ward=ward) for ward in (SECRET, "West"))
    assert "survey" in compare(tmp_path, monkeypatch, on_table(settings), table, *neighbours)


@pytest.mark.parametrize("model", [{}, ADDITIVE], ids=["network", "additive"])
def test_a_person_with_fifty_rows_at_several_sites(tmp_path, monkeypatch, model):
    table = patients(ROWS).assign(patient=[f"p{n // 2}" for n in range(ROWS)])
    visits = patients(50, seed=3).assign(patient=SECRET)
    settings = TABLE | model | {"clients": None, "partition": "column:ward", "person": "patient"}
    neighbours = (pd.concat([visits.assign(patient=f"{SECRET}{n}"), table]) for n in PEOPLE)
    moved = compare(tmp_path, monkeypatch, on_table(settings), table, *neighbours)
    assert parts_of(moved) == {"survey", "client", "test"}


@pytest.mark.slow
def test_a_row_or_a_person_of_a_site_that_is_left_out(tmp_path, monkeypatch):
    table = patients(ROWS).assign(patient=[f"p{n}" for n in range(ROWS)])
    settings = TABLE | ADDITIVE | {"clients": None, "partition": "column:ward", "person": "patient"}
    visits = patients(50, seed=3).assign(patient=SECRET, dose=1e9)
    tested = pd.concat([visits.assign(ward="WEST", sex=SECRET), table])
    start = on_table(settings | {"test_site": "west"})
    moved = compare(tmp_path, monkeypatch, start, table, tested, pd.concat([visits, table]))
    assert parts_of(moved) == {"survey", "client", "test"}
    assert secure_dbfed.load(tmp_path / "run").report["tested_on"]["drift"]


@pytest.mark.slow
def test_a_later_row_and_a_person_on_both_sides_of_the_date(tmp_path, monkeypatch):
    days = pd.date_range("2015-01-01", periods=ROWS).strftime("%d/%m/%Y")
    table = patients(ROWS).assign(seen=days, patient=[f"p{n}" for n in range(ROWS)])
    visits = patients(50, seed=3).assign(patient=SECRET, dose=1e9)
    neighbours = (
        pd.concat([visits.assign(seen=np.resize(seen, 50)), table])[table.columns]
        for seen in (["01/02/2030"], ["01/02/2016", "01/02/2030"], ["", "01/02/2030"])
    )
    start = on_table(TABLE | {"person": "patient", "test_after": "seen=2020-06-30"})
    moved = compare(tmp_path, monkeypatch, start, table, *neighbours)
    assert parts_of(moved) == {"survey", "client", "test"}
    assert secure_dbfed.load(tmp_path / "run").report["tested_on"]["drift"]


@pytest.mark.slow
def test_a_person_on_whom_an_existing_model_is_validated(tmp_path, monkeypatch):
    settings = QUICK | COLUMNS | ADDITIVE | {"fair": "demographic-parity"}
    model = secure_dbfed.train(settings, data=patients(ROWS, seed=1), out=tmp_path / "model").path

    def start(table):
        secure_dbfed.validate(model, {"dp_epsilon": 8, "person": "patient"}, data=table, out="run")

    table = patients(ROWS).assign(patient=[f"p{n // 2}" for n in range(ROWS)])
    visits = patients(50, seed=3).assign(patient=SECRET)
    oddities = {}, {"dose": 1e12, "ward": SECRET, "sex": SECRET}, {"sex": None, "age": None}
    neighbours = (pd.concat([visits.assign(**cells), table]) for cells in oddities)
    assert compare(tmp_path, monkeypatch, start, table, *neighbours) == {"survey", "client-0"}
    assert secure_dbfed.load(tmp_path / "run").report["tested_on"]["drift"]


@pytest.mark.slow
def test_a_person_in_a_description(tmp_path, monkeypatch):
    roles = COLUMNS | {"dp_epsilon": 8, "person": "patient", "partition": "column:site"}

    def start(table):
        secure_dbfed.describe(roles, data=table, out="run")

    table = patients(ROWS).assign(patient=[f"p{n // 2}" for n in range(ROWS)])
    table["site"] = np.resize([*"aabbcc"], ROWS)
    visits = patients(50, seed=3).assign(patient=SECRET, site="a")
    oddities = {}, {"dose": 1e12, "ward": SECRET, "sex": SECRET}, {"sex": None, "age": None}
    neighbours = (pd.concat([visits.assign(**cells), table]) for cells in oddities)
    assert parts_of(compare(tmp_path, monkeypatch, start, table, *neighbours)) >= {"client"}
    made = {one["what"] for one in report_in(tmp_path)["privacy"]["clients"][0]["releases"]}
    assert {"cohort-medians", "cohort-moments", "site-check-trends"} <= made


def report_in(folder):
    return json.loads((folder / "run/report.json").read_text())


def test_a_tensor_row_with_an_extreme_value_and_a_new_class_and_group(tmp_path, monkeypatch):
    def start(rows):
        secure_dbfed.train(QUICK, data=rows, out="run")

    rows = triple(ROWS)
    added = [(1e6, 1, 1), (1e7, 1, 0), (0.5, 2, 0), (0.25, 0, 2)]
    neighbours = (
        tuple(
            torch.cat([torch.full_like(own[:1], cell), own])
            for cell, own in zip(row, rows, strict=True)
        )
        for row in added
    )
    assert "client" in parts_of(compare(tmp_path, monkeypatch, start, rows, *neighbours))


@pytest.mark.slow
def test_a_first_image_of_a_new_class_or_group(tmp_path, monkeypatch):
    header, *lines = layouts.own_table(tmp_path, 600).read_text().splitlines()
    layouts.picture(tmp_path / "scans" / f"{SECRET}.png", 9999, size=(30, 20))
    roles = {"data": "labels.csv", "target": "finding", "sensitive": "sex"}

    def start(first):
        (tmp_path / "labels.csv").write_text("\n".join([header, *first, *lines]))
        secure_dbfed.train(QUICK | roles | SMALL_IMAGES, out="run")

    rests = "lesion,F,A,1e9", f"{SECRET},F,A,60", f"clear,{SECRET},A,60"
    neighbours = ([f"scans/{SECRET}.png,{rest}"] for rest in rests)
    assert compare(tmp_path, monkeypatch, start, [], *neighbours) - {"survey"}


@pytest.mark.slow
def test_a_test_image_that_is_also_trained_on(tmp_path, monkeypatch):
    layouts.own_table(tmp_path, 400)
    header, *lines = layouts.own_table(tmp_path, 40, 1000, "test.csv").read_text().splitlines()
    files = {"data": "labels.csv", "test": "test.csv", "target": "finding", "sensitive": "sex"}

    def start(first):
        (tmp_path / "test.csv").write_text("\n".join([header, *first, *lines]))
        secure_dbfed.train(QUICK | files | SMALL_IMAGES, out="run")

    moved = compare(tmp_path, monkeypatch, start, [], ["scans/0.png,clear,F,A,60"])
    assert parts_of(moved) == {"test"}


@pytest.mark.slow
def test_a_planted_patient_is_in_no_file_of_the_run_folder_or_the_export(tmp_path):
    planted = {"ward": SECRET, "dose": 987654.25}
    table = with_first(patients(ROWS), **planted)
    run = secure_dbfed.train(
        COLUMNS | {"dp_epsilon": 1}, data=table, test=patients(600, 1), out=tmp_path / "run"
    )
    secure_dbfed.export_onnx(run, tmp_path / "run" / "model.onnx")
    traces = SECRET.encode(), SECRET.lower().encode(), b"98765", np.float32(987654.25).tobytes()
    for path in (tmp_path / "run").iterdir():
        assert not [trace for trace in traces if trace in path.read_bytes()], path
    assert max(column.max or 0 for column in Schema.read(run.path / "schema.toml").columns) < 1000
    assert len(run.report["privacy"]["not_covered"]) <= 5


def split_by_position(patch):
    patch.setattr(
        tabular, "row_hashes", lambda table, *_, **__: hashing.mixed(np.arange(len(table)), 0)
    )


def exact_schema(patch):
    def draft(self, survey, schema, tables, people, notices):
        exact = drafting.complete(schema, tables, notices, Faults())
        groups = exact.column(*exact.sensitive)  # the test rows may have others
        return survey, exact.replacing(groups.model_copy(update={"pooled": True}))

    patch.setattr(PrivateSurveyor, "draft", draft)


def exact_counts(patch):
    def count(self, names, sites):
        return Survey(sizes=dict(zip(names, np.bincount(sites).tolist(), strict=True)))

    patch.setattr(PrivateSurveyor, "count", count)


def one_folder(patch):
    prepare = RunFolder.prepare
    patch.setattr(RunFolder, "prepare", lambda self, split: prepare(self, split=False))


@pytest.mark.parametrize("fault", [split_by_position, exact_counts, one_folder])
@pytest.mark.slow
def test_a_planted_leak_of_a_first_row_is_found(tmp_path, monkeypatch, fault):
    fault(monkeypatch)
    with pytest.raises(LeakError):
        first_rows(tmp_path, monkeypatch)


def test_a_schema_from_exact_rows_is_found(tmp_path, monkeypatch):
    exact_schema(monkeypatch)
    with pytest.raises(LeakError):
        odd_rows(tmp_path, monkeypatch, *ODDITIES["a category"])


def test_exact_test_figures_are_found(tmp_path, monkeypatch):
    with pytest.raises(LeakError, match="differs"):
        odd_rows(tmp_path, monkeypatch, {}, tested=True, settings=TABLE | EXACT_TESTS)
