"""The ways in which people and programs write a date. Here it becomes days since 1970."""

import math
import re
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple

import numpy as np

_EPOCH, _DAY = datetime(1970, 1, 1, tzinfo=UTC), timedelta(days=1)
_MONTHS = "january february march april may june july august september october november december"
_BY_NAME = {name[:n]: i for i, name in enumerate(_MONTHS.split(), 1) for n in (3, 4, 9)}
MONTH_NAMES = "|".join(_BY_NAME)

_YEAR, _NAMED = r"(?P<year>\d{4})", rf"(?P<month>{MONTH_NAMES})\.?"
_CLOCK = (
    r"(?:(?:,? +|[t:])(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?"
    r" ?(?P<half>[ap]m)?(?: ?utc|z)?)?"
)
_EITHER_ORDER, *_FORMS = (
    re.compile(form + _CLOCK)
    for form in (
        rf"(?P<day>\d\d?)[/-](?P<month>\d\d?)[/-]{_YEAR}",
        rf"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?{_YEAR}",
        rf"{_YEAR}[/.-](?P<month>\d\d?)(?:[/.-](?P<day>\d\d?))?",
        rf"(?:(?P<day>\d\d?)\.?[ /-]?)?{_NAMED}[ /-]?{_YEAR}",
        rf"{_NAMED} (?P<day>\d\d?),? {_YEAR}",
    )
)


def days_of(moment: date) -> float:
    """A time without a zone counts as UTC."""
    moment = moment if isinstance(moment, datetime) else datetime.combine(moment, time())
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) / _DAY


def date_of(days: float) -> date:
    """With its time, unless that is midnight."""
    moment = (_EPOCH + timedelta(seconds=round(days * _DAY.total_seconds()))).replace(tzinfo=None)
    return moment.date() if moment.time() == time() else moment


def date_readings(text: str) -> tuple[float, float]:
    """If the day comes first in 01/02/2024, and if the month does: NaN where there is no date.

    A year of two digits is not read, since a birth and a maturity would need other centuries.
    """
    try:
        return (days_of(datetime.fromisoformat(text)),) * 2
    except ValueError:
        text = text.lower()
    if found := _EITHER_ORDER.fullmatch(text):
        parts = found.groupdict()
        return _days(parts), _days(parts | {"day": parts["month"], "month": parts["day"]})
    found = next(filter(None, (form.fullmatch(text) for form in _FORMS)), None)
    return (_days(found.groupdict()) if found else math.nan,) * 2


def _days(parts: dict[str, str]) -> float:
    hour, minute, second = (int(parts[name] or 0) for name in ("hour", "minute", "second"))
    hour = hour % 12 + 12 * (parts["half"] == "pm") if parts["half"] else hour
    month = _BY_NAME.get(parts["month"]) or int(parts["month"])
    try:
        day = date(int(parts["year"]), month, int(parts["day"] or 1))
        return days_of(datetime.combine(day, time(hour, minute, second)))
    except ValueError:
        return math.nan


class Calendar(NamedTuple):
    """How a statistical program counts time in a column that it shows as dates."""

    origin: str
    days: float = 0  # in one step
    months: int = 0  # likewise, for steps of unequal length

    def read(self, steps: np.ndarray) -> np.ndarray:
        """NaN for a number that is no date."""
        is_date = np.abs(steps) * (self.days + 31 * self.months) < 4e6  # about 10,000 years
        steps, origin = np.where(is_date, steps, 0), np.datetime64(self.origin, "D")
        if self.months:
            months = origin.astype("M8[M]") + np.floor(steps).astype(np.int64) * self.months
            return np.where(is_date, months.astype("M8[D]").astype(np.int64), np.nan)
        return np.where(is_date, origin.astype(np.int64) + steps * self.days, np.nan)
