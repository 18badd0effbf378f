"""CSV and its kin, plain or gzipped."""

import csv
import gzip
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from secure_dbfed.data.extra_rows import Row
from secure_dbfed.data.layout import Layout, table_from_rows
from secure_dbfed.data.sizes import CHUNK, LONGEST_CELL, LONGEST_LINE, require_size, too_long
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError

_SEPARATORS = ["\t", ";", ",", "|"]
_SAMPLE_LINES, _SAMPLE_WIDTH = 60, 1000
_OPEN_QUOTE = "Shorten it or, if a quotation mark is left open there, close it."


def read_delimited(path: Path, encoding: str | None, layout: Layout) -> Table:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding=encoding or "utf-8", newline="") as file:
        lines = _lines(path, file)
        head = [line.removeprefix("\ufeff") for line in islice(lines, _SAMPLE_LINES)]
        if any("\0" in line for line in head):
            raise UnicodeError("it holds NUL bytes")
        if path.is_file():  # a pipe can be read only once
            with opener(path, "rt", encoding=encoding or "utf-8") as again:
                _measure(path, again, layout)
        sample = [line.rstrip("\r\n") for line in head if line.strip()]
        separator = _separator(sample)
        rows = _rows(path, chain(head, lines), separator)
        table = table_from_rows(str(path), rows, layout, separator)
    if table.headerless and (width := len(layout.known)) > 1:
        # No header confirms the library's choice, which one more row could tip.
        for other in set(_SEPARATORS) - {separator}:
            if all(line.count(other) == width - 1 for line in sample):
                raise InputError(
                    f"Both {separator!r} and {other!r} cut {path} into {width} columns. "
                    "Add a header row."
                )
    return table


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE + 2), ""), 1):
        if len(line) > LONGEST_LINE and len(line.rstrip("\r\n")) > LONGEST_LINE:
            raise too_long(f"{path}, row {number}", "line", LONGEST_LINE)
        yield line


def _measure(path: Path, file: TextIO, layout: Layout) -> None:
    """Counting lines is a hundred times as fast as parsing them."""
    rows = -(layout.header_rows or 1)
    while chunk := file.read(CHUNK):
        rows += chunk.count("\n")
        require_size(path, rows=rows, expanded=file.buffer.tell())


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
    line, length = 1, 0

    def prepared() -> Iterator[str]:
        nonlocal length
        for text in lines:
            length += len(text)
            if length > LONGEST_LINE + 2:  # quoted line breaks can make a row of any length
                raise too_long(f"{path}, row {line}", "line", LONGEST_LINE, _OPEN_QUOTE)
            yield padding.sub('"', text) if '" ' in text else text

    reader = csv.reader(prepared(), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if reader.line_num > line and _swallows_rows(cells, separator):
                raise InputError(
                    f"{path}, row {line}: a quoted value takes in whole rows, up to row "
                    f"{reader.line_num}. Remove the stray quotation marks, or the line breaks."
                )
            yield line, cells
            line, length = reader.line_num + 1, 0
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{path}, row {line}", "cell", LONGEST_CELL, _OPEN_QUOTE) from error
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
