"""An exported model gives what `predict` gives."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from torch import nn

import secure_dbfed
from secure_dbfed import InputError
from secure_dbfed.data.encoding import at_resolution, encode_inputs
from secure_dbfed.data.reading import ReadOptions, read_table
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.export.scorer import Encoder
from tests.cli.calling import refusal, succeeds
from tests.samples import COLUMNS, patients, triple

PARITY = {"fair": "demographic-parity", "max_gap": 0.03}
WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "secure_dbfed", "onnx", "pandas"]))
import numpy as np, onnxruntime
cells = {n: v.astype(object) if v.dtype.kind == "U" else v for n, v in np.load("in.npz").items()}
scores, prediction = onnxruntime.InferenceSession("model.onnx").run(["scores", "prediction"], cells)
np.savez("out.npz", scores=scores, prediction=prediction.astype(str))
"""


def clinic(rows, seed=0, classes=2):
    table, generator = patients(rows, seed), np.random.default_rng(seed)
    table["cost"] = generator.lognormal(6, 2, rows).round()
    table["height"] = generator.normal(165 + 12 * (table.sex == "Male"), 6).round()
    if classes > 2:
        table["outcome"] = np.digitize(table.age + 8 * (table.sex == "Male"), [45, 70])
    return table


def awkward(classes=2):
    """New rows with missing, unknown, respelled and out-of-range cells."""
    table = clinic(600, 1, classes).astype({"age": float})
    table.loc[::7, "age"], table.loc[::11, "cost"], table.loc[::13, "dose"] = np.nan, 1e12, -99
    table.loc[::5, "ward"] = np.resize(["", "roof", "WEST", " east", "North.", "?", "NA"], 120)
    return table


def feed(session, table):
    kinds = {"tensor(string)": object, "tensor(double)": np.float64, "tensor(float)": np.float32}
    return {one.name: table[one.name].to_numpy(kinds[one.type]) for one in session.get_inputs()}


def exported(run, folder, **options):
    return onnxruntime.InferenceSession(
        secure_dbfed.export_onnx(run, folder / "model.onnx", **options)
    )


def assert_same(found, run, rows, **options):
    np.testing.assert_allclose(found[0], run.predict_proba(rows, **options), atol=1e-4)
    assert found[1].tolist() == run.predict(rows, **options).tolist()


@pytest.mark.slow
def test_a_private_model_with_a_rule_is_scored_without_torch(tmp_path):
    settings = (
        COLUMNS | PARITY | {"dp_epsilon": 8, "missing": "-99", "rounds": 20, "local_steps": 1}
    )
    run = secure_dbfed.train(settings, out=tmp_path / "run", data=clinic(6000))
    assert "fine_knots" in (run.path / "schema.toml").read_text()
    assert succeeds("export", run.path, "--out", tmp_path / "model.onnx").stdout == ""
    session, rows = onnxruntime.InferenceSession(tmp_path / "model.onnx"), awkward()
    inputs = {one.name: one.shape for one in session.get_inputs()}
    assert inputs == {name: ["rows"] for name in ("age", "dose", "ward", "cost", "height")}

    cells = {n: v.astype(str) if v.dtype == object else v for n, v in feed(session, rows).items()}
    np.savez(tmp_path / "in.npz", **cells)
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, check=True)
    found = np.load(tmp_path / "out.npz")
    assert_same([found["scores"], found["prediction"]], run, rows)
    assert (run.classes_[found["scores"].argmax(1)] != found["prediction"]).any()  # the rule acts
    assert_same(session.run(None, feed(session, rows[:1])), run, rows[:1])
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()
    assert "never overwritten" in refusal("export", run.path, "--out", tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "settings"),
    [
        (2, {"min_recall": 0.9, "model": "linear"}),
        (2, {"calibrate": False, "slice_rule": "summed-logits", "rounds": 3}),
        (3, {"group_priors": 1, "sensitive": ["sex", "height"], "bins": {"height": 180}}),
        (3, {"select_share": 0.1, "positive_label": "2"}),
        (
            3,
            {
                "fair": "demographic-parity",
                "max_gap": 0.01,
                "select_share": 0.2,
                "positive_label": "2",
            },
        ),
        (3, PARITY | {"known_group": True}),
        (
            2,
            PARITY | {"known_group": True, "sensitive": ["sex", "height"], "bins": {"height": 170}},
        ),
    ],
)
def test_every_kind_of_decision_is_inside(tmp_path, classes, settings):
    table = clinic(1500, 0, classes)
    if classes > 2:  # a rule is applied only where the model treats the groups differently
        table = table[(table.sex == "Female") | (table.age > 35)]
    run = secure_dbfed.train(COLUMNS | settings, out=tmp_path / "run", data=table)
    assert "fair" not in settings or run.report["fair_target"]["applied"]
    session, rows = exported(run, tmp_path), awkward(classes)
    assert_same(session.run(None, feed(session, rows)), run, rows)
    if settings.get("known_group"):
        for blank in rows.assign(sex=""), rows.assign(height=rows.height.where(rows.index % 2 > 0)):
            assert_same(session.run(None, feed(session, blank)), run, blank)
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, feed(session, rows.assign(sex="neither")))


