import numpy as np
import pandas as pd
import pytest

from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.errors import InputError
from tests.data.tables import dataset, draft, write
from tests.samples import patients

ROWS = 200
RANDOM = np.random.default_rng(0)


def cycle(*values):
    return [values[row % len(values)] for row in range(ROWS)]


def drafted(name, cells):
    schema, notices = draft(patients(ROWS).assign(**{name: cells}))
    return schema.column(name), notices


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("row", range(ROWS), "identifier"),
        ("patient_id", [*RANDOM.integers(10**8, 10**9, ROWS - 1), "A17"], "identifier"),
        ("note", [f"seen by team {n}" for n in range(ROWS)], "free text"),
        ("admitted", cycle("2024-01-31", "2024-02-31"), "dates"),
        ("blank", cycle("", "NA"), "empty"),
        ("award", [1234.5, 1234.6, 99.0] + [None] * (ROWS - 3), "nearly empty"),
    ],
)
def test_unusable_columns_are_named_and_left_out(name, cells, reason):
    column, notices = drafted(name, cells)
    assert column.type == "ignore"
    assert reason in column.reason
    assert repr(name) in notices.warnings[0].text


def test_a_measurement_named_index_is_kept():
    assert drafted("glycemic index", RANDOM.integers(20, 110, ROWS))[0].type == "number"


@pytest.mark.parametrize("name", ["age", "outcome"])
def test_a_stray_cell_among_numbers_is_refused(name):
    with pytest.raises(InputError, match=f"row 8, column '{name}': 'l' is not a number"):
        drafted(name, [*cycle(0, 1)[:7], "l", *cycle(0, 1)[8:]])


@pytest.mark.parametrize(
    "cells", [cycle(1, 2, 3, "few", "many"), cycle(*(f"{n} kg" for n in range(50, 70)))]
)
def test_numbers_never_become_categories_quietly(cells):
    column, notices = drafted("weight", cells)
    assert column.type == "category"
    assert "column 'weight'" in notices.private[0]


def test_one_repeated_word_among_numbers_is_missing_with_one_warning():
    frame = patients(ROWS).assign(outcome=cycle(10, 90, 20, "N"), kids=cycle(0, 1, 2, "N", 4))
    data = dataset(frame, bins={"outcome": [50]})
    assert data.schema.column("kids").type == "number"
    warning, left_out = data.notices.private
    assert data.rows_left_out == 50 and left_out.startswith("50 of ")
    assert "row 4, column 'outcome': 'N'" in warning
    assert "'kids'" in warning


def test_a_top_coded_target_is_not_taken_for_missing():
    with pytest.raises(InputError, match=r"'over 100' is not a number"):
        dataset(patients(ROWS).assign(outcome=cycle(10, 90, "over 100")), bins={"outcome": [50]})


def test_missing_inputs_and_groups_keep_their_rows_and_missing_targets_are_counted(tmp_path):
    frame = patients(ROWS)
    frame.loc[:49, ["dose", "ward"]] = None
    frame.loc[60:62, "sex"] = frame.loc[62:64, "outcome"] = "?"
    data = dataset(write(tmp_path / "t.csv", frame.to_csv(index=False)))
    assert sum(map(len, data.clients.values())) + len(data.test) == ROWS - 3
    assert data.notices.warnings == []
    assert data.notices.private == ["3 of 200 rows of t.csv have no known class, and are left out."]


def test_bins_include_their_cut_and_attributes_cross():
    frame = patients(ROWS).assign(age=cycle(30, 31, 50, 51))
    data = dataset(
        frame, test=frame[:4].assign(sex="Male"), sensitive=["sex", "age"], bins={"age": [30, 50]}
    )
    assert [data.groups[group] for group in data.test.groups] == [
        "Male & <=30", "Male & >30 to 50", "Male & >30 to 50", "Male & >50",
    ]  # fmt: skip
    assert [column.name for column in data.schema.inputs] == ["dose", "ward"]


