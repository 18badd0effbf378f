"""What a column looks like when no schema says: an identifier, dates, codes or amounts."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from secure_dbfed.data.calendars import MONTH_NAMES
from secure_dbfed.data.roles import MOST_NUMERIC_LEVELS
from secure_dbfed.data.schema import FEWEST_ROWS

_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|uid|uuid|guid|mrn|ssn|iban|phone)\W*$|^id[\W_])|[a-z](Id|ID)$"
)
# These also end the names of measurements, such as a body mass index.
_PERHAPS_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(key|index|no|nr|nbr|number)\W*$)|^(column|Unnamed:) \d"
)
_DATE = re.compile(
    r"\d{4}-\d\d?-\d\d?|\d{1,4}[/.-](\d\d?|[a-z]{3,9})[/.-]\d{2,4}\b|\d\d?:\d\d"
    r"|(\d\d?\.? [a-z]{3,9}\.?|[a-z]{3,9}\.? \d\d?,) \d{4}\b"
    rf"|\d?\d?({MONTH_NAMES})[ -]?\d{{4}}\b"
)
# Such as V57, E11.9, 0DTJ4ZZ and 3008F. Other letters after a number are likelier a unit.
_CODE = re.compile(r"[a-z]{1,3}-?\d[a-z\d.-]*|(?=.{5})\d+[a-z]+\d[a-z\d]*|\d{4}[ftu]")
_LIKE_A_MARKER = re.compile(r"9{2,}\d|9\d|-9*\d|-?(7+|8+|9+)(\.9+)?")
_MOST_FAR_VALUES = 4  # at either end
_NUMBER_WITH_UNIT = re.compile(r"[+-]?\d+([.,]\d+)? ?[^\d\s]{1,8}")


def named_as_identifier(name: str, distinct: int, rows: int) -> bool:
    """`distinct` values in `rows` rows, at the site with the most of them."""
    if distinct <= MOST_NUMERIC_LEVELS:
        return False
    if _IDENTIFIER.search(name):
        return distinct > min(100, rows / 4)
    return bool(_PERHAPS_IDENTIFIER.search(name)) and distinct > 0.9 * rows


def counts_rows(values: np.ndarray) -> bool:
    """Whether sorted whole numbers lack the repeats that measurements in their range would have."""
    expected_repeats = len(values) ** 2 / (2 * (values[-1] - values[0] + 1))
    return bool(np.diff(values).all() and expected_repeats > 10)


def amounts_among(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest of sorted values, without a few far-off ones such as 999999."""
    distinct = np.unique(values)
    low, high, most = distinct[0], distinct[-1], 0
    for below, above in product(range(_MOST_FAR_VALUES + 1), repeat=2):
        rest = distinct[below : max(len(distinct) - above, 0)]
        if not most < below + above < len(rest):
            continue
        gaps = [rest[0] - distinct[below - 1]] * bool(below)
        gaps += [distinct[-above] - rest[-1]] * bool(above)
        if min(gaps) <= 5 * (rest[-1] - rest[0]):
            continue
        # Small whole numbers get a knot each, so no gap among them does harm.
        is_far = min(gaps) > MOST_NUMERIC_LEVELS or (rest % 1).any()
        if is_far and are_far_codes([*distinct[:below], *distinct[len(distinct) - above :]]):
            low, high, most = rest[0], rest[-1], below + above
    return float(low), float(high)


def are_far_codes(values: Sequence[float]) -> bool:
    """They will share one input, which would lose the difference between two true amounts."""
    return len(values) == 1 or all(_LIKE_A_MARKER.fullmatch(as_marker(v)) for v in values)


def as_marker(value: float) -> str:
    return np.format_float_positional(value + 0.0, trim="-")


def kind_of_text(key: str) -> str:
    return "time" if _DATE.match(key) else "code" if _CODE.fullmatch(key) else "word"


def are_dates(counts: Counter[str]) -> bool:
    return _mostly(_DATE.match, counts)


def are_codes(words: Counter[str]) -> bool:
    """Whether the text among numbers is codes. A few cells of one text may be a typing error."""
    codes = [key for key in words if _CODE.fullmatch(key)]
    if sum(words[key] for key in codes) >= FEWEST_ROWS:
        return len(codes) > 1 or _mostly(_CODE.fullmatch, words)
    # l and O are often typed for 1 and 0.
    return sum(not re.fullmatch(r"[lo\d.]+", key) for key in codes) > 1


def have_common_codes(counts: Counter[str]) -> bool:
    """Diagnoses have a long tail but also a few very common values, which identifiers lack."""
    commonest = sum(count for _, count in counts.most_common(10) if count >= FEWEST_ROWS)
    return commonest >= counts.total() / 5 and are_codes(counts)


def have_units(counts: Counter[str]) -> bool:
    return len(counts) > MOST_NUMERIC_LEVELS / 2 and _mostly(_NUMBER_WITH_UNIT.fullmatch, counts)


def _mostly(matches: Callable[[str], object], counts: Counter[str]) -> bool:
    return sum(count for key, count in counts.items() if matches(key)) > counts.total() / 2
