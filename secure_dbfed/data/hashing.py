"""A number for each row or person that follows from its own cells alone, however they are saved.

The seed is public, and so is all of this. Privacy needs only that nobody's place depends on
anybody else.
"""

import re
from collections.abc import Iterable, Sequence
from hashlib import blake2b

import numpy as np
import pyarrow.compute as pc

from secure_dbfed.data.schema import EXCEL_ERRORS, MISSING_MARKERS
from secure_dbfed.data.spelling import name_key, value_key
from secure_dbfed.data.table import Cells, Table

_OWN_KEY = r"^(0|-?[1-9]\d*|-?(0|[1-9]\d*)\.\d*[1-9])$"  # most numbers, found without a Python loop
# A float cannot hold all their digits, and one empty cell makes a data frame use floats.
_LONG = re.compile(r"-?(\d{16,}|\d(\.\d+)?e\+\d+)")


def hashes(contents: Iterable[bytes | memoryview]) -> np.ndarray:
    digests = b"".join(blake2b(one, digest_size=8).digest() for one in contents)
    return np.frombuffer(digests, "<u8").astype(np.uint64)


def text_hashes(texts: Iterable[str]) -> np.ndarray:
    return hashes(text.encode(errors="surrogatepass") for text in texts)


def mixed(keys: np.ndarray, *salts: int | np.ndarray) -> np.ndarray:
    """Other keys for every salt, by the last step of SplitMix64."""
    keys = keys.astype(np.uint64)
    for salt in salts:
        keys = keys + np.uint64(0x9E3779B97F4A7C15) + np.asarray(salt).astype(np.uint64)
        keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
        keys = keys ^ (keys >> 31)
    return keys


def uniform(keys: np.ndarray, *salts: int) -> np.ndarray:
    """A number from 0 up to 1 for each key."""
    return np.asarray((mixed(keys, 0, *salts) >> 11) * 2.0**-53)


def cell_hashes(table: Table, column: str) -> np.ndarray:
    """Of each row's value, whatever its spelling, and 0 where it is empty."""
    keys = _keys(table[column])
    return np.asarray((text_hashes(keys) * np.array(list(map(bool, keys))))[table[column].codes])


def row_hashes(
    table: Table, missing: Sequence[str] = (), used: Sequence[str] = (), *, private: bool = False
) -> np.ndarray:
    """They do not depend on the order of the rows or of the columns.

    A column without a name counts only if it is `used`, since it is mostly a row counter.
    """
    total, spelt = np.zeros((2, len(table)), np.uint64)
    absent = {"", *map(value_key, (*MISSING_MARKERS, *EXCEL_ERRORS, *missing))}
    wanted = set(map(name_key, used))
    columns = [key for key in table.columns if key in wanted or key not in table.unnamed]
    for column, salt in zip(columns, text_hashes(columns), strict=True):
        cells = table[column]
        keys = [repr(float(key)) if _LONG.fullmatch(key) else key for key in _keys(cells)]
        is_filled = np.array([key not in absent for key in keys])
        total += (mixed(text_hashes(keys), salt) * is_filled)[cells.codes]
        if private:
            spelt = mixed(spelt, cells.codes)
    # Only rows that nothing tells apart may swap numbers, and a private draft sees spelling.
    return numbered(total, spelt if private else total)


def numbered(keys: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Rows of one kind are told apart by their number among them, or all would fall alike."""
    order = np.argsort(kinds, kind="stable")
    numbers = np.empty(len(keys), np.int64)
    numbers[order] = np.arange(len(keys)) - np.searchsorted(kinds[order], kinds[order])
    return mixed(keys, 0, numbers)


def _keys(cells: Cells) -> list[str]:
    is_key = np.asarray(pc.match_substring_regex(cells.texts, _OWN_KEY)).tolist()
    # A workbook or a data frame gives every date a time.
    plain = pc.replace_substring_regex(cells.texts, r"^(\d{4}-\d\d-\d\d) 00:00:00(\.0+)?$", r"\1")
    texts = zip(plain.to_pylist(), is_key, strict=True)
    return [text if as_it_is else value_key(text) for text, as_it_is in texts]


def one_for_each(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each row, a row with the same key, chosen by its value and whatever their order."""
    order = np.lexsort((mixed(keys, 0, values), keys))
    return np.asarray(order[np.searchsorted(keys[order], keys)])
