"""CSV and its kin, plain or gzipped."""

import csv
import gzip
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from secure_dbfed.data.layout import Row, table_from_rows
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError

_SEPARATORS = ["\t", ";", ",", "|"]
_SAMPLE_LINES, _SAMPLE_WIDTH = 60, 1000


def read_delimited(path: Path, encoding: str | None, columns: Sequence[str]) -> Table:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding=encoding or "utf-8", newline="") as file:
        head = [line.removeprefix("\ufeff") for line in islice(file, _SAMPLE_LINES)]
        if any("\0" in line for line in head):
            raise UnicodeError("it holds NUL bytes")
        sample = [line.rstrip("\r\n") for line in head if line.strip()]
        separator = _separator(sample)
        rows = _rows(path, chain(head, file), separator)
        table = table_from_rows(str(path), rows, columns, separator)
    if table.headerless and len(columns) > 1:
        # No header confirms the library's choice, which one more row could tip.
        for other in set(_SEPARATORS) - {separator}:
            if all(line.count(other) == len(columns) - 1 for line in sample):
                raise InputError(
                    f"Both {separator!r} and {other!r} cut {path} into {len(columns)} columns. "
                    "Add a header row."
                )
    return table


def _separator(lines: Sequence[str]) -> str:
    if lines and re.fullmatch(r'"[^"]*"( "[^"]*")+', lines[0]):
        return " "  # the default of R's write.table
    # Quoted text says nothing of the separator, and the sample may end in the middle of it.
    bare = re.sub(r'(?:"[^"]*(?:"|$))+', "x", "\n".join(lines))
    sample = "".join(line[:_SAMPLE_WIDTH] + "\n" for line in bare.splitlines())
    if set(_SEPARATORS).intersection(sample) <= {","}:
        return ","
    import clevercsv  # slow to import

    dialect = clevercsv.Sniffer().detect(sample, _SEPARATORS, method="consistency")
    # Equally good separators leave no verdict, and then the table's shape is checked as CSV.
    return (dialect and dialect.delimiter) or ","


def _rows(path: Path, lines: Iterator[str], separator: str) -> Iterator[Row]:
    # The strict reader notices an open quote, but would also refuse spaces after a closing one.
    padding = re.compile(rf'" +(?=[{separator}\r\n]|$)')
    lines = (padding.sub('"', line) if '" ' in line else line for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line and _swallows_rows(cells, separator):
                raise InputError(
                    f"{path}, row {line}: a quoted value takes in whole rows, up to row "
                    f"{reader.line_num}. Remove the stray quotation marks, or the line breaks."
                )
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{path}, row {line}: a cell is too long, over {csv.field_size_limit():,} "
                "characters. Shorten it or, if a quotation mark is left open there, close it."
            ) from error
        raise InputError(
            f"{path}, row {line}: {error}. Close the quotation marks there, with nothing between "
            "the last one and the separator."
        ) from error


def _swallows_rows(cells: list[str], separator: str) -> bool:
    """Whether each line of a record is a row in itself, joined by two stray quotation marks."""
    for place, cell in enumerate(cells):
        pieces = re.split(r"[\r\n]+", cell)
        if len(pieces) > 1:
            counts = [piece.count(separator) for piece in pieces]
            counts[0] += place
            counts[-1] += len(cells) - 1 - place
            if all(count in (len(cells) - 1, len(cells)) for count in counts):
                return True
    return False
