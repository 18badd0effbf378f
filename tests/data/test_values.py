"""What a value means, in a draft from exact rows and in a private one."""

import math

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
import torch

from secure_dbfed.attacks.page import decode_rows
from secure_dbfed.attacks.reconstruction.spaces import Rows
from secure_dbfed.core import guard
from secure_dbfed.core.cells import PrivateCells
from secure_dbfed.data import roles
from secure_dbfed.data.calendars import date_of, date_readings
from secure_dbfed.data.encoding import ColumnInputs, with_knots
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.hashing import row_hashes
from secure_dbfed.data.positive import positive_class
from secure_dbfed.data.preparation import ColumnChoices, settle_schema
from secure_dbfed.data.quantities import cell_by_cell, read_quantities
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.errors import InputError
from secure_dbfed.inference.changed_columns import check_columns
from secure_dbfed.stages.schema import draft_privately
from tests.data.tables import draft, read, write

ROWS = 1200
STEPS = np.arange(ROWS)
DAYS = pd.Series(pd.Timestamp("2015-01-01") + pd.to_timedelta(STEPS * 7 % 1500, "D"))
SINCE_1970 = (DAYS - pd.Timestamp("1970-01-01")).dt.days.to_numpy()


def table_of(cells):
    rows = np.arange(len(cells))
    roles_ = {"sex": np.where(rows % 2, "f", "m"), "outcome": np.where(rows % 3, "no", "yes")}
    return pd.DataFrame({"x": cells} | roles_)


def private_draft(source):
    tables, notices = [read(source)], Notices()
    given = settle_schema(tables, None, ColumnChoices("outcome", ["sex"]), notices, private=True)
    return draft_privately(given, PrivateCells(tables, None, 0.5, 1e-6), ROWS, notices), notices


@pytest.fixture(params=[draft, private_draft], ids=["exact", "private"])
def drafted(request, monkeypatch):
    """The column x of a draft, and its cells as numbers, days or slots."""
    monkeypatch.setattr(guard, "secure_generator", lambda: np.random.default_rng(0))

    def column_and_cells(source):
        source = source if hasattr(source, "suffix") else table_of(source)
        schema = request.param(source)[0]
        column = schema.column("x")
        return column, None if column.type == "ignore" else cells_of(source, schema)

    return column_and_cells


def cells_of(source, schema):
    if (column := schema.column("x")).is_quantity:
        return read_quantities(read(source), schema, column)
    return ColumnInputs.read([read(source)], schema, [], None).cells[0]


def under(cells, **keys):
    return cells_of(pd.DataFrame({"x": cells}), Schema(columns=[Column(name="x", **keys)])).tolist()


def test_values_at_a_limit_are_their_bounds(drafted):
    amounts = (STEPS % 200 / 10).round(1)
    cells = np.where(amounts < 3, "<3", np.where(amounts > 15, "> 15", amounts.astype(str)))
    column, found = drafted(cells)
    assert (column.type, column.missing) == ("number", ())
    assert column.min <= 3 and 15 <= column.max <= 25
    np.testing.assert_array_equal(found, amounts.clip(3, 15))


def test_every_way_to_write_a_limit_is_read_unless_it_is_a_marker():
    cells = ["<0,2", "<= 1", "≥7", "90+", ">99", "<-3", "<5", "99"]
    found = under(cells, type="number", missing=["<5", "99"])
    np.testing.assert_array_equal(found, [0.2, 1, 7, 90, 99, -3, np.nan, np.nan])


@pytest.mark.parametrize("levels", [["0", "1", "2", ">2"], ["<30", ">30", "NO"], ["<5", ">5"]])
def test_a_limit_among_a_few_levels_is_one_of_them(drafted, levels):
    column, _ = drafted(np.resize(levels, ROWS))
    assert set(column.categories) == set(levels)


def test_a_limit_falls_on_its_own_side_of_a_cut_or_is_refused():
    def bins(*cells):
        schema = Schema(columns=[Column(name="x", type="number", cuts=(18, 89))], target="x")
        return roles.read_labels(read(pd.DataFrame({"x": cells})), schema).tolist()

    assert bins("<18", "18", "89", "> 89", "90+") == [0, 0, 1, 2, 2]
    for astride in "<21", ">65", "89+":
        with pytest.raises(InputError, match="either side of a cut"):
            bins("30", astride)


@pytest.mark.parametrize(
    ("amounts", "codes"),
    [
        (-(STEPS * 37 % 4000), [365243]),
        (STEPS * 37 % 1700, [99999]),
        (STEPS % 7 + 1, [98, 99]),
        (STEPS % 90 / 10, [-999]),
    ],
)
def test_a_frequent_far_code_is_kept_apart(drafted, amounts, codes):
    cells = np.where(STEPS % 5, amounts, np.resize(codes, ROWS))
    column, found = drafted(cells)
    assert column.missing == tuple(map(str, codes))
    assert column.max - column.min < 2 * np.ptp(amounts)
    assert (column.integer, column.scale) == (amounts.dtype.kind == "i", "linear")
    np.testing.assert_array_equal(found, np.where(STEPS % 5, amounts, np.nan))


