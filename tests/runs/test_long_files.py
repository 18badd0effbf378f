"""`predict` reads a long file in pieces, and must say and write what it would for the whole."""

import errno
import json
import tempfile

import numpy as np
import pytest

import secure_dbfed
from secure_dbfed import spool
from secure_dbfed.data.reading import ReadOptions, read_table
from secure_dbfed.inference import in_use, new_rows
from secure_dbfed.models import inference
from secure_dbfed.storage import to_json
from tests.cli.calling import call, refusal, succeeds
from tests.samples import COLUMNS, patients

PIECE, ROWS = 200, 900


def visits(rows, seed):
    days = np.datetime64("2020-01-01") + np.random.default_rng(seed).integers(900, size=rows)
    table = patients(rows, seed).assign(seen=days.astype(str))
    return table.assign(dose=table.dose.fillna(1).round(2))


NEW = visits(ROWS, 1).astype(str)
NEW.insert(0, "id", [f"P{row:04}" for row in range(ROWS)])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, common = tmp_path_factory.mktemp("runs"), COLUMNS | {"rounds": 10, "clients": 2}
    rule = {"fair": "demographic-parity", "known_group": True, "max_gap": 0.01}
    rows = visits(1500, 0)
    secure_dbfed.train(common | {"model": "additive"}, data=rows, out=folder / "additive")
    unequal = rows.assign(sex=np.where(rows.age > rows.age.median(), "Female", "Male"))
    secure_dbfed.train(common | rule, data=unequal, out=folder / "rule")
    return folder


@pytest.fixture
def both_ways(runs, monkeypatch):
    """What `predict` gives in pieces, which is checked to be what it gives for the whole file."""
    for module in (inference, in_use, new_rows):  # batches that lie across the pieces
        monkeypatch.setattr(module, "rows_at_once", lambda *_, **__: 67)
    monkeypatch.setattr(spool, "_IN_MEMORY", 100)

    def predict(path, *options, run="additive"):
        found = []
        for rows in (10 * ROWS, PIECE):
            monkeypatch.setattr(new_rows, "ROWS_IN_A_PIECE", rows)
            result = call("predict", runs / run, "--data", path, "--scores", *options)
            found.append((result.exit_code, result.stderr, result.stdout.splitlines()))
        assert found[0] == found[1]
        return result

    return predict


def changed(**columns):
    """Each column's cells by row. None stands for all rows."""
    rows = NEW.copy()
    for name, cells in columns.items():
        for row, text in cells.items():
            rows.loc[slice(None) if row is None else np.ravel(row), name] = text
    return rows


def text(rows=NEW, lines=(), **options):
    written = rows.to_csv(**{"index": False} | options).splitlines()
    for place, line in sorted(dict(lines).items(), reverse=True):
        written.insert(place, line)
    return "\n".join(written) + "\n"


