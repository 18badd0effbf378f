"""Whole sweeps on two files that differ by one row, from the file to the sweep's folder."""

import pytest

import secure_dbfed
from secure_dbfed.sweeps import validation
from secure_dbfed.sweeps.report import plots
from tests.privacy.tape import LeakError, compare
from tests.privacy.test_neighbouring_files import AGES, ROWS, TABLE, parts_of, with_first
from tests.samples import patients

SWEEP = TABLE | {"method": "dbfed", "seeds": 1, "validation": 0.3, "max_gap": [0.05, 0.2]}


def first_rows(tmp_path, monkeypatch, settings, ages):
    def start(table):
        table.to_csv("patients.csv", index=False)
        assert not secure_dbfed.sweep(settings, out="run").report["failures"]

    monkeypatch.setattr(plots, "figures", lambda _: {})  # slow, and drawn from report.json alone
    table = patients(ROWS)
    neighbours = (with_first(table, age=age) for age in ages)
    return parts_of(compare(tmp_path, monkeypatch, start, table, *neighbours))


@pytest.mark.slow
def test_a_first_row_in_each_part(tmp_path, monkeypatch):
    moved = first_rows(tmp_path, monkeypatch, SWEEP, AGES)
    assert moved == {"survey", "client", "validation", "test"}


@pytest.mark.slow
def test_exact_validation_figures_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "held_out_releases", lambda *_: {})
    with pytest.raises(LeakError, match=r"report\.json"):
        first_rows(tmp_path, monkeypatch, SWEEP | {"max_gap": None}, AGES)