@pytest.mark.slow
def test_the_bends_for_equalised_odds_are_inside(tmp_path):
    table = clinic(6000)
    blurred = (table.sex == "Male") & (table.index % 5 == 0)
    table.loc[blurred, "outcome"] = table.outcome[blurred].to_numpy()[::-1]
    settings = {"fair": "equalized-odds", "known_group": True, "model": "additive"}
    run = secure_dbfed.train(COLUMNS | settings, out=tmp_path / "run", data=table)
    assert run._stored.spec.rule.bends
    session, rows = exported(run, tmp_path), awkward()
    assert_same(session.run(None, feed(session, rows)), run, rows)


@pytest.mark.slow
def test_images_and_own_networks_take_a_tensor(tmp_path):
    run = secure_dbfed.train({"dataset": "digits", "rounds": 2}, out=tmp_path / "digits")
    pixels = torch.rand(20, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    assert_same(exported(run, tmp_path).run(None, {"pixels": pixels.numpy()}), run, pixels)

    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))
    settings = {"method": "local", "clients": 2, "rounds": 2}
    run, rows = (
        secure_dbfed.train(settings, out=tmp_path / "own", data=triple(), model=model),
        triple(9)[0],
    )
    session = exported(run, tmp_path / "own", client=1)
    assert_same(session.run(None, {"inputs": rows.numpy()}), run, rows, client=1)


@pytest.mark.parametrize("scaling", [None, "bounds", "log", "unit-length", "log-unit-length"])
@pytest.mark.parametrize("seed", range(3))
def test_the_encoder_equals_the_reference(scaling, seed):
    generator = np.random.default_rng(seed)
    columns = (
        Column(name="a", type="number", min=-5, max=generator.uniform(0, 50)),
        Column(name="b", type="category", categories=("x", "y")),
        Column(name="c", type="number", min=1, max=10**5, scale="log"),
    )
    schema = at_resolution(Schema(columns=columns), int(generator.integers(4100, 10**5)), fine=True)
    cells = generator.lognormal(2, 4, (50, 3)) * generator.choice([-1, 0, 1, 1, np.nan], (50, 3))
    cells[:, 1] = generator.integers(4, size=50)
    table = pd.DataFrame(cells, columns=list("abc"))
    table["b"] = np.array(["", "other", "x", "y"])[cells[:, 1].astype(int)]
    expected = encode_inputs([read_table(table.assign(d=1), ReadOptions())], schema, [], scaling)
    found = Encoder(schema.inputs, scaling)(torch.from_numpy(cells))
    torch.testing.assert_close(found, expected.take(torch.arange(50)))


def test_a_column_named_like_an_output_is_refused(tmp_path):
    rows = patients().rename(columns={"dose": "scores"})
    run = secure_dbfed.train(COLUMNS | {"rounds": 1}, out=tmp_path / "run", data=rows)
    with pytest.raises(InputError, match="cannot take the column 'scores'"):
        exported(run, tmp_path)
