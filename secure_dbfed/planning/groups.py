"""Which groups a run could measure, by the rule with which its report withholds a rate."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from secure_dbfed.data.roles import group_names, levels
from secure_dbfed.data.schema import POOLED, Schema
from secure_dbfed.data.spelling import value_key
from secure_dbfed.errors import InputError, listing, suggestion
from secure_dbfed.fairness.noised import Rates
from secure_dbfed.planning.sections import GroupOutlook, Outlook, RowsNeeded

Shares = Mapping[str, Mapping[str, float]]  # by column and value

_SURE = 2.0  # deviations
_UNEVEN = 1.5  # by this factor, a group may have an outcome more or less often than all rows


class Noise(NamedTuple):
    """In the units in which a plan counts, which may be people."""

    deviation: float  # of each test count
    effect: float = 1.0  # so many units say as much as one independent row


def shares_in(schema: Schema, name: str, stated: Shares) -> list[float | None]:
    """Of each value of the target or of a sensitive column. One left open gets the rest.

    A drafted schema pools rare values. Their share is taken as none if that settles the others.
    """
    names = levels(schema.column(name))
    shares: dict[str, float | None] = dict.fromkeys(map(value_key, names))
    roles = [schema.column(role).name for role in schema.roles]
    for column, own in stated.items():
        if (found := schema.column(column).name) not in roles:
            raise InputError(f"--share is for {listing(schema.roles)}, not for {column!r}.")
        for value, share in own.items() if found == schema.column(name).name else ():
            if value_key(value) not in shares:
                raise InputError(_unlisted(column, value, names))
            shares[value_key(value)] = share
    known = [share for share in shares.values() if share is not None]
    if not all(0 <= share <= 1 for share in known) or (rest := 1 - sum(known)) < -0.011:
        raise InputError(f"The shares of {name!r} must lie from 0 to 1, and add up to at most 1.")
    if len(known) == len(names) - 2 and shares.get(value_key(POOLED), 0) is None and known:
        shares[value_key(POOLED)] = 0
    is_settled = [*shares.values()].count(None) == 1 or rest < 1e-9
    return [max(rest, 0) if one is None and is_settled else one for one in shares.values()]


def _unlisted(column: str, value: str, names: Sequence[str]) -> str:
    pooled = (
        f"A private draft leaves out rare values, and a run counts them together as {POOLED!r}. "
        f"Give their share as --share '{column}:{POOLED}=SHARE'. "
    )
    return (
        f"In the schema, {column!r} has no value {value!r}. {suggestion(value, names)} "
        f"{pooled * (POOLED in names)}If it is known without the rows that {value!r} occurs, add "
        "it to that column's categories, and give every party the corrected schema."
    )


def rows_needed(noises: Sequence[Noise], classes: int, *, of_outcome: bool = False) -> RowsNeeded:
    """From the least that any of the `noises` needs to the most."""
    each = [_needed(one, classes, of_outcome) for one in noises]
    return RowsNeeded(
        at_least=min(one.at_least for one in each), at_most=max(one.at_most for one in each)
    )


@cache  # it takes a tenth of a second, and each group asks twice
def _needed(noise: Noise, classes: int, of_outcome: bool) -> RowsNeeded:
    """A rate near 0 or 1 needs the fewest rows, and one near a half the most."""
    rows, rates = np.geomspace(5, 1e9, 800)[:, None], np.linspace(0, 1, 21)
    deviation = noise.deviation / classes ** (of_outcome / 2)
    found = Rates.of(rows * rates, rows + 0 * rates, deviation, classes, noise.effect)
    is_shown = ~np.isnan(found.values)
    least, most = (rows[marks.argmax(), 0] for marks in (is_shown.any(1), is_shown.all(1)))
    return RowsNeeded(at_least=math.floor(least), at_most=math.ceil(most))


def outlooks(
    schema: Schema, shares: Shares, test_rows: int, noises: Sequence[Noise]
) -> list[GroupOutlook]:
    """A yes or a no holds under all `noises`. Crossed attributes are taken to be independent."""
    assert schema.target is not None
    outcomes = shares_in(schema, schema.target, shares)
    classes, known = len(outcomes), [one for one in outcomes if one is not None]
    rarest = min(known) if len(known) == classes else None
    each = product(*(shares_in(schema, name, shares) for name in schema.sensitive))
    found = []
    for name, own in zip(group_names(schema), each, strict=True):
        rows = None if None in own else test_rows * math.prod(one or 0 for one in own)
        selection = _outlook(rows, rows, noises, classes, of_outcome=False)
        least = None if rows is None or rarest is None else rows * rarest / _UNEVEN
        most = rows and rows * min((rarest or 1) * _UNEVEN, 1 / classes)
        errors = _outlook(least, most, noises, classes, of_outcome=True)
        found.append(
            GroupOutlook(
                name=name,
                test_rows=None if rows is None else round(rows),
                selection_rate=selection,
                error_rates="no" if selection == "no" else errors,
            )
        )
    return found


def _outlook(
    least: float | None,
    most: float | None,
    noises: Sequence[Noise],
    classes: int,
    *,
    of_outcome: bool,
) -> Outlook:
    """The rows that a run sees differ from those expected by chance and by noise."""

    def reach(rows: float, noise: Noise) -> float:
        cells = classes ** (2 - of_outcome)
        return _SURE * math.sqrt(rows * noise.effect + cells * noise.deviation**2)

    each = [(one, _needed(one, classes, of_outcome)) for one in noises]
    if least is not None and all(least - reach(least, one) >= n.at_most for one, n in each):
        return "yes"
    if most is not None and all(most + reach(most, one) < n.at_least for one, n in each):
        return "no"
    return "unknown" if least is None else "uncertain"
