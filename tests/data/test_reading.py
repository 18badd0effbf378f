"""A file as people save it gives the same rows as the clean one, or a message with the cause."""

import csv
import gzip
import io
from contextlib import suppress

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secure_dbfed.data.numbers import read_numbers
from secure_dbfed.errors import InputError
from tests.data.tables import PUBLIC, draft, encoded, read, texts, write
from tests.samples import patients

FRAME = patients(80)
FRAME.loc[[3, 70], "dose"] = np.nan
CLEAN = FRAME.to_csv(index=False)
HEADER, BODY = CLEAN.split("\n", 1)
QUOTED = FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL)
GERMAN = FRAME.to_csv(index=False, sep=";", decimal=",")
R_CSV = FRAME.set_axis(range(1, 161, 2)).to_csv(index_label=False, na_rep="NA")
R_QUOTED = FRAME.rename(index="case {}".format).to_csv(
    index_label=False, quoting=csv.QUOTE_NONNUMERIC
)

SAVED = {
    "R's row names": R_CSV,
    "R's row names with tabs": R_CSV.replace(",", "\t"),
    "R's row names and a trailing separator": R_CSV.replace("\n", ",\n"),
    "R's row names under a title": "Ward report\n\n" + R_CSV,
    "R's row names as text": R_QUOTED,
    "R's write.table": R_QUOTED.replace(",", " "),
    "R's write.csv": "," + R_CSV,
    "semicolons and decimal commas": GERMAN,
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "byte-order mark": "\ufeff" + QUOTED,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "spaces": CLEAN.replace(",", " , "),
    "spaces around quotes": QUOTED.replace(",", " , ").replace("\n", " \n"),
    "header case": f"{HEADER.upper()}\n{BODY}",
    "label case": CLEAN.replace("Male", "male", 9).replace("yes", "YES", 9),
    "full stops": CLEAN.replace("yes\n", "yes.\n", 9),
    "zero-width space": CLEAN.replace("west", "west\u200b", 9),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,,,\n", 3),
    "title": "Ward report\n\n" + CLEAN,
    "title with a comma over semicolons": "Bericht, Mai 2024\n" + GERMAN,
    "padded title": "Ward report,,,,\n" + CLEAN,
    "wide title": "Exported,by,admin\n" + CLEAN,
    "separator line": "sep=;\n" + GERMAN,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "closing note": CLEAN + "\nSum of all doses: 182\nFor internal use\n",
    "a column twice": pd.concat([FRAME, FRAME.dose], axis=1).to_csv(index=False),
    "headings over the header": "Patient,,Stay,,Result\n" + CLEAN,
    "repeated header": CLEAN.replace(",yes\n", f",yes\n{HEADER}\n", 2),
    **{f"missing {m}": FRAME.to_csv(index=False, na_rep=m) for m in ("?", "NA", "n/a", "N/A")},
}


@pytest.mark.parametrize("schema", [None, PUBLIC], ids=["drafted", "public"])
@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_read_like_the_clean_table(tmp_path, form, schema):
    assert encoded(write(tmp_path / "t.csv", SAVED[form]), schema) == encoded(FRAME, schema)


