"""A damaged file is refused by name. It crashes nothing, and loses no rows."""

import os
import re
import sys
from importlib import import_module

import pytest

from secure_dbfed.data import isolation
from secure_dbfed.errors import InputError, SecureDbfedError
from tests.data.tables import read, texts


@pytest.fixture
def files(monkeypatch):
    monkeypatch.syspath_prepend("benchmarks")
    return import_module("damaged_files")


@pytest.fixture
def path(files, tmp_path):
    files.WRITERS["plain.sav"](tmp_path / "t.sav")
    return tmp_path / "t.sav"


@pytest.fixture
def reader_that(tmp_path, monkeypatch):
    """Puts some code in the place of ReadStat, for the worker alone."""

    def plant(code):
        (tmp_path / "pyreadstat.py").write_text(code)
        monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])

    isolation._stop()
    yield plant
    isolation._stop()


def test_one_changed_byte_gives_all_rows_or_a_refusal(files, tmp_path):
    for place, name in enumerate(files.WRITERS):
        (folder := tmp_path / str(place)).mkdir()
        assert set(files.outcomes(folder, name, 25)) <= {"same rows", "refused", "reader crashed"}


# Where a file says how many rows it has, or that they end.
ENDS = {
    "plain.sav": lambda raw: (80, 27),
    "compressed.sav": lambda raw: (80, 29),
    "compressed.zsav": lambda raw: (80, 29),
    "portable.por": lambda raw: (raw.index(b"/2/", len(raw) // 2) + 3, ord("Z")),
    "stata-12.dta": lambda raw: (6, 29),
    "version-8.xpt": lambda raw: (raw.rindex(b" 30 ") + 1, ord("2")),
    "data.sas7bdat": lambda raw: (raw.index(b"\xf7" * 4) + 48, 2),
}


@pytest.mark.parametrize("name", ENDS)
def test_rows_beyond_the_stated_end_are_not_lost(files, tmp_path, name):
    files.WRITERS[name](path := tmp_path / name)
    raw = bytearray(path.read_bytes())
    place, raw[place] = ENDS[name](raw)
    path.write_bytes(raw)
    with pytest.raises(InputError, match=f"{name} is damaged.*more follows"):
        read(path)


def test_no_count_of_rows_in_a_parquet_file_loses_any(files, tmp_path):
    files.WRITERS["table.parquet"](path := tmp_path / "t.parquet")
    raw, refused = path.read_bytes(), 0
    for place in (n for n, byte in enumerate(raw) if byte == 60):  # how Thrift writes 30
        path.write_bytes(raw[:place] + bytes([40]) + raw[place + 1 :])
        try:
            assert len(read(path)) == 30
        except InputError:
            refused += 1
    assert refused


@pytest.mark.parametrize("name", ["plain.sav", "book.xlsx", "table.parquet"])
def test_a_missing_file_is_not_called_damaged(tmp_path, name):
    with pytest.raises(InputError, match="No such file"):
        read(tmp_path / name)


def test_a_workbook_that_zipfile_cannot_unpack_is_refused(files, tmp_path):
    files.WRITERS["book.xlsx"](path := tmp_path / "t.xlsx")
    path.write_bytes(re.sub(rb"(PK\x01\x02.{6})\x08", rb"\1A", path.read_bytes(), flags=re.S))
    with pytest.raises(InputError, match=r"t\.xlsx: .*compression"):
        read(path)


@pytest.mark.parametrize("fault", ["os._exit(139)", "time.sleep(600)", "None.strip()"])
def test_a_reader_that_dies_or_hangs_costs_only_that_file(path, reader_that, monkeypatch, fault):
    monkeypatch.setattr(isolation, "_LEAST_SECONDS", 0)
    errors = "ReadstatError = PyreadstatError = KeyError"
    reader_that(f"import os, time\n{errors}\ndef read_sav(*_, **__): {fault}")
    with pytest.raises(InputError, match=r"t\.sav is damaged"):
        read(path)


def test_a_reader_that_cannot_start_is_not_blamed_on_the_file(path, reader_that):
    reader_that("raise ImportError")
    with pytest.raises(SecureDbfedError, match="did not start"):
        read(path)


def test_one_worker_serves_all_files_and_is_replaced_when_it_dies(path, monkeypatch):
    read(path)
    worker = isolation._workers[os.getpid()]
    monkeypatch.chdir(path.parent)
    assert texts(read(path.name), "sex")[:2] == ["Male", "Female"]
    assert isolation._workers[os.getpid()] is worker
    worker.kill()
    assert len(read(path)) == 30
