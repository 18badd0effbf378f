"""Columns of codes, such as diagnoses, are categories."""

import numpy as np
import pytest

from secure_dbfed.data.schema import MOST_INPUTS, Schema
from secure_dbfed.errors import InputError
from tests.cli.calling import document
from tests.data.tables import dataset, draft
from tests.samples import patients

COMMON = ["250.01", "401", "428"]


def drafted(cells):
    schema, notices = draft(patients(len(cells)).assign(code=cells))
    return schema.column("code"), notices


@pytest.mark.parametrize(
    ("others", "listed"),
    [
        (["V10", "E849"], []),
        (["V57"] * 6, ["V57"]),
        (["E11.9", "I10"] * 5 + ["none"], ["E11.9", "I10"]),
        (["3008F", "0DTJ4ZZ"], []),
    ],
)
def test_numbers_among_codes_are_categories(others, listed):
    column, notices = drafted(COMMON * 40 + others)
    assert column.categories == (*COMMON, *listed)
    assert f"{others[0]!r} looks like a code" in notices.private[0]
    assert not notices.warnings


@pytest.mark.parametrize("strays", [["l5", "2O", "O.5"], ["12kg", "80kg"], ["<x5", "90>"], ["x7"]])
def test_typing_errors_and_units_are_no_codes(strays):
    with pytest.raises(InputError, match="is not a number"):
        drafted([*map(str, range(30))] * 4 + strays)


def test_amounts_with_a_marker_like_a_code_stay_amounts():
    column, _ = drafted([*map(str, range(30))] * 4 + ["M99"] * 6)
    assert (column.type, column.missing) == ("number", ("m99",))
    with pytest.raises(InputError, match="'M98' is not a number"):
        drafted([*map(str, range(100))] + ["M98", "M99"] * 5)


def test_a_long_tail_of_codes_keeps_its_head_but_identifiers_have_none():
    tail = [f"K{n}" for n in range(200)]
    column, _ = drafted(["I10"] * 50 + ["J45"] * 30 + tail)
    assert (column.categories, column.pooled) == (("I10", "J45"), True)
    assert drafted(["K900"] * 6 + tail)[0].type == "ignore"


def test_past_the_limit_the_commonest_codes_are_kept():
    cells = np.repeat([f"c{n}" for n in range(1010)], [5] * 10 + [6] * 1000)
    column, notices = drafted(cells)
    assert column.categories == tuple(f"c{n}" for n in range(10, 1010))
    assert column.pooled
    assert "1,000 commonest values of 'code'" in notices.private[0]


def test_many_wide_columns_share_the_limit_on_inputs():
    cells = np.repeat([f"c{n}" for n in range(835)], [5] * 834 + [20])
    frame = patients(len(cells)).assign(**{f"w{n}": cells for n in range(24)})
    data = dataset(frame)
    assert 0.99 * MOST_INPUTS < data.test.inputs.shape[0] <= MOST_INPUTS
    assert "c834" in data.schema.column("w0").categories
    assert data.schema.column("ward").categories == ("east", "north", "west")
    assert len(dataset(frame, drop=["w1"]).schema.column("w0").categories) == 835


@pytest.mark.slow
def test_the_diabetes_file_trains_as_it_is(real_data, tmp_path):
    data = ["--data", real_data / "diabetes" / "diabetic_data.csv.gz", "--out", tmp_path / "run"]
    quick = ["--rounds", 1, "--local-epochs", 1]
    document("train", *data, "--target", "readmitted", "--sensitive", "race", *quick)
    inputs = {c.name: c for c in Schema.read(tmp_path / "run" / "schema.toml").inputs}
    for name in ("diag_1", "diag_2", "diag_3"):
        assert {"428", "250.01", "V58"} <= set(inputs[name].categories)
