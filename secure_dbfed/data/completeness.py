"""Whether a Stata, SPSS or SAS file is whole, where ReadStat does not tell.

It stops at the number of rows that a header states, or at a mark of the end, whatever follows.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from io import BytesIO
from struct import pack, unpack_from

_TRANSPORT_RECORD = 80
_TRANSPORT_ROWS = re.compile(rb"HEADER RECORD\*{7}OBS(  |V8)   HEADER RECORD")
_SAS_ROW_PAGES = 0x0100, 0x0200
_STATA_NAME, _STATA_LABEL = 33, 81


def is_cut_short(raw: bytes, reader: str) -> bool:
    """ReadStat notices neither lost rows in a transport file nor lost labels in a Stata file."""
    if reader == "read_xport":
        return bool(len(raw) % _TRANSPORT_RECORD)
    return raw.startswith(b"<stata_dta>") and b"</stata_dta>" not in raw[-64:]


def has_more_rows(raw: bytes, reader: str, rows: int, widths: Collection[int], end: int) -> bool:
    """`rows` were read, of columns with these `widths`, and the reader stopped at byte `end`."""
    if reader == "read_sav":
        return _spss_has_row(raw, rows)
    if reader == "read_por":  # one letter ends the rows, and fills the last line
        return len(set(raw[end:]) - set(b"\r\n \0\x1a")) > 1
    if reader == "read_xport":
        start = next(_TRANSPORT_ROWS.finditer(raw)).start() + _TRANSPORT_RECORD
        return bool(raw[start + rows * sum(widths) :].strip(b" \0"))
    if reader == "read_sas7bdat":
        return _sas_rows(raw) > rows
    return raw[0] in (113, 114, 115) and _stata_has_more(raw)  # later versions mark their parts


def _spss_has_row(raw: bytes, row: int) -> bool:
    """Whether the file still reads if its header states one row more."""
    import pyreadstat

    changed = BytesIO(raw)
    changed.seek(80)
    changed.write(pack("<i" if raw[64] else ">i", row + 1))
    changed.seek(0)
    with suppress(pyreadstat.ReadstatError):
        # Any byte is text in this encoding.
        more = pyreadstat.read_sav(changed, row_offset=row, encoding="latin1", output_format="dict")
        return any(more[0].values())
    return False


def _sas_rows(raw: bytes) -> int:
    """As the pages count them. Compressed rows, and pages with deleted ones, are not among them."""
    order, wide, padding = "<" if raw[37] else ">", raw[32] == 0x33, 4 * (raw[35] == 0x33)
    start, size = unpack_from(order + "II", raw, 196 + padding)
    pages = range(start + (32 if wide else 16), len(raw) - size // 2, size)
    heads = (unpack_from(order + "3H", raw, page) for page in pages)
    return sum(blocks - other for kind, blocks, other in heads if kind in _SAS_ROW_PAGES)


def _stata_has_more(raw: bytes) -> bool:
    """After the rows comes the end, or a table of labels whose sizes add up."""
    order = ">" if raw[1] == 1 else "<"
    columns, rows = unpack_from(order + "HI", raw, 4)
    numbers = {251: 1, 252: 2, 253: 4, 254: 4, 255: 8}  # any other type is a text's length
    width = sum(numbers.get(kind, kind) for kind in raw[109 : 109 + columns])
    shown_as = 12 if raw[0] == 113 else 49
    place = 111 + columns * (3 + 2 * _STATA_NAME + shown_as + _STATA_LABEL)
    while raw[place]:  # notes, up to an empty one
        place += 5 + unpack_from(order + "I", raw, place + 1)[0]
    if not (rest := raw[place + 5 + rows * width :][:48]):
        return False
    size, count, text = unpack_from(order + "I36xII", rest.ljust(48, b"\0"))
    return bool(size != 8 + 8 * count + text)
