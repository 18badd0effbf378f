"""For generated tables, however they are spelled and fed, ONNX gives `predict`'s scores."""

import json
import unicodedata

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

import secure_dbfed
from secure_dbfed.data.encoding import category_slots
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.spelling import code_key, key_among, value_key
from secure_dbfed.export.columns import cells_of, groups_of
from secure_dbfed.export.nodes import Nodes

WORDS = ["Day ward/East", "Straße", "Éire", "O\u00b4Neil", "office", "etc...", "서울", "ΟΔΟΣ", "NA"]
CODES = ["38", "V57", "0", "-7", "1", "1,000", "1.5", "038.9", "2.125", "a+b (c)", "[x]\\", "."]
TWINS = ["038", "0038", "1.50", "007"]  # only their zeros tell them from other codes
WIDE = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
ARABIC = {ord("0") + digit: 0x660 + digit for digit in range(10)}
RESPELLINGS = [
    *(str.upper, str.lower, str.swapcase, str.title),
    *(form.format for form in ("  {}", "{}\t ", "{}.", "{} .", "{}.0", "{},000", "{}0", "0{}")),
    *(form.format for form in ("+{}", "-{}", "\ufeff{}", "{}\u00a0", "{}x")),
    lambda text: text.replace(" ", " \u00a0 "),
    lambda text: text.replace(".", ","),
    lambda text: text.replace("ffi", "\ufb03").replace("...", "…"),
    lambda text: "\u200b".join(text),
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: text.translate(WIDE),
    lambda text: text.translate(ARABIC),
    lambda text: text[:-1],
]


def respelled(text, generator):
    for place in generator.integers(len(RESPELLINGS), size=generator.integers(4)):
        text = RESPELLINGS[place](text)
    return text


def front_alone(build, kind):
    front = Nodes()
    found = helper.make_tensor_value_info(build(front), kind, ["rows"])
    graph = helper.make_graph(front.nodes, "front", front.inputs, [found])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString())


def assert_same_slots(names, cells):
    column = Column(name="c", type="category", categories=names)
    schema = Schema(columns=(column,), missing=("?", "n/a", "NaN", "-99"))
    session = front_alone(lambda front: cells_of(front, schema, column), TensorProto.DOUBLE)
    slots = category_slots(column, schema.missing_keys(column))
    (found,) = session.run(None, {"c": np.array(cells, object)})
    expected = {cell: slots.get(key_among(cell, slots), 1) for cell in cells}
    assert dict(zip(cells, found, strict=True)) == expected


@given(
    st.lists(
        (
            st.sampled_from(WORDS + CODES + TWINS)
            | st.text("01 .,-+", max_size=6)
            | st.text("asßtiIİıfé Åя東한½™/", max_size=8)  # noqa: RUF001
        ).filter(value_key),
        min_size=1,
        max_size=8,
        unique_by=code_key,
    ),
    st.integers(0, 1000),
)
def test_a_cell_gets_the_slot_of_its_key(names, number):
    generator = np.random.default_rng(number)
    cells = [respelled(text, generator) for text in [*names, "", "?", "N/A", "-99"] * 30]
    assert_same_slots(names, [*names, *cells])


@pytest.mark.parametrize("others", [CODES, ["07"]])
def test_codes_that_differ_by_their_zeros_keep_their_slots(others):
    generator, names = np.random.default_rng(0), [*TWINS, *others]
    assert_same_slots(names, [*names, *(respelled(text, generator) for text in names * 50)])


def test_the_tiny_zero_of_sas_is_zero():
    column = Column(name="c", type="category", categories=["1", "0"])
    schema = Schema(columns=(column,))
    session = front_alone(lambda front: cells_of(front, schema, column), TensorProto.DOUBLE)
    assert session.run(None, {"c": [str(16.0**-65), "#REF!"]})[0].tolist() == [3, 0]


def test_a_very_long_category_is_found():
    names = ["mississippi " * 30 + "x", "no statistics " * 1000 + "y"]
    assert_same_slots(names, [*names, *map(str.upper, names), "mississippi"])


def test_a_number_names_the_group_that_it_does_in_predict():
    columns = (
        Column(name="bmi", type="number", cuts=(25,)),
        Column(name="kind", type="number", min=10**9, max=10**9 + 2, integer=True),
    )
    schema = Schema(columns=columns, sensitive=("bmi", "kind"))
    session = front_alone(lambda front: groups_of(front, schema), TensorProto.INT64)
    bmi = [25, 72.25 / 1.7**2, 20, np.nan, 20, 20, 20]
    kind = 1e9 + np.array([0, 1, 2, 0, 0.5, 3, np.nan])
    (found,) = session.run(None, {"bmi": bmi, "kind": kind})
    assert found.clip(-1).tolist() == [0, 4, 2, -1, -1, -1, -1]


