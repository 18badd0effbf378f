"""New rows in which an input is empty or out of range throughout are refused until accepted."""

from contextlib import nullcontext

import numpy as np
import pytest

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.data.reading import ReadOptions, read_table
from secure_dbfed.data.schema import Schema
from secure_dbfed.inference.changed_columns import check_columns
from tests.cli.calling import document, refusal, succeeds
from tests.deploy.parties import SCHEMA
from tests.samples import COLUMNS, patients


def with_lab(rows, seed):
    """A test that few patients get, and a code of which most values are rare."""
    table, generator = patients(rows, seed), np.random.default_rng(seed)
    lab = np.where(generator.random(rows) < 0.05, generator.uniform(1, 9, rows), np.nan)
    rare = np.char.add("V", generator.integers(10**6, size=rows).astype(str))
    return table.assign(lab=lab, code=np.where(generator.random(rows) < 0.08, "E88", rare))


NEW = with_lab(600, 1)
FAULTS = {
    "empty": {"dose": None},
    "marked as missing": {"ward": "?"},
    "all but empty": {"dose": NEW.dose.where(NEW.index < 5)},
    "another unit": {"dose": NEW.dose * 1000},
    "other codes": {"ward": NEW.ward.str[0]},
}


@pytest.fixture(scope="module", params=[None, 8])
def run(request, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("run"), with_lab(6000, 0)
    entries = [f'{{name = "{name}"' + ', type = "category"' * (name == "code") for name in rows]
    (folder / "open.toml").write_text(f"columns = [{'}, '.join(entries)}}}]")
    settings = {"schema": folder / "open.toml", "rounds": 2, "dp_epsilon": request.param}
    return secure_dbfed.train(COLUMNS | settings, data=rows, out=folder / "run")


@pytest.mark.parametrize("fault", FAULTS)
def test_every_way_to_use_a_model_refuses_until_the_column_is_accepted(run, fault):
    rows, [name] = NEW.assign(**FAULTS[fault]), FAULTS[fault]
    uses = [
        lambda **given: run.predict(rows, **given),
        lambda **given: run.predict_proba(rows, **given),
        lambda **given: run.estimator(**given).predict(rows),
    ]
    for use in uses:
        with pytest.raises(InputError, match=f"--accept {name} "):
            use(accept=["age"])
        assert len(use(accept=[name.upper()])) == len(use(accept="all")) == len(rows)


@pytest.mark.parametrize("groups", [{}, {"sensitive": "ward"}])
def test_an_evaluation_says_that_a_column_was_accepted(run, groups):
    with pytest.raises(InputError, match="--accept dose"):
        run.evaluate(NEW.assign(dose=None), **groups)
    report = run.evaluate(NEW.assign(dose=None), accept="dose", **groups)
    assert "changed-columns" in [notice["code"] for notice in report["notices"]]


def test_the_commands_take_the_option(run, tmp_path):
    NEW.assign(dose=None).to_csv(file := tmp_path / "new.csv", index=False)
    for verb in "predict", "evaluate":
        assert "'dose' is empty" in refusal(verb, run.path, "--data", file)
        assert "'dose'" in succeeds(verb, run.path, "--data", file, "--accept", "dose").stderr
    assert "Did you mean 'dose'" in refusal("predict", run.path, "--data", file, "--accept", "doze")
    assert (
        len(document("predict", run.path, "--data", file, "--accept", "all")["predictions"]) == 600
    )


def test_what_was_ordinary_in_training_passes(run, caplog):
    assert len(run.predict(NEW)) == 600
    assert len(run.predict(NEW[:9].assign(dose=None, ward="roof"))) == 9
    assert len(run.predict(NEW[:100].assign(lab=None, code="V0"))) == 100
    assert "'lab'" not in caplog.text
    assert len(run.predict(NEW.assign(lab=None))) == 600 and "'lab'" in caplog.text
    for changed in {"lab": NEW.lab * 88.4}, {"code": "V0"}, {"code": None}:
        with pytest.raises(InputError, match="--accept"):
            run.predict(NEW.assign(**changed))


def test_exact_coverage_enters_no_schema_and_no_private_run(run):
    exact = run.report["data"].get("coverage")
    noised = Schema.read(run.path / "schema.toml").column("lab").filled
    assert (exact if run.report["privacy"] else noised) is None
    assert (noised or exact["lab"]["filled"]) == pytest.approx(0.05, abs=0.025)


@pytest.mark.parametrize(
    ("cells", "stated", "refused"),
    [
        ({"dose": [None] * 10}, {}, True),
        ({"dose": [None] * 9}, {}, False),
        ({"dose": [None] * 599 + [1]}, {}, False),
        ({"dose": [None] * 25}, {"filled": 0.5}, True),
        ({"dose": [None] * 24}, {"filled": 0.5}, False),
        ({"dose": [None] * 600}, {"filled": 0.4}, False),
        ({"dose": [5000] * 18 + [1, 2]}, {}, True),
        ({"dose": [5000] * 17 + [1, 2, 3]}, {}, False),
        ({"ward": ["w"] * 18 + ["west"] * 2}, {}, True),
        ({"ward": ["w"] * 18 + ["west"] * 2}, {"pooled": True}, False),
        ({"ward": ["w"] * 10}, {"pooled": True}, True),
    ],
)
def test_a_declared_schema_knows_only_what_it_states(cells, stated, refused):
    schema = SCHEMA.replacing(SCHEMA.column(*cells).model_copy(update=stated))
    table = read_table(NEW[: len(*cells.values())].assign(**cells), ReadOptions())
    with pytest.raises(InputError, match="--accept") if refused else nullcontext():
        check_columns(table, schema, {}, None, ())
