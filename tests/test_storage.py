import csv
import io
import os

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from secure_dbfed import InputError
from secure_dbfed.storage import read_mapping, require_known_version, to_csv, write_atomically


def read_back(cells):
    _, row = csv.reader(io.StringIO(to_csv(["x"] * len(cells), [cells]), newline=""))
    return row


@given(st.text('=+-@\t\r\n",a é', min_size=1))
@example("a\r=1+1")
def test_a_cell_stays_one_cell_and_never_starts_a_formula(text):
    (cell,) = read_back([text])
    assert cell in (text, "'" + text)
    assert cell in ("+", "-") or not cell.startswith(tuple("=+-@\t\r"))


def test_numbers_and_ordinary_labels_keep_their_spelling():
    cells = ["-1", "+2.5", "-", "<=50K", "a=b", "007"]
    assert read_back(cells) == cells


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path, monkeypatch):
    def full(handle):
        raise OSError("No space left on device")

    write_atomically(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "file", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


@pytest.mark.parametrize("version", [2, "2", 0, None, 1.5])
def test_only_a_known_version_is_read(version):
    with pytest.raises(InputError, match="format version"):
        require_known_version({"format_version": version}, 1, "file")


def test_endless_nesting_is_a_damaged_file(tmp_path):
    (tmp_path / "deep.json").write_text("[" * 100_000)
    with pytest.raises(InputError, match="Restore it"):
        read_mapping(tmp_path / "deep.json", "Restore it.")
