"""The rounded bounds and the notices that an exact and a private draft have in common."""

import math
from collections.abc import Sequence
from datetime import date
from typing import Any

import numpy as np

from secure_dbfed.data.calendars import date_of, days_of
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.schema import (
    Column,
)
from secure_dbfed.errors import InputError, listing

_CALENDAR = days_of(date.min), days_of(date.max)
UNREAD_DATES = "times, or dates that cannot be read"
NO_ORDER = "dates that do not show whether the day comes first, which day_first can state"


def tell_dates(columns: Sequence[Column], notices: Notices) -> None:
    if columns:
        notices.private.append(
            f"Dates are inputs: {listing((c.name for c in columns), 30)}. A date after those of "
            "training counts as the last of them. Leave out with --drop any that only says when a "
            "row was recorded, or that is known only after the outcome."
        )


def tell_far_codes(name: str, codes: Sequence[str], notices: Notices) -> None:
    notices.private.append(
        f"In the column {name!r}, {listing(codes)} lies far from all other values, and is kept "
        "apart from them as a missing one is. If it is a true amount, state the column's min and "
        "max in a schema."
    )


def tell_ticks(name: str, notices: Notices) -> None:
    notices.private.append(
        f"The column {name!r} seems to list ticked boxes, as in 3,11, so each list is a category. "
        "If its commas set off decimals, add --decimal ,"
    )


def with_found(column: Column, **found: Any) -> Column:
    try:
        return Column(**column.model_dump(exclude_none=True) | found)
    except ValueError as error:
        raise InputError(
            f"The schema's bound for {column.name!r} lies beyond the data. "
            "Give both its min and its max."
        ) from error


def with_dates(column: Column, first: float, last: float, **found: Any) -> Column:
    """With rounded bounds around these days, where it has none."""
    low, high = np.clip(rounded_outward(first, last, integer=True), *_CALENDAR)
    stated = column.model_dump(include={"min", "max"}, exclude_none=True)
    bounds = {"min": date_of(low), "max": date_of(high)} | stated
    return with_found(column, **found, **bounds, type="date")


def rounded_outward(low: float, high: float, integer: bool) -> tuple[float, float]:
    """Bounds with about two digits of the span, which single out nobody."""
    step = 10.0 ** math.floor(math.log10(max(high - low or abs(high) or 1, 1e-300)) - 0.5)
    step = max(step, 1.0) if integer else step
    low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    low, high = float(f"{low:.15g}"), float(f"{max(high, low + step):.15g}")
    return low, high if high > low else low + abs(low) * 1e-12  # a span too small for 15 digits