@pytest.mark.parametrize(
    "cells",
    [
        np.where(STEPS % 5, STEPS % 50, 5000 + STEPS),
        np.resize([0.5, 1, 1.5, 2, 50, 100], ROWS),
        np.where(STEPS % 2, 0, np.exp(STEPS / 100).round()),
        np.resize([0, 1, 9], ROWS),
    ],
    ids=["a second cluster", "two large doses", "a long tail", "small codes"],
)
def test_true_amounts_are_no_far_codes(drafted, cells):
    assert drafted(cells)[0].missing == ()


def test_far_values_that_a_private_draft_cannot_name_do_not_widen_its_range():
    schema, notices = private_draft(
        table_of(np.where(STEPS % 10, 25 + STEPS % 250, 999_000 + STEPS))
    )
    assert schema.column("x").max < 2500 and "'x' lie far beyond" in str(notices.warnings)


def test_a_stated_bound_keeps_a_far_value_an_amount():
    frame = table_of(np.where(STEPS % 5, STEPS % 50, 999))
    given = Schema(columns=[Column(name="x", max=1000), Column(name="sex"), Column(name="outcome")])
    assert draft(frame, schema=given)[0].column("x").missing == ()


@pytest.mark.parametrize(
    ("form", "day_first"),
    [("%Y-%m-%d", None), ("%d/%m/%Y", True), ("%m/%d/%Y 00:00", False), ("%d%b%Y", None)],
)
def test_dates_are_inputs(drafted, form, day_first):
    cells = DAYS.dt.strftime(form).mask(STEPS % 9 == 0, "9999-12-31").mask(STEPS % 9 == 1, "never")
    column, found = drafted(cells)
    assert (column.type, column.day_first, column.missing) == ("date", day_first, ("never",))
    assert 2013 <= date_of(column.min).year <= 2015 and 2019 <= date_of(column.max).year <= 2020
    np.testing.assert_array_equal(found, np.where(STEPS % 9 > 1, SINCE_1970, np.nan))


@pytest.mark.parametrize(
    ("form", "reason"),
    [("01/%m/%Y", "day_first"), ("%d/%m/%y", "cannot be read"), ("%H:%M", "times")],
)
def test_dates_in_doubt_are_left_out(drafted, form, reason):
    assert reason in drafted(DAYS.dt.strftime(form))[0].reason


@pytest.mark.parametrize(
    "text",
    [
        "2024-03-01T18:00:00Z", "2024-03-01 19:00:00.000000000+0100", "2024/3/1 18:00",
        "1.3.2024 18:00", "01MAR2024:18:00:00", "March 1, 2024 6:00 PM", "1-Mar-2024 18:00",
        "Mar-2024 18:00", "2024-03 18:00",
    ],
)  # fmt: skip
def test_written_forms_of_a_date(text):
    assert date_readings(text) == (19783.75, 19783.75)


def test_a_date_that_its_column_cannot_settle_is_refused():
    assert under(["31/01/1970", "01/31/1970", "02/02/1970"], type="date") == [30, 30, 32]
    assert under(["01/02/1970"], day_first=True) == [31]
    for cell, keys, cause in [
        ("01/02/1970", {"type": "date"}, "day or its month first"),
        ("01/31/1970", {"day_first": True}, "cannot have its day first"),
        ("2023-02-29", {"type": "date"}, "is not a date"),
    ]:
        with pytest.raises(InputError, match=cause):
            under([cell], **keys)
        column = Column(name="x", **keys)
        assert np.isnan(cell_by_cell(read(table_of([cell])), Schema(columns=[column]), column))


def test_the_bounds_of_a_date_are_dates_in_a_schema(tmp_path):
    text = '[[columns]]\nname = "x"\nmin = 1970-01-11\nmax = "1971-01-01"\n'
    schema = Schema.read(write(tmp_path / "a.toml", text))
    assert (schema.columns[0].type, schema.columns[0].min, schema.columns[0].max) == (
        "date",
        10,
        365,
    )
    assert "max = 1971-01-01" in schema.to_toml()
    assert Schema.read(write(tmp_path / "b.toml", schema.to_toml())) == schema
    assert Schema.model_validate_json(schema.model_dump_json()) == schema
    with pytest.raises(InputError, match="must be dates"):
        Schema.read(write(tmp_path / "c.toml", text.replace('"1971-01-01"', "1971")))


def test_later_dates_are_scored_with_a_warning():
    schema = draft(table_of(DAYS))[0]
    later = read(table_of(DAYS + pd.Timedelta(days=5000)))
    assert len(check_columns(later, schema, {}, None, ())) == 1


def test_the_audit_shows_a_date_as_one():
    schema = with_knots(draft(table_of(DAYS))[0], 4)
    inputs = ColumnInputs.read([read(table_of(DAYS[:2]))], schema, [], None).take(torch.tensor([1]))
    assert decode_rows(Rows(schema), inputs) == [{"x": "2015-01-08"}]


