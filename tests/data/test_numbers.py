import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_dbfed.data.numbers import read_numbers
from secure_dbfed.data.spelling import name_key, sort_key, value_key
from secure_dbfed.data.table import Cells, Table
from secure_dbfed.errors import InputError


def numbers(cells, separator=",", decimal=None, beside="x", missing=()):
    columns = {"a": Cells.from_list(cells), "b": Cells.from_list([beside] * len(cells))}
    table = Table(
        "t.csv", {"a": "a", "b": "b"}, columns, np.arange(len(cells)) + 2, separator, decimal
    )
    return read_numbers(table, "a", {"", *map(value_key, missing)}).tolist()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (".7", 0.7), ("1,5", 1.5), ("1e3", 1000), ("1,234.5", 1234.5), ("1.234,5", 1234.5),
        ("1\u00a0234,5", 1234.5), ("1'234.5", 1234.5), ("\u22123", -3), ("(3.5)", -3.5),
        ("3.50-", -3.5), ("$12", 12), ("-$12", -12), ("12 €", 12), ("12%", 0.12), ("1.234", 1.234),
    ],
)  # fmt: skip
def test_written_forms(text, value):
    assert numbers([text]) == [value]


@pytest.mark.parametrize("text", ["12 kg", "<5 kg", "inf", "1e999", "1.2.3", "1O"])
def test_other_text_is_refused_by_row_column_and_value(text):
    with pytest.raises(InputError) as refusal:
        numbers(["1", text])
    assert f"t.csv, row 3, column 'a': {text!r}" in str(refusal.value)


def test_a_mark_before_three_digits_needs_evidence():
    for cells, separator in ((["1,234"], ","), (["1.234"], ";"), (["1,234"], None)):
        with pytest.raises(InputError, match=r"ambiguous.*--decimal"):
            numbers(cells, separator)
    assert numbers(["1,234"], beside="0.5") == numbers(["1,234"], decimal=".") == [1234]
    assert numbers(["1.234"], ";", beside="0,5") == numbers(["1.234"], ";", ",") == [1234]
    assert numbers(["1,234", "2,5"], ";") == [1.234, 2.5]


def test_points_before_three_digits_are_in_doubt_beside_whole_hundreds():
    cells = ["438", "512", "700", "801", "990", "1.085"]
    with pytest.raises(InputError, match=r"ambiguous.*--decimal"):
        numbers(cells, beside="0.5")
    assert numbers(cells, decimal=",")[-1] == 1085
    assert numbers(cells, decimal=".")[-1] == numbers([*cells, "0.5"])[-2] == 1.085
    assert numbers(["999"] * 5 + ["1.085"])[-1] == 1.085


@pytest.mark.parametrize("cells", [["1,5", "2.5"], ["12%", "15"]])
def test_two_styles_in_one_column_are_refused(cells):
    with pytest.raises(InputError, match="Write them one way"):
        numbers(cells)


def test_a_numeric_marker_matches_the_value_not_its_spelling():
    found = numbers(["-99.0", "9,999", "1,000", "2"], decimal=".", missing=["-99", "9999", "1"])
    np.testing.assert_array_equal(found, [np.nan, np.nan, 1000, 2])


@given(st.lists(st.integers(-(10**10), 10**10), min_size=1), st.sampled_from([".,", ",.", ", "]))
def test_amounts_survive_any_locale(cents, marks):
    written = [f"{n / 100:,.2f}".translate(str.maketrans(".,", marks)) for n in cents]
    assert numbers(written, ";") == [n / 100 for n in cents]


def test_spellings():
    assert name_key("Marital Status") == name_key("marital_status")
    assert value_key("1.0") == value_key("1,0") == value_key("1") != value_key("1,000")
    assert value_key("Zu\u0308rich.") == value_key("ZÜRICH")
    assert value_key("A+") != value_key("A-")
    assert sorted(["10-19", "3-9", "-1"], key=sort_key) == ["-1", "3-9", "10-19"]
