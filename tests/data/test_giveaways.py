"""An input that alone gives the target away is named, and no other is."""

import numpy as np
import pytest

import secure_dbfed
from secure_dbfed.data import adult
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.giveaways import giveaways
from secure_dbfed.data.preparation import ColumnChoices, settle_schema
from secure_dbfed.data.reading import ReadOptions, read_table
from secure_dbfed.data.schema import Schema
from tests.samples import COLUMNS, patients


def named(rows):
    tables = [read_table(rows, ReadOptions())]
    schema = settle_schema(tables, None, ColumnChoices("outcome", ["sex"]), Notices())
    return giveaways(tables, schema)


@pytest.mark.parametrize("share", [0.5, 0.01])
def test_each_kind_of_leak_is_named(share):
    rows, generator = patients(6000), np.random.default_rng(1)
    level, amount = generator.random(6000), generator.lognormal(3, 1, 6000).round(2)
    yes = level < share
    mistaken = generator.random(6000) < share / 25
    leaks = {
        "status": np.where(yes ^ mistaken, "expired", generator.choice(["home", "moved"], 6000)),
        "day_of_death": np.where(yes, amount, np.nan),
        "fees": yes * amount,
        "level": level,
    }
    harmless = {
        "strong": yes * 2 + generator.normal(size=6000),
        "many": generator.integers(600, size=6000).astype(str).astype(object) + "x",
    }
    assert named(rows.assign(outcome=yes, **leaks, **harmless)) == list(leaks)


def test_the_number_that_classes_were_cut_from_is_named():
    rows = patients(1000)
    assert named(rows.assign(outcome=np.digitize(rows.age, [35, 50, 70]))) == ["age"]


def test_ordinary_tables_have_none():
    schema = Schema.read(adult.SCHEMA)
    assert not giveaways([read_table(adult.TRAIN, ReadOptions(columns=schema.names))], schema)
    assert not any(named(patients(rows, seed)) for rows in (30, 60, 200) for seed in range(5))


@pytest.mark.parametrize("epsilon", [None, 8])
def test_only_a_run_without_dp_records_it(tmp_path, caplog, epsilon):
    rows = patients(1500)
    rows["discharge"] = rows.outcome.map({"yes": "expired", "no": "home"})
    settings = COLUMNS | {"rounds": 1, "dp_epsilon": epsilon}
    run = secure_dbfed.train(settings, data=rows, out=tmp_path / "run")
    found = [one for one in run.report["notices"] if one["code"] == "target-given-away"]
    if epsilon is None:
        assert "'discharge'" in found[0]["text"]
        return
    (warning,) = [text for text in caplog.messages if "'discharge'" in text]
    assert not found
    assert not any(warning[-60:].encode() in path.read_bytes() for path in run.path.iterdir())