def generated(rows, generator):
    """Each column bears on the target, so that a cell which is misread moves the score."""
    word, code = (generator.integers(len(names), size=rows) for names in (WORDS, CODES))
    level, size = generator.integers(4, size=rows), generator.uniform(-1, 1, (6, rows))
    days = np.datetime64("2020-01-01") + (400 * size[4]).astype(int)
    table = pd.DataFrame(
        {
            "word": np.array(WORDS)[word],
            "code": np.array(CODES)[code],
            "level": np.array(["038", "38", "12", "100"])[level],
            "time": (1_700_000_000 + 300 * size[0]).astype(int),
            "place": (51.5 + size[1] / 1000).round(7),
            "amount": np.exp(6 + 4 * size[2]).round(2),
            "year": (2010 + 10 * size[3]).astype(int),
            "stay": np.where(size[5] > 0.6, 99999, 30 * size[5]).astype(int),
            "seen": np.where(size[4] > 0.8, "1900-01-01", days.astype(str)),
        }
    ).astype(str)
    blank = generator.random(table.shape) < 0.1
    risk = word % 2 + code % 2 + level % 2 + size.sum(0) + blank.sum(1) - 2.2
    target = (risk + generator.normal(0, 0.5, rows) > 0).astype(int)
    return table.mask(blank, "").assign(g=generator.choice(["f", "m"], rows), y=target)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spellings")
    declared = 'target = "y"\nsensitive = "g"\nmissing = "?"\n'  # so NaN is no marker
    table = generated(1500, np.random.default_rng(0))
    for name in table:
        declared += f'[[columns]]\nname = "{name}"\n' + 'type = "category"\n' * (name == "level")
    (folder / "schema.toml").write_text(declared)
    settings = {"schema": folder / "schema.toml", "clients": 1, "rounds": 30, "lr": 0.03}
    run = secure_dbfed.train(settings, data=table, out=folder / "run")
    return run, onnxruntime.InferenceSession(secure_dbfed.export_onnx(run, folder / "model.onnx"))


def days_of(texts):
    dates = pd.to_datetime(texts, format="ISO8601", utc=True)
    return ((dates - pd.Timestamp(0, tz="UTC").as_unit("s")) / pd.Timedelta(days=1)).tolist()


@pytest.mark.parametrize("number", range(1, 6))
def test_a_respelled_file_gets_the_scores_of_predict(model, tmp_path, number):
    (run, session), generator, file = model, np.random.default_rng(number), tmp_path / "new.csv"
    table = generated(400, generator)
    for name in "word", "code":
        table[name] = [respelled(text, generator) for text in table[name]]
    table.assign(year=table.year.replace("2010", "?")).to_csv(file, index=False)
    texts = {one.name: str for one in session.get_inputs() if one.type == "tensor(string)"}
    missing = json.loads(session.get_modelmeta().custom_metadata_map["missing"])
    dates = json.loads(session.get_modelmeta().custom_metadata_map["dates"])
    as_documented = pd.read_csv(file, dtype=texts, keep_default_na=False, na_values=missing)
    naive = pd.read_csv(file, na_values="?")
    with_none = naive.astype(object).where(naive.notna(), None)
    for rows, source in [(as_documented, file), (naive, naive)]:
        inputs = {one.name: rows[one.name].tolist() for one in session.get_inputs()}
        inputs |= {name: days_of(rows[name]) for name in dates}
        scores, labels = session.run(None, inputs)
        np.testing.assert_allclose(scores, run.predict_proba(source), atol=1e-4)
        assert labels.tolist() == run.predict(source).tolist()
    for other in naive, with_none, naive.convert_dtypes():
        objects = {name: other[name].to_numpy(object) for name in texts}
        np.testing.assert_array_equal(session.run(None, inputs | objects)[0], scores)


def test_only_a_column_that_float32_would_blur_is_a_double(model):
    doubles = [one.name for one in model[1].get_inputs() if one.type == "tensor(double)"]
    assert doubles == ["time", "place", "seen"]


def test_the_metadata_has_the_fingerprint_of_the_card(model):
    run, session = model
    found = session.get_modelmeta().custom_metadata_map
    assert found["model_sha256"] == run.report["card"]["model_sha256"]
    assert found["positive_label"] == "1"