def test_formats_read_alike(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    FRAME.set_axis(range(5, 165, 2)).iloc[list(range(80))].to_parquet(tmp_path / "t.parquet")
    FRAME.to_excel(tmp_path / "t.XLSX", index=False, startrow=2, startcol=1, engine="openpyxl")
    for name in ("t.csv.gz", "t.parquet", "t.XLSX"):
        assert encoded(tmp_path / name) == encoded(FRAME), name


def test_a_file_without_a_header_takes_its_names_in_order(tmp_path):
    path = write(tmp_path / "t.data", "|a comment\n" + BODY)
    assert encoded(path, PUBLIC) == encoded(FRAME, PUBLIC)
    assert encoded(path, columns=list(FRAME)) == encoded(FRAME)
    with pytest.raises(InputError, match="--columns"):
        encoded(path)
    with pytest.raises(InputError, match="cannot be the 2 expected"):
        read(path, columns=["a", "b"])


def test_a_first_row_that_holds_a_columns_name_is_still_data(tmp_path):
    table = read(
        write(tmp_path / "t.csv", "40,smoker,no\n50,never,no\n"), columns=["a", "smoker", "y"]
    )
    assert texts(table, "a") == ["40", "50"]


def test_a_header_that_looks_like_data_is_doubted_even_without_a_target(tmp_path):
    _, notices = draft(write(tmp_path / "t.csv", BODY), target=None, sensitive=())
    assert "looks like data" in notices.private[0]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(tmp_path, encoding):
    (path := tmp_path / "t.csv").write_bytes("a,b\nZürich,1\n".encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        read(path)
    assert texts(read(path, encoding=encoding), "a") == ["Zürich"]


def test_a_byte_order_mark_is_dropped_when_utf8_is_named(tmp_path):
    path = write(tmp_path / "t.csv", "\ufeff" + QUOTED)
    assert encoded(path, encoding="utf-8") == encoded(FRAME)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "a,b\n", "is empty"),
        ("t.csv", "a,b,A\n1,2,3\n", "repeated column name: 'a', 'A'"),
        ("t.csv", "a,b,c\n1,2,3\n1,2\n", "row 3 has 2 cell"),
        ("t.csv", "a,b,c\n1,2,3\n1,2,3\n1,2,3,4\n", "row 4 has 4 cell"),
        ("t.csv", 'a,b\n1,2\n3,"x\n4,5\n', "row 3.*quotation"),
        ("t.csv", 'a,b,c\n1,"x,3\n4,5,6\n7,8",9\n', "row 2.*whole rows"),
        ("t.csv.gz", "a,b\n1,2\n", "Cannot read"),
        ("t.parquet", "a,b\n1,2\n", "Cannot read"),
        ("t.xlsx", "a,b\n1,2\n", "Cannot read"),
        ("t.xls", "", "Save it as"),
        ("t.csv", ",".join(map("c{}".format, range(5001))), "the limit is 5,000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_file_is_refused_with_its_cause(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause):
        read(write(tmp_path / name, text))


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1,2,3\n1,4,5\n",
        "a,b\n1,2,3\n2,4,5\n3,6\n",
        "a,b\n1,2,3\n2,4,\n",
        "a,b,\n1,2,3\n2,4,5\n",
    ],
    ids=["names repeat", "a row without one", "one last cell", "an unnamed last column"],
)
def test_a_cell_too_many_is_no_row_name_unless_all_rows_agree(tmp_path, text):
    with pytest.raises(InputError, match="row 2 has 3 cell"):
        read(write(tmp_path / "t.csv", text))


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.sampled_from([",5", ",5,", ",5,6", ",,6"]), min_size=2, max_size=4))
def test_one_more_row_never_decides_between_row_names_and_data(tmp_path_factory, ends):
    path, firsts = tmp_path_factory.mktemp("names") / "t.csv", set()
    for rows in (ends[:-1], ends):
        write(path, "a,b\n" + "".join(f"{n}{end}\n" for n, end in enumerate(rows)))
        with suppress(InputError):
            firsts.add(texts(read(path, columns=["a", "b"]), "a")[0])
    assert len(firsts) <= 1


def test_bytes_are_read_as_their_text(tmp_path):
    raw = FRAME.assign(**{n: FRAME[n].map(str.encode) for n in ("ward", "sex", "outcome")})
    raw.assign(hash=[bytes([255, n]) for n in range(80)]).to_parquet(tmp_path / "t.parquet")
    for source in (raw.rename(columns=str.encode), tmp_path / "t.parquet"):
        assert encoded(source, PUBLIC) == encoded(FRAME, PUBLIC)
        assert draft(source)[0].column("outcome").categories == ("no", "yes")
    towns = pd.DataFrame({"a": ["Zürich".encode("cp1252"), None]})
    assert texts(read(towns, encoding="cp1252"), "a") == ["Zürich", ""]
    assert texts(read(towns), "a") == ["Z\\xfcrich", ""]


def test_a_stored_schema_that_spells_bytes_as_python_does_still_matches_them():
    raw = FRAME.assign(**{n: FRAME[n].map(str.encode) for n in ("ward", "sex", "outcome")})
    stored = PUBLIC.replacing(
        *(
            column.model_copy(update={"categories": [str(c.encode()) for c in column.categories]})
            for column in PUBLIC.columns[2:]
        )
    )
    assert encoded(raw, stored) == encoded(FRAME, PUBLIC)


