"""Whole adaptations on files that differ by one person, from the files to the run folder."""

import pandas as pd
import pytest

import secure_dbfed
from secure_dbfed.adaptation import networks
from tests.adaptation.shifted import clinic, elsewhere, prepared
from tests.privacy.tape import LeakError, compare

SETTINGS = {"target": "outcome", "sensitive": "sex", "dp_epsilon": 8, "rounds": 3, "device": "cpu"}
SOURCE, TARGET = clinic(800), elsewhere(800)
SECRET = "Zellweger"
PEOPLE = 2, 3  # of whom one is trained on, and one is held out


@pytest.fixture(autouse=True)
def no_dropout(monkeypatch):
    """Its masks are secret draws for each row, which the two runs could not hold equal."""
    monkeypatch.setattr(networks._Dropout, "forward", lambda self, rows: rows)


def adapting(**settings):
    def start(tables):
        for name, table in zip(("old.csv", "new.csv"), tables, strict=True):
            table.to_csv(name, index=False)
        secure_dbfed.adapt(
            SETTINGS | settings, source="old.csv", target_domain="new.csv", out="run"
        )

    return start


def neighbour(side, *, held_out, **cells):
    """The source, at 0, or the target with a first row that falls in that part."""
    for seed in range(2, 100):
        tables = [SOURCE, TARGET]
        tables[side] = pd.concat([clinic(1, seed).assign(**cells), tables[side]])
        if prepared(*tables, sensitive="sex").domains[side].held_out[0] == held_out:
            return tables
    raise AssertionError("no row falls there")


@pytest.mark.slow
def test_a_training_row_and_a_test_row_at_a_source_and_at_a_target(tmp_path, monkeypatch):
    odd = {"ward": SECRET, "a": 1e9}
    neighbours = [neighbour(side, held_out=held, **odd) for side in (0, 1) for held in (0, 1)]
    neighbours.append(neighbour(1, held_out=True, sex=SECRET, outcome=SECRET))
    moved = compare(tmp_path, monkeypatch, adapting(), (SOURCE, TARGET), *neighbours)
    assert moved == {"survey", "client-0", "client-1", "test-0", "test-1"}


@pytest.mark.slow
def test_a_person_with_many_rows_in_both_domains(tmp_path, monkeypatch):
    tables = [
        table.assign(patient=[f"{name}{n // 2}" for n in range(len(table))])
        for name, table in (("s", SOURCE), ("t", TARGET))
    ]
    neighbours = (
        [pd.concat([clinic(25, 9).assign(patient=f"{SECRET}{n}"), table]) for table in tables]
        for n in PEOPLE
    )
    moved = compare(tmp_path, monkeypatch, adapting(person="patient"), tables, *neighbours)
    assert {name.split("-")[0] for name in moved} == {"survey", "client", "test"}


def test_exact_test_figures_are_found(tmp_path, monkeypatch):
    start, other = adapting(exact_test_counts=True), neighbour(1, held_out=True)
    with pytest.raises(LeakError, match="report"):
        compare(tmp_path, monkeypatch, start, (SOURCE, TARGET), other)
