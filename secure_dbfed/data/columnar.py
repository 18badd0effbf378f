"""Sources whose columns have types: data frames and Parquet files."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from secure_dbfed.data.sizes import require_size
from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.table import CellPieces, Cells, Table
from secure_dbfed.errors import InputError
from secure_dbfed.spool import Spool, Spooled

_BYTES = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary)
_ROWS_AT_ONCE = 1000
_BUFFER = 2**16  # bytes


def read_parquet(path: Path, encoding: str | None, rows_at_once: int | None) -> Table:
    with path.open("rb") as file:
        # Without a buffer, Arrow would hold a whole group of rows, which may be the whole file.
        stored = pq.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
        _measure(path, stored)
        schema, stated, spool, rows = stored.schema_arrow, stored.metadata.num_rows, Spool(), 0
        kept = [n for n, name in enumerate(schema.names) if not name.startswith("__index_level")]
        columns = [CellPieces(spool) for _ in kept]
        lines = Spooled[np.ndarray](spool, pa.array, np.asarray)
        is_long = rows_at_once and stated > rows_at_once
        for piece in stored.iter_batches(rows_at_once) if is_long else [stored.read()]:
            for place, column in zip(kept, columns, strict=True):
                column.append(cells_of(piece.column(place), encoding))
            lines.append(np.arange(len(piece)) + rows + 1)
            rows += len(piece)
    if rows != stated:
        raise ValueError(f"it states {stated:,} rows, and has {rows:,}")
    # Arrow restores a category of text, but of numbers only pandas' own record tells.
    recorded = (schema.pandas_metadata or {}).get("columns", ())
    declared = [field.name for field in schema if pa.types.is_dictionary(field.type)]
    declared += [str(c.get("name")) for c in recorded if c.get("pandas_type") == "categorical"]
    names = [schema.names[place] for place in kept]
    return _declaring(Table.of_pieces(str(path), names, columns, lines), declared)


def _measure(path: Path, stored: pq.ParquetFile) -> None:
    """A text that many rows share is stored once, so only reading shows what a file expands to."""
    groups = [stored.metadata.row_group(n) for n in range(stored.num_row_groups)]
    rows, stated = sum(g.num_rows for g in groups), sum(g.total_byte_size for g in groups)
    require_size(path, columns=len(stored.schema_arrow), rows=rows, expanded=stated)
    # Texts and lists, whose size does not follow from the number of rows.
    names = [c.path for c in stored.schema if "BYTE" in c.physical_type or c.max_repetition_level]
    size = 0
    for batch in stored.iter_batches(_ROWS_AT_ONCE, columns=names) if names else ():
        size += sum(map(_expanded_size, batch.columns))
        require_size(path, expanded=size)


def _expanded_size(values: pa.Array) -> int:
    if pa.types.is_dictionary(values.type):
        return int(pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0)
    return int(values.nbytes)


def read_frame(label: str, frame: Any, encoding: str | None) -> Table:
    require_size(label, columns=frame.shape[1])
    if not frame.shape[1]:
        raise InputError(f"{label} is empty: it has no columns.")
    text, columns = partial(_text, encoding=encoding), []
    for _, series in frame.items():
        if series.dtype.kind not in "iuf":  # it may mix text, numbers and any other object
            series = series.astype(object).map(text, na_action="ignore").astype("string")
        elif not isinstance(series.dtype, np.dtype):  # nullable or sparse
            series = series.astype(object)
        columns.append(cells_of(pa.array(series, from_pandas=True)))
    table = Table.of(label, list(map(text, frame.columns)), columns, np.arange(len(frame)) + 1)
    return _declaring(table, (text(n) for n, t in frame.dtypes.items() if t.name == "category"))


def _declaring(table: Table, categorical: Iterable[str]) -> Table:
    return replace(table, categorical=frozenset(map(name_key, categorical)))


def cells_of(values: pa.Array | pa.ChunkedArray, encoding: str | None = None) -> Cells:
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    kind = values.type
    if pa.types.is_floating(kind):
        values = values.cast(pa.float32()) if pa.types.is_float16(kind) else values
        values = pc.if_else(pc.is_nan(values), None, values)  # whatever the schema's markers are
    if any(is_kind(kind) for is_kind in (pa.types.is_boolean, pa.types.is_nested, *_BYTES)):
        own = [None if value is None else _text(value, encoding) for value in values.to_pylist()]
        values = pa.array(own, pa.string())
    typed = pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    texts = values.cast(pa.string())
    if pa.types.is_float64(kind):
        # One empty cell turns a column of whole numbers into floats, which must read the same.
        whole = pc.and_(pc.equal(values, pc.floor(values)), pc.less(pc.abs(values), 2.0**53))
        texts = pc.coalesce(
            pc.if_else(whole, values, None).cast(pa.int64()).cast(pa.string()), texts
        )
    return Cells.of(texts, typed=typed)


def _text(value: object, encoding: str | None) -> str:
    if isinstance(value, bytes | bytearray):
        # Bytes that are no text, such as a hash, must not stop the other columns from being read.
        return value.decode(encoding or "utf-8", "backslashreplace")
    return str(value)