def test_dates_split_alike_from_text_and_from_a_data_frame():
    hashes = (row_hashes(read(table_of(days))) for days in (DAYS, DAYS.astype(str)))
    np.testing.assert_array_equal(*hashes)


MONTHS = (DAYS.dt.year - 1960) * 12 + DAYS.dt.month - 1
FIRSTS = SINCE_1970 - DAYS.dt.day + 1


@pytest.mark.parametrize(
    ("ending", "form", "stored", "days"),
    [
        ("dta", "%td", SINCE_1970 + 3653, SINCE_1970),
        ("dta", "%tdDD/NN/CCYY", SINCE_1970 + 3653, SINCE_1970),
        ("dta", "%tcDDmonCCYY_HH:MM", (SINCE_1970 + 3653) * 86_400_000, SINCE_1970),
        ("dta", "%tm", MONTHS, FIRSTS),
        ("xport", "MONYY7.", SINCE_1970 + 3653, SINCE_1970),
        ("sav", "MOYR8", (SINCE_1970 + 141_428) * 86_400, SINCE_1970),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_statistical_programs_dates_are_dates(drafted, tmp_path, ending, form, stored, days):
    path = tmp_path / f"t.{ending}"
    writer = getattr(pyreadstat, f"write_{ending}")
    writer(table_of(np.asarray(stored, float)), path, variable_format={"x": form})
    column, found = drafted(path)
    assert column.type == "date"
    np.testing.assert_allclose(found, days, atol=1e-6, rtol=0)
    if form != "%td":  # as a model that was trained on its numbers expects
        amounts = cells_of(path, Schema(columns=[Column(name="x", type="number")]))
        np.testing.assert_array_equal(amounts, stored)


@pytest.mark.parametrize("kind", [int, str])
def test_a_declared_category_stays_one(drafted, tmp_path, kind):
    cells = pd.Categorical((STEPS % 25).astype(kind))
    table_of(cells).to_parquet(tmp_path / "t.parquet")
    for source in cells, tmp_path / "t.parquet":
        assert drafted(source)[0].categories == tuple(map(str, range(25)))


def test_codes_keep_their_zeros(drafted):
    codes = ["038", "38", "V57", "250.1", "250.10", "042"]
    column, slots = drafted(np.resize(codes, ROWS))
    assert [column.categories[slot - 2] for slot in slots[:6]] == codes


def test_zeros_count_only_between_codes_that_nothing_else_tells_apart():
    assert under(["038", "38", "38.0", "0038"], categories=["38", "038"]) == [3, 2, 2, 2]
    assert under(["038", "38", "07"], categories=["038", "7"]) == [2, 2, 3]
    assert under(["038", "38"], categories=["038", "0038"]) == [2, 1]
    assert [positive_class(["38", "038"], label) for label in ("38", "038")] == [0, 1]


def test_padded_labels_and_numbers_are_what_they_were(drafted):
    frame = table_of(np.resize(["01", "1", "02", "2", "11"], ROWS))
    assert drafted(frame.x)[0].type == "number"
    for make in draft, private_draft:
        assert len(roles.class_names(make(frame.assign(outcome=frame.x))[0])) == 3


def test_padded_codes_without_letters_are_not_merged_in_silence():
    frame, notes = table_of(np.resize(["038", "38", "428"], ROWS)), []
    assert len(draft(frame)[0].column("x").categories) == 3
    ColumnInputs.read([read(frame)], private_draft(frame)[0], notes, None, lenient=True)
    assert "leading zeros" in notes[0]


def test_lists_of_ticks_are_categories_but_decimals_are_not(drafted):
    ticks = ["3,11", "1,2", "1,20", "5", "2,4,12"]
    column, slots = drafted(np.resize(ticks, ROWS))
    assert [column.categories[slot - 2] for slot in slots[:5]] == ticks
    column, found = drafted([f"{n / 100:.2f}".replace(".", ",") for n in STEPS])
    np.testing.assert_array_equal(found, STEPS / 100)


def test_a_stated_decimal_comma_rules_out_ticks():
    table = read(table_of(np.resize(["1,5", "2,5", "3"], ROWS)), decimal=",")
    assert settle_schema([table], None, ColumnChoices(), Notices()).column("x").type == "number"


def test_the_tiny_zero_of_sas_is_zero():
    cells = np.resize([16.0**-65, 1], ROWS)
    frame = table_of(cells).assign(outcome=cells.astype(str))
    schema = draft(frame)[0]
    assert (roles.class_names(schema), schema.column("x").integer) == (["0", "1"], True)
    assert under(cells[:2], categories=["1", "5.397605346934028e-79"]) == [3, 2]


def test_excels_errors_are_missing_whatever_the_markers(tmp_path):
    book = openpyxl.Workbook()
    for row in ["x", "y"], [1.5, 1], ["#DIV/0!", 1], ["#N/A", 1], ["#REF!", 1]:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    schema = Schema(columns=[Column(name="x", type="number")], missing=["-"])
    np.testing.assert_array_equal(cells_of(tmp_path / "t.xlsx", schema), [1.5, *[math.nan] * 3])
    assert under(["#REF!", "#NUM!"], categories=["#REF!"]) == [2, 0]
