"""Each refusal's advice is followed here, and must then lead to training."""

import gzip
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w

from secure_dbfed.data.schema import Schema
from secure_dbfed.data.tensors import tensor_inputs
from secure_dbfed.errors import InputError
from tests.cli.calling import call, document, refusal, succeeds, words
from tests.data.images.layouts import own_table
from tests.data.tables import write
from tests.samples import patients

ROLES = ["--target", "outcome", "--sensitive", "sex"]
FRAME = patients(100)
CLEAN = FRAME.to_csv(index=False)
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def changed(column, *cells):
    return FRAME.assign(**{column: [*cells, *FRAME[column][len(cells) :]]})


def saved(*contents):
    """The names of one file for each frame, text or bytes."""
    for place, content in enumerate(contents):
        content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        Path(f"{place}.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return [Path(f"{place}.csv").resolve() for place in range(len(contents))]


def training(files, *options):
    data = [word for name in files for word in ("--data", name)]
    return ["train", *data, *ROLES, "--rounds", 1, "--local-epochs", 1, "--out", "run", *options]


def edited_draft(files, column, **keys):
    succeeds("schema", *files, *ROLES, "--out", "schema.toml")
    draft = tomllib.loads(Path("schema.toml").read_text(encoding="utf-8"))
    next(one for one in draft["columns"] if one["name"] == column).update(keys)
    write(Path("schema.toml"), tomli_w.dumps(draft))
    return ["--schema", "schema.toml"]


def trained_schema():
    return Schema.read(Path("run/schema.toml"))


BY_OPTION = {
    "stray cell": ([changed("age", "~5")], "name it with --missing", ["--missing", "~5"]),
    "stray label": (
        [FRAME.assign(outcome=["x", *[0, 1, 1] * 33])], "with --missing", ["--missing", "x"],
    ),
    "too large": ([changed("dose", -1e308)], "is too large.*--missing", ["--missing", "-1e+308"]),
    "thousands": (
        [FRAME.assign(dose="1,234")], "--decimal . or --decimal ,", ["--decimal", "."],
    ),
    "cp1252": (
        [changed("ward", "Zürich").to_csv().encode("cp1252")], "cp1252", ["--encoding", "cp1252"],
    ),
    "utf-16": ([CLEAN.encode("utf-16")], "or utf-16 ", ["--encoding", "utf-16"]),
    "no mark": ([CLEAN.encode("utf-16-le")], "or utf-16-le", ["--encoding", "utf-16-le"]),
    "no header": ([BODY], "with --columns", ["--columns", HEADER]),
    "no header, equal cells": ([f"1,1,x,Male,no\n{BODY}"], "with --columns", ["--columns", HEADER]),
    "one file's column": (
        [FRAME, FRAME.drop(columns="dose")], "or --drop 'dose'", ["--drop", "dose"],
    ),
    "few rows of a class": (
        [FRAME.assign(outcome=["no", *["yes"] * 99])], "another column", ["--target", "ward"],
    ),
    "one class": ([FRAME.assign(outcome="no")], "another --target", ["--target", "ward"]),
}  # fmt: skip


@pytest.mark.parametrize("case", BY_OPTION)
def test_the_option_that_is_advised_works(case):
    contents, advice, options = BY_OPTION[case]
    files = saved(*contents)
    assert re.search(advice, refusal(*training(files)))
    succeeds(*training(files, *options))


OPEN_QUOTE = CLEAN.replace("east", '"east', 1)
BY_EDITING = {
    "long cell": (changed("ward", "x" * 140_000), "row 2: a cell is too long.*Shorten", FRAME),
    "open quote": (OPEN_QUOTE, "Close the quot", CLEAN.replace("east", '"east"', 1)),
    "open quote in a long file": (OPEN_QUOTE + BODY * 60, "left open there, close it", CLEAN),
    "separator in a value": (
        CLEAN.replace("east", "east,2", 1), "in quotes", CLEAN.replace("east", '"east,2"', 1),
    ),
    "a name too few": (
        CLEAN.removeprefix("age,"), "add a name to the header", CLEAN,
    ),
    "all too large": (FRAME.assign(dose=FRAME.dose * 1e307), "is too large.*Correct it", FRAME),
    "a target too large": (FRAME.assign(outcome=[1e307, 1e308] * 50), "too large.*Correct", FRAME),
    "400 digits": (changed("age", "9" * 400), "is too large.*empty the cell", changed("age", "")),
    "two marks": (changed("dose", "1,5"), "Write them one way", changed("dose", "1.5")),
    "percent": (changed("dose", "12%"), "Write them one way", changed("dose", 0.12)),
    "name twice": (CLEAN.replace("dose", "Age"), "Rename one", CLEAN.replace("dose", "Age 2")),
}  # fmt: skip


@pytest.mark.parametrize("case", BY_EDITING)
def test_the_edit_that_is_advised_works(case):
    broken, advice, mended = BY_EDITING[case]
    assert re.search(advice, refusal(*training(saved(broken))))
    succeeds(*training(saved(mended)))


BY_SCHEMA = {
    "a lone code": ([changed("age", "V10")], "age", {"type": "category"}),
    "a code as a class": (
        [FRAME.assign(outcome=["x", *[0, 1, 1] * 33])], "outcome", {"type": "category"},
    ),
    "numbered classes": (
        [FRAME.assign(outcome=[*range(0, 250, 10)] * 4)], "outcome",
        {"categories": [*range(0, 250, 10)]},
    ),
    "a rare class": (
        [FRAME.assign(outcome=["no"] * 4 + ["yes"] * 96)], "outcome", {"categories": ["no", "yes"]},
    ),
    "other groups at each site": ([FRAME, FRAME.assign(sex=FRAME.sex.str[0])], "sex", {}),
}  # fmt: skip


@pytest.mark.parametrize("case", BY_SCHEMA)
def test_schema_gives_the_draft_that_a_refusal_says_to_edit(case):
    contents, column, keys = BY_SCHEMA[case]
    files = saved(*contents)
    message = refusal(*training(files))
    assert "in a schema" in message
    assert words(message.removeprefix("Error:")) in words(succeeds("schema", *files, *ROLES).stderr)
    succeeds(*training(files, *edited_draft(files, column, **keys)))
    assert trained_schema().column(column).type == "category"


@pytest.mark.parametrize(
    "contents",
    [
        [changed("dose", "1,5")],
        [changed("dose", 1e308)],
        [FRAME.assign(dose="1,234")],
        [FRAME.assign(sex="")],
        [FRAME.assign(sex="Male", outcome="no")],
        [FRAME, FRAME.drop(columns=["dose", "sex"])],
        [FRAME, changed("age", "secret")],
    ],
    ids=["two marks", "too large", "ambiguous", "empty", "constant", "lacking", "second file"],
)
def test_no_fault_in_the_cells_stops_a_draft(contents):
    result = succeeds("schema", *saved(*contents), *ROLES, "--out", "schema.toml")
    assert "Training would stop here" in words(result.stderr)
    assert Schema.read(Path("schema.toml")).column("age").complete
    assert "secret" not in Path("schema.toml").read_text(encoding="utf-8")


def test_the_bins_that_are_printed_can_be_pasted():
    files = saved(FRAME.rename(columns={"age": "patient's age"}))
    target = ["--target", "patient's age"]
    printed = re.search(r"as in (--bins .*), or list", refusal(*training(files, *target)))[1]
    assert len(document(*training(files, *target, *shlex.split(printed)))["classes"]) == 3


def test_dropping_is_not_advised_for_a_column_that_cannot_be_dropped():
    assert "--drop" not in refusal(
        *training(saved(FRAME, FRAME.rename(columns={"outcome": "g"})), "--drop", "g")
    )
    many = np.repeat([f"c{n}" for n in range(1001)], 5)
    assert "--drop" not in refusal(*training(saved(patients(5005).assign(sex=many))))


def test_an_encoding_that_failed_is_not_advised_again():
    FRAME.to_stata("0.csv", write_index=False)
    advice = refusal(*training(["0.csv"], "--encoding", "cp1252")).split("text.", 1)[1]
    assert "cp1252" not in advice
    assert "format's ending" in advice
    succeeds(*training([Path("0.csv").rename("0.dta")]))


def test_a_packed_file_is_to_be_unpacked():
    FRAME.to_stata("t.dta.gz", write_index=False)
    assert "Unpack it" in refusal(*training(["t.dta.gz"]))
    Path("t.dta").write_bytes(gzip.decompress(Path("t.dta.gz").read_bytes()))
    succeeds(*training(["t.dta"]))


def test_every_sheet_that_is_offered_can_be_chosen():
    with pd.ExcelWriter("t.xlsx") as book:
        FRAME.to_excel(book, sheet_name="site 1", index=False)
        FRAME[:60].to_excel(book, sheet_name="site_1", index=False)
    assert "'site 1', 'site_1'. Choose one with --sheet" in refusal(*training(["t.xlsx"]))
    assert document(*training(["t.xlsx"], "--sheet", "site_1"))["data"]["test_rows"] == 11


@pytest.mark.parametrize(
    ("cells", "keys"),
    [
        (range(100), {"type": "number"}),
        (["01/03/2024", "01/02/2024"] * 50, {"type": "date", "day_first": True}),
        ([1, 2, *[""] * 98], {"type": "number", "min": 0, "max": 9}),
    ],
    ids=["identifier", "dates", "nearly empty"],
)
def test_a_column_that_was_left_out_can_be_brought_back(cells, keys):
    files = saved(FRAME.assign(extra=cells))
    assert "a number also its min and max" in words(succeeds("schema", *files).stderr)
    succeeds(*training(files, *edited_draft(files, "extra", **keys)))
    assert trained_schema().column("extra").type == keys["type"]


def test_a_constant_column_is_named_only_at_the_site():
    files = saved(FRAME.assign(k=7, c=["a", "A"] * 50, flag=["x", ""] * 50))
    assert "nothing: 'k', 'c'. Check" in words(succeeds(*training(files)).stderr)
    assert "Constant" not in Path("run/report.json").read_text()
    shutil.rmtree("run")
    assert "Constant" not in succeeds(*training(files, "--drop", "k", "--drop", "c")).stderr
    assert "Constant" not in succeeds("schema", *saved(FRAME.assign(k=7), FRAME.assign(k=8))).stderr


def test_a_finished_run_is_evaluated_past_an_unknown_label_as_advised():
    succeeds(*training(saved(FRAME)))
    rows = FRAME.assign(outcome=FRAME.outcome.mask(FRAME.index < 8, "open"))
    evaluation = ["evaluate", "run", "--data", *saved(rows)]
    assert "name it with --missing" in refusal(*evaluation)
    assert document(*evaluation, "--missing", "open")["data"]["rows_left_out"] == 8


def test_a_tensor_that_is_too_large_is_not_called_infinite():
    values = np.array([[1, 2], [3, 1e39]])
    with pytest.raises(InputError, match=r"Row 1 .* too large.*Scale"):
        tensor_inputs("x", values)
    assert len(tensor_inputs("x", values / 1e9)) == 2


def test_the_advice_on_a_table_of_images_works(tmp_path):
    table = own_table(tmp_path)
    frame = pd.read_csv(table)
    frame.assign(mask=frame.photo).to_csv(table, index=False)
    (tmp_path / "scans/4.png").write_bytes(b"P5 10000 10000 255\n")
    command = training([table], "--target", "finding", "--image-size", 8, "--clients", 2)
    assert "Choose one with --image-column" in refusal(*command)
    command += ["--image-column", "photo"]
    assert "or leave it out" in call(*command).stderr
    (tmp_path / "scans/4.png").unlink()
    assert "Give other rows as --test, or leave it out" in call(*command, "--test", table).stderr
    succeeds(*command)
