"""Second headers and footers are named, and the option that is advised gives the clean table."""

import csv
import io
import re
from contextlib import suppress

import openpyxl
import pandas as pd
import pytest

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.preparation import ColumnChoices, settle_schema
from secure_dbfed.data.survey import Survey
from secure_dbfed.errors import InputError
from secure_dbfed.runs.sources import Supplied, load_dataset
from tests.cli.calling import document, refusal, succeeds
from tests.data.tables import PUBLIC, encoded, read, texts, write
from tests.samples import patients

FRAME = patients(80)
CLEAN = FRAME.to_csv(index=False)
HEADER, BODY = CLEAN.split("\n", 1)
QUESTIONS = 'Your age,"How much,\nin mg?",Your ward,Your sex,Did it help?\n'
IDS = ",".join(f"QID{n}" for n in range(5)) + "\n"

# The file, the rows that its refusal names, and the option.
EXTRA = {
    "responses": (f"{HEADER}\n,,Response,Response,Response\n{BODY}", "row 2", {"header_rows": 2}),
    "units": (f"{HEADER}\nyears,mg,,,\n{BODY}", "row 2", {"header_rows": 2}),
    "three": (f"{HEADER}\n{QUESTIONS}{IDS}{BODY}", "rows 2 and", {"header_rows": 3}),
    "titled": (f"Report,May\n\n{HEADER}\n{IDS}{BODY}", "row 4", {"header_rows": 2}),
    "note": (CLEAN + "For internal use\n", "row 82", {"footer_rows": 1}),
    "padded notes": (CLEAN + ",,,,\nNotes,,,,\nNone,,,,\n", "rows 83 and 84", {"footer_rows": 2}),
    "total": (CLEAN + "Total,182.5,,,\n", "row 82", {"footer_rows": 1}),
}


def saved(path, text):
    if path.suffix == ".csv":
        return write(path, text)
    book = openpyxl.Workbook()
    for row in csv.reader(io.StringIO(text)):
        book.active.append([cell or None for cell in row])
    book.save(path)
    return path


@pytest.mark.parametrize("schema", [None, PUBLIC], ids=["drafted", "public"])
@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize("case", EXTRA)
def test_extra_rows_are_named_with_the_option_that_skips_them(tmp_path, case, name, schema):
    text, rows, options = EXTRA[case]
    ((option, count),) = options.items()
    path = saved(tmp_path / name, text)
    with pytest.raises(InputError, match=f"{rows} .*--{option.replace('_', '-')} {count}"):
        read(path, schema)
    assert encoded(path, schema, **options) == encoded(FRAME, schema)
    assert not read(path, schema, **options).blank_lines


def test_boxes_to_tick_are_named_after_their_question(tmp_path):
    rows = "".join(f"{n},{'Saw' * (n % 2)},{'Drill' * (n % 3 > 0)},,f,no\n" for n in range(20))
    text = f"id,Tools,,,sex,y\n,Saw,Drill,File,Response,Response\n{rows}"
    path, names = write(tmp_path / "t.csv", text), ["id", "Tools", "Tools Drill", "Tools File"]
    for known in ((), ["id", "Tools", "sex", "y"]):
        with pytest.raises(InputError, match="--header-rows 2"):
            read(path, columns=known)
        table = read(path, columns=known, header_rows=2)
        assert list(table.header.values()) == [*names, "sex", "y"]
        assert texts(table, "Tools Drill")[:3] == ["", "Drill", "Drill"]


def test_exports_that_were_pasted_together_lose_each_of_their_header_rows(tmp_path):
    path = write(tmp_path / "t.csv", f"{HEADER}\n{IDS}{BODY}" * 2)
    assert encoded(path, header_rows=2) == encoded(pd.concat([FRAME, FRAME]))


@pytest.mark.parametrize("options", [{"header_rows": 2}, {"footer_rows": 1}])
def test_an_option_never_leaves_out_a_record(tmp_path, options):
    rare = FRAME.assign(ward=["far", *FRAME.ward[1:-1], "near"]).to_csv(index=False)
    for text in CLEAN, rare:
        with pytest.raises(InputError, match="looks like data"):
            read(write(tmp_path / "t.csv", text), **options)


