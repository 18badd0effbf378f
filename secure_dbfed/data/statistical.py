"""Stata, SPSS and SAS files, read by pyreadstat. A value with a label counts as that label."""

import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import date, time
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from secure_dbfed.data.calendars import Calendar
from secure_dbfed.data.columnar import cells_of
from secure_dbfed.data.completeness import has_more_rows, is_cut_short
from secure_dbfed.data.sizes import MOST_CELLS, MOST_ROWS, require_size
from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.table import Cells, Table
from secure_dbfed.errors import InputError, listing

READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
    ".xport": "read_xport",
}

Labels = Mapping[Any, str]  # by stored value

# SAS's own formats only say how to print a value. Any other is taken to be a set of labels.
_SAS_DAYS = (
    r"DATE|YEAR|MONYY|YYMON|(DDMMYY|MMDDYY|YYMMDD|YYMM|MMYY|YYQR?)[BCDNPS]?|(WEEK|WORD)DAT[EX]"
    r"|JULIAN|NLDATE[A-Z]*|EURDF(DD|DE|MY)|(B|E|IS)8601DA"
)
_SAS_SECONDS = r"DATETIME|DT(MONYY|YEAR|YYQC|WKDATX)|NLDATM[A-Z]*|(B|E|IS)8601D[NTXZ]"
_SAS_OWN = re.compile(
    r"\$?(BEST|CHAR|COMMAX?|DOLLARX?|PERCENT|[DEFZ]|TIME|TOD|HHMM|(B|E|IS)8601[A-Z]+"
    rf"|{_SAS_DAYS}|{_SAS_SECONDS})?"
)
# By a column's format. pyreadstat converts only the commonest, and leaves the others as numbers.
_SECOND, _SINCE = 1 / 86_400, "1960-01-01"
_CALENDARS = {
    r"%-?t?d.*": Calendar(_SINCE, days=1),
    r"%-?t[cC](?![Hh]).*": Calendar(_SINCE, days=_SECOND / 1000),
    r"%-?tw.*": Calendar(_SINCE, days=365.25 / 52),
    r"%-?tm.*": Calendar(_SINCE, months=1),
    r"%-?tq.*": Calendar(_SINCE, months=3),
    r"%-?th.*": Calendar(_SINCE, months=6),
    rf"(?i:{_SAS_DAYS})[\d.]*": Calendar(_SINCE, days=1),
    rf"(?i:{_SAS_SECONDS})[\d.]*": Calendar(_SINCE, days=_SECOND),
    r"(MOYR|QYR|WKYR)\d*": Calendar("1582-10-14", days=_SECOND),  # SPSS
}


def read_statistical(path: Path, encoding: str | None) -> Table:
    reader = READERS[path.suffix.lower()]
    data, described = _read_whole(reader, path, encoding)

    notes: list[str] = []
    labels = described.variable_value_labels
    if reader in ("read_sas7bdat", "read_xport"):
        labels = _sas_labels(path, described.original_variable_types, encoding, notes)
    elif lacking := [name for name in described.variable_to_label if name not in labels]:
        notes.append(
            f"{path} lacks the value labels that it names for {listing(lacking)}, so their codes "
            "are read as they are. Check that the file is whole."
        )
    columns, partly = [], []
    for name, values in data.items():
        own = {value: text for value, text in labels.get(name, {}).items() if text.strip()}
        columns.append(
            _labelled(_cells(values, described.readstat_variable_types[name]), values, own)
        )
        if own and (found := set(values) - {None, ""}) & own.keys() and found - own.keys():
            partly.append(name)
    if partly:
        notes.append(
            f"{path}: only some values of {listing(partly)} have a label, and are read as its "
            "text. If a label means unknown, name it with --missing. If it stands on a true "
            "amount, remove it from the file."
        )
    rows = max(map(len, data.values()), default=0)
    table = Table.of(str(path), list(data), columns, np.arange(rows) + 1)
    return replace(
        table, notes=table.notes + notes, calendars=_calendars(described.original_variable_types)
    )


