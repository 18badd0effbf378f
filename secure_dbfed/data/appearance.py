"""What a column looks like when no schema says: an identifier, dates, or numbers with a unit."""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from secure_dbfed.data.roles import MOST_NUMERIC_LEVELS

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
)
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


def are_dates(counts: Counter[str]) -> bool:
    return _mostly(_DATE.match, counts)


def have_units(counts: Counter[str]) -> bool:
    return len(counts) > MOST_NUMERIC_LEVELS / 2 and _mostly(_NUMBER_WITH_UNIT.fullmatch, counts)


def _mostly(matches: Callable[[str], object], counts: Counter[str]) -> bool:
    return sum(count for key, count in counts.items() if matches(key)) > counts.total() / 2