def test_a_row_that_may_have_shifted_is_named(tmp_path):
    table = read(write(tmp_path / "t.csv", "a,b,c\n1,20,\n2,30,x\n3,1,200,\n"))
    assert "row 4 has more separators" in table.notes[0]


def test_a_quoted_value_may_span_lines(tmp_path):
    table = read(write(tmp_path / "t.csv", 'note,b,c\n"one, two\nthree",1,1\nfour,2,2\n'))
    assert texts(table, "note") == ["one, two\nthree", "four"]
    assert table.lines.tolist() == [2, 4]


_CELL = st.sampled_from(
    ["1", "25", "1,5", "0,25", "2.5", "", "yes", "east wing", "a, b", "it's", "x;y"]
)


@settings(max_examples=150)
@given(st.sampled_from(",;\t|"), st.integers(2, 5), st.data())
def test_any_separator_gives_back_the_cells(tmp_path_factory, separator, width, data):
    row = st.lists(_CELL, min_size=width, max_size=width).filter(any)
    rows, names = data.draw(st.lists(row, min_size=1, max_size=30)), list("ABCDE"[:width])
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([names, *rows])
    path = write(tmp_path_factory.mktemp("cells") / "t.csv", text.getvalue())
    for known in ((), names):
        table = read(path, columns=known, header_rows=1, footer_rows=0)
        assert [texts(table, n) for n in names] == [list(c) for c in zip(*rows, strict=True)]


def _workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_notes_beside_a_sheet_are_passed_over_but_two_tables_need_a_choice(tmp_path):
    may, june = [["a", "b"], [1, 2]], [["a", "b"], [3, 4]]
    assert texts(read(_workbook(tmp_path / "a.xlsx", notes=[["Hi"], ["x"]], may=may)), "a") == ["1"]
    both = _workbook(tmp_path / "b.xlsx", may=may, june=june)
    with pytest.raises(InputError, match=r"'may', 'june'.*--sheet"):
        read(both)
    assert texts(read(both, sheet="June"), "a") == ["3"]


@pytest.mark.parametrize("decimal", [None, ","])
def test_a_sheets_stored_numbers_have_no_locale(tmp_path, decimal):
    path = _workbook(tmp_path / "t.xlsx", s=[["a", "b"], [1.234, "1,5"], [2.125, "2,5"]])
    table = read(path, decimal=decimal)
    assert read_numbers(table, "a", {""}).tolist() == [1.234, 2.125]
    assert read_numbers(table, "b", {""}).tolist() == [1.5, 2.5]


def test_every_kind_of_frame_column_is_read():
    frame = pd.DataFrame(
        {
            "nullable": pd.array([1, None], "Int64"),
            "coded": pd.Categorical([1, "x"]),
            "binned": pd.cut([1, 5], [0, 3, 9]),
            "mixed": [2.5, None],
            "sparse": pd.arrays.SparseArray([0.0, 1.5]),
            "half": np.array([0.5, np.nan], np.float16),
            "flag": [True, False],
        }
    )
    table = read(frame)
    assert [texts(table, name) for name in frame] == [
        ["1", ""], ["1", "x"], ["(0, 3]", "(3, 9]"], ["2.5", ""], ["0", "1.5"], ["0.5", ""],
        ["True", "False"],
    ]  # fmt: skip


def test_a_stored_nan_is_missing_whatever_the_markers(tmp_path):
    pq.write_table(pa.table({"a": [1.234, float("nan")]}), tmp_path / "t.parquet")
    numbers = read_numbers(read(tmp_path / "t.parquet", decimal=","), "a", {""})
    np.testing.assert_array_equal(numbers, [1.234, np.nan])


@pytest.mark.parametrize("separator", ";\t")
def test_long_notes_do_not_hide_the_separator(tmp_path, separator):
    notes = [f'{n} said, "fine"; then, left\n' * 7 + "well, " * 300 for n in range(len(FRAME))]
    text = FRAME.assign(note=notes).iloc[:, [5, 0, 1, 2, 3, 4]].to_csv(index=False, sep=separator)
    assert encoded(write(tmp_path / "t.csv", text)) == encoded(FRAME)