@pytest.mark.parametrize("options", [{"header_rows": 0}, {"footer_rows": -1}, {"footer_rows": 80}])
def test_an_impossible_count_is_refused(tmp_path, options):
    with pytest.raises(InputError, match=r"must be|no rows"):
        read(write(tmp_path / "t.csv", CLEAN), **options)


def test_rows_in_doubt_can_be_declared_data(tmp_path):
    path = write(tmp_path / "t.csv", f"{HEADER}\n{IDS}{BODY}Total,1,,,\n")
    assert len(read(path, header_rows=1, footer_rows=0)) == 82


def test_a_run_that_an_earlier_release_began_keeps_its_rows(tmp_path):
    path = write(tmp_path / "t.csv", CLEAN + ",,Checked by Ann,,\n")
    config = TrainConfig(data=path, target="outcome", sensitive="sex", clients=2)
    assert load_dataset(config, Supplied(), survey=Survey(by_position=True))[1].rows_left_out == 1
    with pytest.raises(InputError, match="--footer-rows 1"):
        load_dataset(config, Supplied())


def test_a_rare_value_at_either_end_is_data(tmp_path):
    rows = "".join(f"case{n},east\n" for n in range(20))
    assert len(read(write(tmp_path / "t.csv", f"id,ward\na,far\n{rows}b,near\n"))) == 22
    with pytest.raises(InputError, match="--footer-rows 1"):
        read(write(tmp_path / "t.csv", f"id,ward\n{rows}Total,20\n"))


@pytest.mark.parametrize("options", [{}, {"header_rows": 2}, {"footer_rows": 1}])
@pytest.mark.parametrize("case", ["clean", *EXTRA])
def test_one_more_person_changes_no_other_row(tmp_path, case, options):
    """Wherever they stand, and however much they look like a header or a note."""
    lines = re.split(r"(?<=[^,]\n)|(?<=,,\n)", CLEAN if case == "clean" else EXTRA[case][0])
    records = [n for n, line in enumerate(lines) if line[:1].isdigit()]

    def others(text):
        with suppress(InputError):
            table = read(write(tmp_path / "t.csv", text), PUBLIC, **options)
            rows = zip(*(texts(table, name) for name in FRAME), strict=True)
            return [row for row in rows if row[0] != "new"]

    before = others("".join(lines))
    for person in ("new,1.5,east,Male,no\n", "new,mg,Response,Response,Response\n", "new,,,,\n"):
        for place in (records[0], records[40], records[-1] + 1):
            after = others("".join([*lines[:place], person, *lines[place:]]))
            assert None in (before, after) or before == after


@pytest.mark.parametrize(
    "text", [",a,b\nAnn,x,y\n1,2,3\n4,5,6\n", BODY], ids=["a fuller row of words", "no header"]
)
def test_a_private_draft_takes_no_record_for_the_names(tmp_path, text):
    tables = [read(write(tmp_path / "t.csv", text))]
    with pytest.raises(InputError, match="--target"):
        settle_schema(tables, None, ColumnChoices(), Notices(), private=True)


def test_a_column_is_kept_once_only_if_its_copy_agrees_in_every_row():
    twice = pd.concat([FRAME, FRAME.dose.rename("Dose")], axis=1)
    assert list(read(twice).header.values()) == list(FRAME)
    twice.iloc[40, -1] += 1
    with pytest.raises(InputError, match="repeated column name"):
        read(twice)


def test_the_options_work_in_commands_and_in_a_config(tmp_path):
    path, run = write(tmp_path / "t.csv", f"{HEADER}\n{IDS}{BODY}Total,1,,,\n"), tmp_path / "run"
    config = write(tmp_path / "c.toml", "header_rows = 2\nfooter_rows = 1\nmodel = 'linear'\n")
    roles = "--target", "outcome", "--sensitive", "sex"
    options = "--header-rows", 2, "--footer-rows", 1
    succeeds("train", "--config", config, "--data", path, *roles, "--rounds", 1, "--out", run)
    assert "QID" not in succeeds("schema", path, *roles, *options).stdout
    assert "--header-rows 2" in refusal("predict", run, "--data", path)
    assert len(document("predict", run, "--data", path, *options)["predictions"]) == 80
    assert document("evaluate", run, "--data", path, *options)["data"]["test_rows"] == 80