def _calendars(formats: Mapping[str, str | None]) -> dict[str, Calendar]:
    """The cells stay numbers, as a model that took them for amounts expects."""
    return {
        name_key(name): calendar
        for name, written in formats.items()
        for pattern, calendar in _CALENDARS.items()
        if re.fullmatch(pattern, written or "")
    }


def _read_whole(reader: str, path: Path, encoding: str | None) -> Any:
    require_size(path, expanded=path.stat().st_size)
    if is_cut_short(raw := path.read_bytes(), reader):
        raise unreadable(path, "it is cut short")
    stated = _read(reader, path, BytesIO(raw), encoding, metadataonly=True)[1]
    require_size(path, columns=stated.number_columns, rows=stated.number_rows or 0)
    # Some files do not state how many rows they have.
    most = 1 + min(MOST_ROWS, MOST_CELLS // max(1, stated.number_columns))
    data, described = _read(reader, path, file := BytesIO(raw), encoding, row_limit=most)
    rows, widths = max(map(len, data.values()), default=0), described.variable_storage_width
    require_size(path, columns=len(data), rows=rows)
    if has_more_rows(raw, reader, rows, widths.values(), file.tell()):
        raise unreadable(path, f"more follows the {rows:,} rows that can be read")
    return data, described


def _read(reader: str, path: Path, file: BytesIO, encoding: str | None, **options: int) -> Any:
    import pyreadstat  # slow to import, and few runs need it

    # A portable SPSS file carries its own table of characters.
    named = {} if reader == "read_por" else {"encoding": encoding}
    try:
        return getattr(pyreadstat, reader)(file, output_format="dict", **named, **options)
    except MemoryError as error:
        raise unreadable(path, "the rows that it announces do not fit in memory") from error
    except OverflowError as error:
        raise InputError(
            f"{path} has a date beyond the calendar. Correct it, or show its column as numbers."
        ) from error
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, LookupError) as error:
        if "encoding" in str(error) or "character set" in str(error):
            raise UnicodeError(str(error)) from error
        raise unreadable(path, str(error)) from error


def unreadable(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} is damaged, or is no {path.suffix} file ({cause}). Copy or save it again, give "
        "it its format's ending, or export it as CSV."
    )


def _sas_labels(
    path: Path, formats: Mapping[str, str | None], encoding: str | None, notes: list[str]
) -> dict[str, Labels]:
    """SAS keeps labels in a catalog, and a column only names its format."""
    names = {column: _format_name(written or "") for column, written in formats.items()}
    beside = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
    catalog = next(filter(Path.is_file, beside), None)
    stored = {}
    if catalog:
        file = BytesIO(catalog.read_bytes())
        stored = _read("read_sas7bcat", catalog, file, encoding)[1].value_labels
    known = {_format_name(name): labels for name, labels in stored.items()}
    if lacking := [c for c, n in names.items() if n not in known and not _SAS_OWN.fullmatch(n)]:
        notes.append(
            f"{path}: no value labels were found for the formats of {listing(lacking)}, so their "
            f"codes are read as they are. Put the catalog beside the file, as {beside[0].name}."
        )
    return {column: known[name] for column, name in names.items() if name in known}


def _format_name(written: str) -> str:
    """A width may follow the name, which itself never ends in a digit."""
    return written.upper().rstrip("0123456789.")


def _cells(values: list[Any], stored_as: str) -> Cells:
    if isinstance(next((value for value in values if value is not None), None), date | time):
        return Cells.from_list(["" if value is None else str(value) for value in values])
    # Single precision is kept, so that 0.1 is not read as 0.10000000149.
    return cells_of(pa.array(values, pa.float32() if stored_as == "float" else None))


def _labelled(cells: Cells, values: list[Any], labels: Labels) -> Cells:
    if not labels:
        return cells
    plain = cells.texts.take(cells.codes).to_pylist()
    texts = [labels.get(value, text) for value, text in zip(values, plain, strict=True)]
    return replace(Cells.from_list(texts), typed=cells.typed)