BLANK, END, LATE = "," * (NEW.shape[1] - 1), ROWS + 1, ROWS - 30
SOME = tuple(range(50, ROWS, 100))
FILES = {
    "a late comma settles the mark": (
        text(changed(dose={None: "1,250", LATE: "1,5"}), sep=";"),
        "",
    ),
    "another column settles it": (text(changed(dose={None: "1,250"}, id={LATE: "2,5"})), ""),
    "nothing settles it": (text(changed(dose={None: "2", LATE: "1,250"})), "is ambiguous"),
    "hundreds all over": (
        text(changed(dose={None: "2", 3: "1.250"} | {row: str(100 + row) for row in SOME})),
        "is ambiguous",
    ),
    "two marks": (text(changed(dose={None: "2", 3: "1.5", LATE: "1,5"})), "has a decimal comma"),
    "a late percentage": (text(changed(dose={LATE: "5%"})), "has no percent sign"),
    "text for numbers": (text(changed(dose={SOME[2:]: "x"})), "(7 such cell(s))"),
    "an earlier column fails later": (text(changed(age={LATE: "x"}, dose={3: "y"})), "'x' is not"),
    "text for dates": (text(changed(seen={SOME[2:]: "x"})), "(7 such cell(s))"),
    "other categories": (text(changed(ward={SOME[3:]: "roof"})), "6 such cell(s)"),
    "one piece out of range": (text(changed(age={tuple(range(200, 400)): "500"})), "200 of 900"),
    "one piece empty": (text(changed(age={tuple(range(200, 400)): ""})), "'age' in 200"),
    "a column empty": (text(changed(age={None: ""})), "empty in 900 of 900"),
    "blank records": (
        text(lines=dict.fromkeys([1, PIECE + 1, PIECE + 2, 500, END], BLANK) | {300: ""}),
        "5 record(s) hold no value",
    ),
    "a repeated header": (text(lines={700: ",".join(NEW)}), "repeat the header"),
    "a short row": (text(lines={700: "1,2"}), "row 701 has 2 cell(s)"),
    "a late separator": (text(lines={700: ",".join(NEW.iloc[0]) + ","}), "more separators"),
    "an open quote": (text(lines={LATE: '"x'}), "quotation marks"),
    "a closing note": (text(lines={END: "\nExported today"}), "left out as a footer"),
    "a total": (text(lines={END: "Total" + BLANK}), "--footer-rows 1"),
    "a total that is a name": (text(changed(id={300: "Total", ROWS - 1: "Total"})), ""),
    "a second header": (text(lines={1: ",".join("x" * NEW.shape[1])}), "--header-rows 2"),
    "row names": (text(index=True, index_label=False), "as a row name"),
    "row names that repeat": (
        text(NEW.rename(index={LATE: 3}), index=True, index_label=False),
        "a cell too many",
    ),
    "a column twice": (text(NEW.assign(AGE=changed(age={LATE: "1"}).age)), "columns differ"),
}


@pytest.mark.parametrize("name", FILES)
def test_pieces_are_read_as_the_whole_file_is(both_ways, tmp_path, name):
    content, said = FILES[name]
    (path := tmp_path / "new.csv").write_text(content)
    result = both_ways(path, "--keep", "id")
    assert said in " ".join(result.stderr.split()) if said else result.exit_code == 0


@pytest.mark.parametrize("sex", ["", "neither"])
def test_a_rule_reads_the_groups_of_the_whole_file(both_ways, tmp_path, sex):
    (path := tmp_path / "new.csv").write_text(text(changed(sex={SOME[3:]: sex}), {300: BLANK}))
    said = both_ways(path, run="rule").stderr
    assert ("is none of" if sex else "6 row(s)") in said


def test_parquet_in_pieces_gives_one_json_document(both_ways, tmp_path):
    visits(ROWS, 1).to_parquet(path := tmp_path / "new.parquet", row_group_size=330)
    assert len(list(read_table(path, ReadOptions(rows_at_once=PIECE)).pieces())) > 3
    printed = both_ways(path, "--json", "--reasons", 2, "--keep", "ward").stdout
    assert printed == to_json(document := json.loads(printed))
    assert len(document["reasons"]) == len(document["kept"]["ward"]) == ROWS


def test_a_late_fault_leaves_no_output(both_ways, runs, tmp_path):
    (path := tmp_path / "new.csv").write_text(text())
    printed, out = both_ways(path).stdout, tmp_path / "out.csv"
    assert len(list(read_table(path, ReadOptions(rows_at_once=PIECE)).pieces())) > 3
    succeeds("predict", runs / "additive", "--data", path, "--scores", "--out", out)
    path.write_text(text(changed(age={LATE: "x"})))
    for target, said in {out: "already exists", tmp_path / "other.csv": "not a number"}.items():
        assert said in refusal("predict", runs / "additive", "--data", path, "--out", target)
    assert sorted(tmp_path.iterdir()) == [path, out] and out.read_text() == printed


def test_a_full_temporary_folder_is_named(both_ways, runs, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "new.csv").write_text(text())
    both_ways(path)
    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", full)
    assert "TMPDIR" in refusal("predict", runs / "additive", "--data", path, code=1)


def test_empty_cells_are_counted_only_where_training_had_none(tmp_path, caplog):
    rows = visits(1000, 0)
    rows.loc[0, "dose"] = None
    run = secure_dbfed.train(COLUMNS | {"rounds": 1}, data=rows, out=tmp_path / "run")
    caplog.clear()
    run.predict(changed(age={SOME: "?"}, ward={3: ""}, dose={SOME: ""}))
    assert "training: 'age' in 9, 'ward' in 1." in caplog.text
