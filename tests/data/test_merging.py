"""A schema merges categories, wherever a column is read."""

import numpy as np
import onnxruntime
import pytest

import secure_dbfed
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.errors import InputError
from secure_dbfed.fairness.assessment import Vocabulary, assess
from secure_dbfed.models.spec import encoding_digest
from secure_dbfed.runs.sources import Supplied, load_dataset
from tests.samples import patients

SCHEMA = """
target = "outcome"
sensitive = "race"
columns = [
  {name = "age"},
  {name = "ward", merge = {rest = ["north", "West"]}},
  {name = "race", merge = {"B or C" = ["b", "c", "NA"]}},
  {name = "outcome"},
]
"""


def people(rows=600, seed=0):
    races = np.random.default_rng(seed).choice(list("ABCD"), rows, p=[0.3, 0.3, 0.25, 0.15])
    races = np.where(np.arange(rows) < 2, "NA", races)
    return patients(rows, seed).assign(race=races)


def merged(table):
    return table.race.replace(dict.fromkeys(["B", "C", "NA"], "B or C"))


@pytest.fixture
def schema(tmp_path):
    (tmp_path / "schema.toml").write_text(SCHEMA)
    return tmp_path / "schema.toml"


@pytest.mark.parametrize("epsilon", [None, 8])
def test_a_draft_lists_the_merged_groups_and_survives_being_saved(schema, epsilon):
    table = people(3000)
    config = TrainConfig(schema=schema, dp_epsilon=epsilon, clients=1)
    dataset = load_dataset(config, Supplied(table))[1]
    assert dataset.groups == ["A", "B or C", "D", *["(other)"] * bool(epsilon)]
    groups = np.concatenate([rows.groups for rows in (*dataset.clients.values(), dataset.test)])
    assert np.bincount(groups).tolist() == merged(table).value_counts().sort_index().tolist()
    assert dataset.schema.column("ward").places == {"east": 0, "rest": 1, "north": 1, "west": 1}
    schema.write_text(dataset.schema.to_toml())
    assert Schema.read(schema).model_dump() == dataset.schema.model_dump()


def test_categories_may_be_listed_before_or_after_merging():
    before, after = (
        Column(name="race", categories=listed, merge={"2": [2, 3]})
        for listed in ([1, 2, 3, 5], [1, 2, 5])
    )
    assert before == after
    assert before.places == {"1": 0, "2": 1, "3": 1, "5": 2}
    other = after.model_copy(update={"merge": {"2": ("2", "4")}})
    assert len({encoding_digest(Schema(columns=[one])) for one in (after, other)}) == 2


@pytest.mark.parametrize(
    ("stated", "fault"),
    [
        ({"merge": {"x": ["a"], "y": ["A"]}}, "'a' into two"),
        ({"merge": {"x": ["y"], "y": ["a"]}}, "'y' into two"),
        ({"merge": {"x": [""]}}, "always missing"),
        ({"merge": {"x": [1]}, "type": "number"}, "only categories"),
    ],
)
def test_a_merge_that_is_in_doubt_is_refused(stated, fault):
    with pytest.raises(ValueError, match=fault):
        Column(name="race", **stated)


def test_files_may_spell_a_merged_group_differently(schema):
    north, south = (
        people(seed=n).replace({"race": swap}) for n, swap in enumerate([{"B": "C"}, {"C": "B"}])
    )
    files = Supplied({"north": north, "south": south})
    assert len(load_dataset(TrainConfig(schema=schema), files)[1].groups) == 3
    with pytest.raises(InputError, match="disagree on how to spell"):
        load_dataset(TrainConfig(target="outcome", sensitive="race"), files)


def test_the_advice_on_a_tiny_group_is_a_valid_line_of_a_schema(tmp_path):
    counts = np.array([[[50, 9], [9, 50]]] * 2 + [[[2, 1], [1, 2]]])
    found = assess(counts, Vocabulary(("no", "yes"), "ABC", 1))
    (told,) = [str(one) for one in found.notices if one.code == "unmeasured-groups"]
    line = told[told.index("merge = ") : told.index("}") + 1]
    (tmp_path / "s.toml").write_text(f"[[columns]]\nname = 'race'\ncategories = ['A', 'B']\n{line}")
    assert Schema.read(tmp_path / "s.toml").columns[0].categories == ("A", "Rest")


@pytest.mark.slow
def test_a_finished_model_reads_the_values_as_they_are_written(schema, tmp_path):
    settings = {"schema": schema, "fair": "demographic-parity", "known_group": True, "rounds": 20}
    table = people(3000)
    table = table.query("race != 'D' or age < 55")  # which gives the rule a gap to close
    run = secure_dbfed.train(settings, data=table, out=tmp_path / "run")
    new = people(seed=1)
    new.loc[500:, "race"] = None
    labels = run.predict(new)
    assert (
        labels == run.predict(new.assign(race=merged(new), ward=new.ward.replace("north", "west")))
    ).all()
    assert (labels != run.predict(new.assign(race="D"))).any()
    rows = {group["name"]: group["rows"] for group in run.evaluate(new)["groups"]}
    assert rows == merged(new).value_counts().to_dict()
    assert [one["name"] for one in run.evaluate(new, sensitive="ward")["groups"]] == [
        "east",
        "rest",
    ]

    session = onnxruntime.InferenceSession(
        secure_dbfed.export_onnx(run, out=tmp_path / "model.onnx")
    )
    fed = {one.name: new[one.name].fillna("").tolist() for one in session.get_inputs()}
    assert session.run(["prediction"], fed)[0].tolist() == labels.tolist()
