"""Choose the reader for a file or a data frame, and explain why a file cannot be read."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from secure_dbfed.data.columnar import read_frame, read_parquet
from secure_dbfed.data.delimited import read_delimited
from secure_dbfed.data.isolation import read_isolated
from secure_dbfed.data.layout import Layout
from secure_dbfed.data.statistical import READERS
from secure_dbfed.data.table import Table
from secure_dbfed.data.workbook import read_workbook
from secure_dbfed.errors import InputError, SecureDbfedError

_PARQUET, _WORKBOOKS = {".parquet", ".pq"}, {".xlsx", ".xlsm"}
_ARCHIVES = {".zip", ".7z", ".rar", ".tar", ".tgz", ".bz2", ".xz", ".zst"}
_UNREAD = {".xls", ".xlsb", ".ods", ".numbers", ".json", ".rds", ".rda", ".rdata", ".feather"}


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    columns: Sequence[str] = ()  # the names for a file without a header
    header_rows: int | None = None
    footer_rows: int | None = None
    rows_at_once: int | None = None  # a longer file gives its first piece: see `Table.pieces`

    @property
    def layout(self) -> Layout:
        if self.header_rows not in (None, *range(1, 21)):
            raise InputError("--header-rows must be a whole number from 1 to 20.")
        if self.footer_rows not in (None, *range(1001)):
            raise InputError("--footer-rows must be a whole number from 0 to 1,000.")
        return Layout(self.columns, self.header_rows, self.footer_rows, self.rows_at_once)


def read_table(source: Any, options: ReadOptions, label: str = "the data frame") -> Table:
    """Read a path or a pandas data frame. The audit passes tables that it has read and changed."""
    if isinstance(source, Table):
        return source
    if options.encoding:
        options = replace(options, encoding=_codec(options.encoding))
    if isinstance(source, str | Path):
        table = _read_file(Path(source), options)
    elif hasattr(source, "iloc") and hasattr(source, "columns"):
        table = read_frame(label, source, options.encoding)
    else:
        raise InputError(f"Expected a path or a pandas data frame, not {type(source).__name__}.")
    return replace(table, decimal=options.decimal)


def _codec(encoding: str) -> str:
    try:
        "".encode(encoding)  # codecs.lookup alone would accept base64
    except (LookupError, ValueError) as error:
        raise InputError(f"--encoding {encoding} is not known. Try cp1252.") from error
    return codecs.lookup(encoding).name


def _read_file(path: Path, options: ReadOptions) -> Table:
    kind = path.suffix.lower()
    inner = Path(path.stem).suffix.lower() if kind == ".gz" else None
    if kind in _ARCHIVES or inner in {*_PARQUET, *_WORKBOOKS, *READERS, *_ARCHIVES}:
        raise InputError(f"{path} is packed. Unpack it, and give the table that it holds.")
    if kind == ".sas7bcat":
        raise InputError(f"{path} holds only value labels. Give the .sas7bdat file beside it.")
    if kind in _UNREAD:
        raise InputError(f"{path}: {kind} files are not read. Save it as CSV, xlsx or Parquet.")
    try:
        if kind in _PARQUET:
            return read_parquet(path, options.encoding, options.rows_at_once)
        if kind in _WORKBOOKS:
            return read_workbook(path, options.sheet, options.layout)
        if kind in READERS:
            return read_isolated(path, options.encoding)
        return read_delimited(path, options.encoding, options.layout)
    except UnicodeError as error:
        raise InputError(_wrong_encoding(path, options.encoding)) from error
    except SecureDbfedError:
        raise
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory. Leave out rows or columns.") from error
    except Exception as error:  # damage comes out of the libraries as any kind of error
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}. Check the path and the file.") from error


def _wrong_encoding(path: Path, encoding: str | None) -> str:
    if path.suffix.lower() in READERS:
        return (
            f"The text in {path} is not in the encoding that {'you' if encoding else 'it'} "
            "named. Name the one that it was written in with --encoding, or save it as UTF-8."
        )
    others = [name for name in ("cp1252", "utf-16", "utf-16-le") if name != encoding]
    return (
        f"{path} is not {encoding or 'UTF-8'} text. Name its encoding, such as --encoding "
        f"{' or '.join(others)}. If it is no text file, give it its format's ending, such as "
        ".xlsx or .dta, or save it as CSV."
    )
