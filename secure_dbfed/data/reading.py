"""Files and data frames to tables: CSV and its kin, Parquet and xlsx."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from secure_dbfed.data.delimited import read_delimited
from secure_dbfed.data.table import Cells, Table, require_few_columns
from secure_dbfed.data.workbook import read_workbook
from secure_dbfed.errors import InputError

# openpyxl reports a damaged cell or setting as a ValueError or a TypeError.
_DAMAGE = (
    OSError,
    EOFError,
    zlib.error,
    BadZipFile,
    ParseError,
    pa.ArrowException,
    ValueError,
    TypeError,
)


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
            return read_workbook(path, options.sheet, options.columns)
        return read_delimited(path, options.encoding, options.columns)
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {options.encoding or 'UTF-8'} text. Name its encoding, such as "
            "--encoding cp1252 or --encoding utf-16."
        ) from error
    except InputError:
        raise
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}. Check the path and the file.") from error


def _read_parquet(path: Path) -> Table:
    with path.open("rb") as file:
        stored = pq.ParquetFile(file)
        require_few_columns(str(path), len(stored.schema_arrow))
        table = stored.read()
    kept = [
        (name, column)
        for name, column in zip(table.column_names, table.columns, strict=True)
        if not name.startswith("__index_level")
    ]
    names, columns = [name for name, _ in kept], [_cells(column) for _, column in kept]
    return Table.of(str(path), names, columns, np.arange(len(table)) + 1)


def _from_frame(label: str, frame: Any) -> Table:
    require_few_columns(label, frame.shape[1])
    if not frame.shape[1]:
        raise InputError(f"{label} is empty: it has no columns.")
    columns = []
    for _, series in frame.items():
        if series.dtype.kind not in "iuf":  # it may mix text, numbers and any other object
            series = series.astype(object).map(str, na_action="ignore").astype("string")
        elif not isinstance(series.dtype, np.dtype):  # nullable or sparse
            series = series.astype(object)
        columns.append(_cells(pa.array(series, from_pandas=True)))
    return Table.of(label, list(map(str, frame.columns)), columns, np.arange(len(frame)) + 1)


def _cells(values: Any) -> Cells:
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    kind = values.type
    if pa.types.is_floating(kind):
        values = values.cast(pa.float32()) if pa.types.is_float16(kind) else values
        values = pc.if_else(pc.is_nan(values), None, values)  # whatever the schema's markers are
    if pa.types.is_boolean(kind) or pa.types.is_nested(kind) or pa.types.is_binary(kind):
        values = pa.array([None if v is None else str(v) for v in values.to_pylist()], pa.string())
    typed = pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    return Cells.of(values.cast(pa.string()), typed=typed)
