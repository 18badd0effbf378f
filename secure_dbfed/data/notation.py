"""The ways in which people write a number."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Most cells are like 12 or -0.5, which can be read one way only, and quickly.
_PLAIN = r"^-?(\d{1,18}(\.(\d\d?|\d{4,20}))?|0\.\d{3})$"
LARGEST = 1e300  # the span between two such numbers is still finite
_SPACING = "[ '’\u00a0\u202f]"  # noqa: RUF001  (marks between thousands)
_DECORATION = r"^([+-]?)\s*[$€£¥]?\s*(.*?)[\s\x{a0}]*[$€£¥%]?$"

# A value at a limit, as a laboratory or a rule against identifying people writes it.
_BELOW, _ABOVE = r"^(<=?|≤)\s*", r"^(>=?|≥)\s*"
# SAS's transport format has no zero that pandas reads as one. A spreadsheet may round it.
TINY_ZERO = r"5\.(39\d*|40?)[eE]-0?79"


def _pattern(decimal: str, thousands: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}(([{thousands}]|{_SPACING})\d{{3}})+)"
    return rf"^[+-]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?$"


def readings(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Each text's value with a decimal point and with a decimal comma: NaN if it has none."""
    plain = pc.match_substring_regex(texts, _PLAIN)
    point = np.asarray(pc.if_else(plain, texts, "nan").cast(pa.float64())).copy()
    comma = np.where(np.asarray(pc.match_substring(texts, ".")), np.nan, point)
    rest = pc.and_not(pc.match_substring_regex(texts, r"\d"), plain)
    if pc.any(rest).as_py():
        point[np.asarray(rest)], comma[np.asarray(rest)] = _dressed_readings(texts.filter(rest))
    return point, comma


def limits(texts: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For texts such as <0.2, > 89 and 90+: -1 or 1 for the side, and the bound's `readings`.

    Any other text has 0 and NaN.
    """
    below = np.asarray(pc.match_substring_regex(texts, _BELOW))
    above = np.asarray(pc.match_substring_regex(texts, rf"{_ABOVE}|^\d.*\+$")) & ~below
    point, comma = np.full((2, len(texts)), np.nan)
    if (marked := below | above).any():
        bare = pc.replace_substring_regex(texts.filter(marked), rf"{_BELOW}|{_ABOVE}|\s*\+$", "")
        point[marked], comma[marked] = readings(bare)
    sides = np.where(below, -1, 1) * (np.isfinite(point) | np.isfinite(comma))
    return sides, point, comma


def _dressed_readings(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    # A spreadsheet that shows 12% holds 0.12.
    divisor = np.where(np.asarray(pc.ends_with(texts, "%")), 100.0, 1.0)
    bare = pc.replace_substring_regex(texts, "^[\u2212\u2013]", "-")
    bare = pc.replace_substring_regex(bare, r"^(.*[.,]\d+)-$", r"-\1")  # as ledgers write it
    bare = pc.replace_substring_regex(bare, r"^\((.*)\)$", r"-\1")  # as accountants write it
    bare = pc.replace_substring_regex(bare, _DECORATION, r"\1\2")
    values = []
    for decimal, thousands in (".,", ",."):
        valid = pc.match_substring_regex(bare, _pattern(decimal, thousands))
        plain = pc.replace_substring_regex(bare, f"[{thousands}]|{_SPACING}", "")
        plain = pc.if_else(valid, pc.replace_substring(plain, ",", "."), "nan")
        parsed = np.asarray(plain.cast(pa.float64())) / divisor
        values.append(np.where(np.abs(parsed) >= LARGEST, np.inf, parsed))
    return values[0], values[1]
