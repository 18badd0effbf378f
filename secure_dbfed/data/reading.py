"""Files and data frames to tables: CSV and its kin, Parquet and xlsx."""

import csv
import gzip
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import clevercsv
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from secure_dbfed.data.layout import Row, table_from_rows
from secure_dbfed.data.table import Cells, Table, require_few_columns
from secure_dbfed.errors import InputError, listing

_SEPARATORS = ["\t", ";", ",", "|"]


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    columns: Sequence[str] = ()  # the names for a file without a header


def read_table(source: Any, options: ReadOptions, label: str = "the data frame") -> Table:
    """Read a path or a pandas data frame."""
    if isinstance(source, str | Path):
        table = _read_file(Path(source), options)
    elif hasattr(source, "iloc") and hasattr(source, "columns"):
        table = _from_frame(label, source)
    else:
        raise InputError(f"Expected a path or a pandas data frame, not {type(source).__name__}.")
    return replace(table, decimal=options.decimal)


def _read_file(path: Path, options: ReadOptions) -> Table:
    kind = path.suffix.lower()
    if kind in {".xls", ".ods", ".numbers", ".zip", ".json"}:
        raise InputError(f"{path}: {kind} files are not read. Save it as CSV, xlsx or Parquet.")
    try:
        if kind in {".parquet", ".pq"}:
            return _read_parquet(path)
        if kind in {".xlsx", ".xlsm"}:
            return _read_workbook(path, options)
        return _read_text(path, options)
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {options.encoding or 'UTF-8'} text. Name its encoding, such as "
            "--encoding cp1252 or --encoding utf-16."
        ) from error
    except (OSError, EOFError, zlib.error, BadZipFile, ParseError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}. Check the path and the file.") from error


def _read_text(path: Path, options: ReadOptions) -> Table:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        file = opener(path, "rt", encoding=options.encoding or "utf-8-sig", newline="")
    except LookupError as error:
        raise InputError(f"--encoding {options.encoding} is not known. Try cp1252.") from error
    with file:
        head = list(islice(file, 60))
        sample = "".join(line[:2000].rstrip("\r\n") + "\n" for line in head if line.strip())
        if "\0" in sample:
            raise UnicodeError
        dialect = sample and clevercsv.Sniffer().detect(sample, _SEPARATORS, method="consistency")
        # Equally good separators leave no verdict, and then the table's shape is checked as CSV.
        separator = (dialect and dialect.delimiter) or ","
        rows = _text_rows(path, chain(head, file), separator)
        return table_from_rows(str(path), rows, options.columns, separator)


def _text_rows(path: Path, lines: Iterator[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, row {line}: {error}. Close the quotation marks there, with nothing between "
            "the last one and the separator."
        ) from error


def _read_workbook(path: Path, options: ReadOptions) -> Table:
    import openpyxl  # slow to import, and few runs need it

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except KeyError as error:
        raise BadZipFile("it is not a workbook") from error
    try:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs state a wrong size
        filled = [s for s in book.worksheets if any(any(row) for row in s.values)]
        chosen = [s for s in filled if s.title == options.sheet] if options.sheet else filled
        if not options.sheet and len(chosen) > 1:
            chosen = [sheet for sheet in chosen if sheet.sheet_state == "visible"]
        if not filled:
            raise InputError(f"{path} is empty: it has no rows of data.")
        if len(chosen) != 1:
            titles = listing(sheet.title for sheet in filled)
            raise InputError(f"{path} has the sheets {titles}. Choose one with --sheet.")
        rows = (
            (line, ["" if cell is None else str(cell) for cell in cells])
            for line, cells in enumerate(chosen[0].values, 1)
        )
        return table_from_rows(str(path), rows, options.columns, None)
    finally:
        book.close()


def _read_parquet(path: Path) -> Table:
    with path.open("rb") as file:
        stored = pq.ParquetFile(file)
        require_few_columns(str(path), len(stored.schema_arrow))
        table = stored.read()
    kept = [i for i, name in enumerate(table.column_names) if not name.startswith("__index_level")]
    names = [table.column_names[i] for i in kept]
    return Table.of(str(path), names, [_cells(table[i]) for i in kept], np.arange(len(table)) + 1)


def _from_frame(label: str, frame: Any) -> Table:
    require_few_columns(label, frame.shape[1])
    columns = []
    for _, series in frame.items():
        if series.dtype == object:  # it may mix text and numbers
            series = series.astype("string")
        columns.append(_cells(pa.array(series, from_pandas=True)))
    return Table.of(label, list(map(str, frame.columns)), columns, np.arange(len(frame)) + 1)


def _cells(values: Any) -> Cells:
    kind = values.type
    if pa.types.is_boolean(kind) or pa.types.is_nested(kind) or pa.types.is_binary(kind):
        values = pa.array([None if v is None else str(v) for v in values.to_pylist()], pa.string())
    typed = pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    return Cells.of(values.cast(pa.string()), typed=typed)
