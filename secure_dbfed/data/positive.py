"""Which class is the positive label: the one that is stated, or that the names make evident."""

import re
from collections.abc import Sequence

from secure_dbfed.data.spelling import category_places, key_among, value_key
from secure_dbfed.errors import InputError, suggestion
from secure_dbfed.parts import OTHER

_PAIRS = (
    "0 1, -1 1, false true, f t, no yes, n y, negative positive, neg pos, - +, absent present, "
    "nein ja, nee ja, nej ja, non oui, no si, no sí, no sì, não sim"
)
_NEGATION = re.compile(r"(not?|non)[ _-]?")


def evident_positive(classes: Sequence[str]) -> int | None:
    """Of two classes, the one that says yes, that the other denies, or that lies above a cut."""
    if len(classes) != 2:
        return None
    keys = [value_key(name) for name in classes]
    for place, (other, own) in ((1, keys), (0, keys[::-1])):
        is_denied = other.endswith(own) and _NEGATION.fullmatch(other.removesuffix(own))
        is_above = own.startswith(">") and other.startswith("<")
        if f"{other} {own}" in _PAIRS.split(", ") or is_denied or is_above:
            return place
    return None


def stated_or_evident(classes: Sequence[str], wanted: str | None) -> int | None:
    if wanted is None:
        return evident_positive(classes)
    places = category_places(classes)
    if (key := key_among(wanted, places)) not in places:
        raise InputError(
            f"The positive label {wanted!r} is no class. {suggestion(wanted, classes)}"
        )
    return places[key]


def positive_class(classes: Sequence[str], wanted: str | None) -> int:
    """Failing those, the last. Figures then name it, and no decision may depend on it."""
    if (known := stated_or_evident(classes, wanted)) is not None:
        return known
    return max(place for place, name in enumerate(classes) if name != OTHER)
