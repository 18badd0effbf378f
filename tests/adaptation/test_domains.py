"""From tables to the domains' rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from secure_dbfed import InputError
from secure_dbfed.adaptation.domains import Preparation
from secure_dbfed.data.preparation import ColumnChoices
from secure_dbfed.data.roles import ABSENT
from secure_dbfed.data.schema import Column, Schema
from tests.adaptation.shifted import clinic, elsewhere, prepared


def all_that_training_sees(domains):
    rows = [(d.name, d.training.fingerprint(), d.held_out.tolist()) for d in domains.domains]
    return domains.schema.to_toml(), rows


def inputs_of(domain):
    return domain.rows.inputs.take(torch.arange(len(domain.rows))).numpy()


@settings(max_examples=12)
@given(st.lists(st.sampled_from(["ill", "WELL", "", "?", "new", "1,5", "x.png"]), min_size=1))
def test_nothing_that_training_sees_depends_on_the_targets_labels(labels):
    target = elsewhere().assign(outcome=np.resize(labels, 120))
    without = prepared(clinic(), target.drop(columns="outcome"), sensitive="sex")
    labelled = prepared(clinic(), target, sensitive="sex")
    assert all_that_training_sees(labelled) == all_that_training_sees(without)
    assert set(labelled.domains[1].rows.labels) == {0}


def test_a_target_row_that_holds_only_a_label_is_passed_over_like_a_blank_one(tmp_path):
    target = elsewhere()
    target.loc[[3, 50], target.columns != "outcome"] = None
    seen = []
    for rows in (target, target.drop(columns="outcome")):
        rows.to_csv(tmp_path / "new.csv", index=False)
        seen.append(prepared(clinic(), tmp_path / "new.csv", sensitive="sex"))
    assert all_that_training_sees(seen[0]) == all_that_training_sees(seen[1])
    assert seen[0].domains[1].places[:5].tolist() == [0, 1, 2, 4, 5]


def test_a_label_that_no_source_has_is_not_scored_and_not_quoted_in_the_report():
    target = elsewhere()
    target.loc[:9, "outcome"] = "secret"
    domains = prepared(clinic(), target)
    assert (domains.domains[1].truth[0] == ABSENT).tolist() == [True] * 10 + [False] * 110
    assert "10 of 120 rows" in domains.notices.private[0]
    assert domains.notices.warnings == []
    assert "'secret' is none of 'ill', 'well'" in str(domains.notices.private)


def test_a_sensitive_column_is_no_input_and_the_sources_may_lack_it():
    domains = prepared(clinic().drop(columns="sex"), elsewhere(), sensitive="sex")
    assert [c.name for c in domains.schema.inputs] == [*"abcd", "instrument", "ward"]


def test_columns_are_matched_by_name():
    reordered = elsewhere().iloc[:, ::-1].rename(columns=str.upper)
    found, expected = prepared(clinic(), reordered), prepared(clinic(), elsewhere())
    assert all_that_training_sees(found) == all_that_training_sees(expected)


def test_a_column_that_one_domain_leaves_empty_gets_a_warning():
    (warning,) = prepared(clinic(), elsewhere().assign(b=None, ward="?")).notices.private
    assert "target-0 has no value in 'b', 'ward'" in warning


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path):
    paths = [tmp_path / site / "rows.csv" for site in ("north", "south")]
    for path in paths:
        path.parent.mkdir()
        clinic().to_csv(path, index=False)
    domains = prepared([clinic(), paths[0]], paths[1])
    assert [d.name for d in domains.domains] == ["source-0", "north/rows.csv", "south/rows.csv"]


def test_a_source_row_without_a_label_is_left_out():
    source = clinic()
    source.loc[:4, "outcome"] = None
    domains = prepared(source, elsewhere())
    assert (len(domains.domains[0].rows), domains.rows_left_out) == (115, 5)


def test_a_schema_is_followed_and_a_drafted_one_gives_the_same_rows(tmp_path):
    drafted = prepared(clinic(), elsewhere(), sensitive="sex", drop="ward")
    (tmp_path / "schema.toml").write_text(drafted.schema.to_toml(), encoding="utf-8")
    followed = prepared(clinic(), elsewhere(), schema=tmp_path / "schema.toml", target=None)
    assert all_that_training_sees(followed) == all_that_training_sees(drafted)


def test_a_numeric_label_is_cut_into_classes():
    domains = prepared(clinic(), elsewhere(), target="a", bins={"a": [1]})
    assert domains.domains[1].truth[0].tolist() == (elsewhere()["a"] > 1).tolist()


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        ("bounds", [[0.75, 1], [0, 0], [0.5, 0.25]]),
        ("log", np.log([[4, 5], [1, 1], [1, 2]])),
        ("unit-length", [[0.6, 0.8], [0, 0], [0, 1]]),
        ("log-unit-length", [np.log([4, 5]) / np.hypot(*np.log([4, 5])), [0, 0], [0, 1]]),
    ],
)
def test_scalings(scaling, expected):
    rows = [(3, 4, "ill"), (0, 0, "well"), (None, 1, "ill"), (4, 4, "well")] * 15
    frame = pd.DataFrame(rows, columns=["x", "y", "outcome"])
    source = prepared(frame, frame.copy(), scaling=scaling).domains[0]
    np.testing.assert_allclose(inputs_of(source)[:3], expected, rtol=1e-6)


def test_the_usual_scaling_follows_from_the_schema_and_privacy():
    def usual(columns, private, **kind):
        numbers = (
            Column(name=f"n{i}", type="number", min=0, max=9, **kind) for i in range(columns)
        )
        how = Preparation(ColumnChoices(), None, None, 32, 0, private)
        return how.scaling_for(Schema(columns=tuple(numbers)))

    assert usual(1000, True, integer=True) == "log"
    others = usual(1000, False, integer=True), usual(20, True, integer=True), usual(1000, True)
    assert set(others) == {"bounds"}


@pytest.mark.parametrize(
    ("source", "target", "stated", "message"),
    [
        (None, elsewhere(), {}, "Give them with --source"),
        (clinic(), [], {}, "Give them with --target-domain"),
        (clinic(), elsewhere(), {"target": None}, "Name the sources' label column"),
        (clinic(), elsewhere().drop(columns="b"), {}, "disagree: target-0 lacks 'b'"),
        (clinic(), elsewhere().assign(e=1), {}, "disagree: source-0 lacks 'e'"),
        ([clinic(), clinic().iloc[:, :-1]], elsewhere(), {}, "source-1 has no column 'outcome'"),
        (clinic(), elsewhere(49), {}, "target-0 is too small a domain: it has 49 row"),
        (clinic(1), elsewhere(), {}, "source-0 is too small a domain"),
        (clinic().assign(outcome=["ill", "well", None, None, None] * 24), elsewhere(), {}, "48 us"),
        (clinic().assign(outcome="ill"), elsewhere(), {}, "only one value"),
        (clinic(), elsewhere().drop(columns="sex"), {"sensitive": "sex"}, "Fairness is measured"),
        (clinic(), elsewhere(), {"sensitive": "outcome"}, "named twice"),
        (clinic(), elsewhere(), {"bins": {"a": [1]}}, "--bins cuts the target"),
        (clinic()[["outcome"]], elsewhere()[["outcome"]], {}, "No column is left"),
        ({"x": clinic()}, {"x": elsewhere()}, {}, "names two sites"),
        (np.zeros((60, 3)), elsewhere(), {}, "a path or a pandas data frame"),
        (clinic(), elsewhere(), {"source": "a.csv"}, "given twice"),
        (clinic(), elsewhere(), {"scaling": "logs"}, "--scaling should be 'bounds'"),
        (clinic(), elsewhere(), {"invariance_weight": -1}, "--invariance-weight should be"),
        (clinic(), elsewhere(), {"model": "linear"}, "--model must be"),
        (clinic(), elsewhere(), {"fair": "equalized-odds"}, "'fair' is no setting of adapt"),
        (clinic(), elsewhere(), {"clients": 3}, "'clients' is no setting of adapt"),
    ],
)
def test_bad_input_is_named(source, target, stated, message):
    with pytest.raises(InputError, match=message):
        prepared(source, target, **stated)
