import csv
import errno
import io
import os
import stat
import sys
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from secure_dbfed import InputError, storage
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


@pytest.mark.skipif(os.name != "posix", reason="no folder is flushed")
def test_a_mount_that_cannot_flush_a_folder_is_written_but_a_failing_one_is_not(
    tmp_path, monkeypatch
):
    def flush(handle):
        if stat.S_ISDIR(os.fstat(handle).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", flush)
    code = errno.EINVAL
    write_atomically(tmp_path / "file", "text")
    assert (tmp_path / "file").read_text() == "text"
    code = errno.EIO
    with pytest.raises(OSError, match="Cannot write"):
        write_atomically(tmp_path / "file", "text")


@pytest.mark.skipif(os.name != "posix", reason="no folder is flushed")
def test_on_macos_the_drives_cache_is_flushed_where_it_can_be(tmp_path, monkeypatch):
    asked = []

    def control(handle, command):
        asked.append(command)
        raise OSError(errno.ENOTSUP, "as on a network share")

    monkeypatch.setattr(storage, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=control, F_FULLFSYNC=51))
    write_atomically(tmp_path / "file", "text")
    assert asked == [51, 51]


@pytest.mark.parametrize("version", [2, "2", 0, None, 1.5])
def test_only_a_known_version_is_read(version):
    with pytest.raises(InputError, match="format version"):
        require_known_version({"format_version": version}, 1, "file")


def test_endless_nesting_is_a_damaged_file(tmp_path):
    (tmp_path / "deep.json").write_text("[" * 100_000)
    with pytest.raises(InputError, match="Restore it"):
        read_mapping(tmp_path / "deep.json", "Restore it.")