def test_many_numbered_classes_are_not_a_continuous_target():
    data = dataset(patients(ROWS).assign(outcome=cycle(*range(30))))
    assert data.classes == [str(n) for n in range(30)]


def test_a_drafted_number_that_becomes_the_target_has_only_the_classes_that_occur():
    frame = patients(ROWS).assign(outcome=cycle(-1, 1))
    schema, _ = draft(frame, target=None, sensitive=())
    assert dataset(frame, schema=schema).classes == ["-1", "1"]


def test_options_may_name_columns_that_the_schema_lacks():
    schema, _ = draft(patients(ROWS))
    frame = patients(ROWS).assign(site=cycle("a", "b"), note="x")
    assert list(dataset(frame, schema=schema, partition="site", drop=["note"]).clients) == [
        "a",
        "b",
    ]


def test_what_a_schema_states_outlives_the_draft():
    frame = patients(ROWS).assign(cost=RANDOM.lognormal(5, 2, ROWS))
    columns = [
        Column(name="cost", min=-5, scale="linear"),
        Column(name="sex"),
        Column(name="outcome"),
    ]
    cost = draft(frame, schema=Schema(columns=columns))[0].column("cost")
    assert (cost.min, cost.scale) == (-5, "linear")
    assert draft(frame)[0].column("cost").scale == "log"


def _coded(count):
    return np.repeat([f"c{n}" for n in range(count)], 5005 // count + 1)[:5005]


@pytest.mark.parametrize(
    ("cells", "choices", "limit"),
    [
        ({"outcome": np.repeat([f"c{n}" for n in range(1001)], 5)}, {}, "1,000 categories"),
        ({"outcome": _coded(101)}, {}, "101 classes, and the limit is 100"),
        ({"ward": _coded(51)}, {"sensitive": ["sex", "ward"]}, "102 groups, and the limit is 100"),
        ({"ward": range(5005)}, {"partition": "ward"}, "limit of 1,000"),
    ],
)
def test_limits(cells, choices, limit):
    with pytest.raises(InputError, match=limit):
        dataset(patients(5005).assign(**cells), **choices)


def test_a_schema_past_the_limit_on_inputs_is_refused_and_not_trimmed():
    wide = [Column(name=f"w{n}", categories=list(range(1000))) for n in range(20)]
    schema = Schema(columns=[*wide, Column(name="sex"), Column(name="outcome")])
    frame = patients(ROWS).assign(**{column.name: 1 for column in wide})
    with pytest.raises(InputError, match=r"20,000\. Use --drop on wide ones, such as 'w0'"):
        dataset(frame, schema=schema)
    assert dataset(frame, schema=schema, drop=["w0"]).test.inputs.shape == (19 * 1002,)


def test_a_frame_past_the_column_limit_is_refused():
    with pytest.raises(InputError, match="5,001 columns"):
        draft(pd.DataFrame(np.zeros((1, 5001))))


def test_a_schema_survives_its_file_and_forgives_brackets(tmp_path):
    schema, _ = draft(patients(ROWS).assign(ward=cycle('a "b"', "c\\d", "Zürich")))
    assert Schema.read(write(tmp_path / "a.toml", schema.to_toml())) == schema
    text = 'sensitive = "a"\nmissing = -99\n[[columns]]\nname = "a"\ncategories = [true, 2]\n'
    typed = Schema.read(write(tmp_path / "b.toml", text))
    assert (typed.sensitive, typed.missing) == (("a",), ("-99",))
    assert typed.columns[0].categories == ("True", "2")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("min = 5\nmax = 5", "min must be below"),
        ("cuts = [2, 1]", "must rise"),
        ('categories = ["x", "X"]', "twice"),
        ('categories = [""]', "always missing"),
        ('type = "number"\ncategories = ["x"]', "has no categories"),
        ("maximum = 5", "maximum"),
    ],
)
def test_a_wrong_schema_is_refused(tmp_path, lines, cause):
    with pytest.raises(InputError, match=cause):
        Schema.read(write(tmp_path / "s.toml", f'[[columns]]\nname = "a"\n{lines}\n'))
