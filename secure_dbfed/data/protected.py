"""Inputs that look like protected attributes, by their names or their categories in the schema."""

import re

from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.spelling import folded

RACE, SEX, RELIGION = "race or ethnicity", "sex or gender", "religion"
# Medicine and lending use these two widely and often lawfully, so they are named without a warning.
COMMONLY_USED = AGE, MARRIAGE = "age", "marital status"

# Whole words of a name. Those that could hide in no other word are also found run together.
_NAMES = {
    "sexual orientation": r"\bsexual (orientation|identity|preference)\b|\bsexuality\b|\blgbt",
    RACE: r"\b(race|racial|hisp|caste|tribe|tribal|skin (colou?r|tone))\b"
    r"|ethnic|hispanic|latin[oax]\b",
    SEX: r"\b(sex|male|female|woman)\b|gender",
    RELIGION: r"\b(faith|creed|denomination)\b|religio",
    "national origin": r"nationality|citizen|immigra|\b(national origin|birthplace)\b"
    r"|\b(native|birth|origin) (country|language)\b|\b(country|place) of (birth|origin)\b",
    "disability": r"disabilit|\b(disabled|handicap(ped)?)\b",
    "pregnancy": r"pregnan",
    "military service": r"\bveteran\b",
    MARRIAGE: r"marital|\b(married|civil status)\b",
    AGE: r"\b(age|dob|birth ?(date|day|year)|(date|year) of birth)\b",
}
_VALUES = {  # of which a column needs two
    RACE: r"white|caucasian|black|african.american|asian|hispanic|latin[oax]|native american",
    SEX: r"male|female|man|woman|men|women|mr|mrs|ms|miss|husband|wife",
    RELIGION: r"christian|muslim|jewish|hindu|buddhist|catholic|protestant|sikh|atheist",
}
_ONLY_COLOURS = {"white", "black"}


def protected_inputs(schema: Schema) -> dict[str, str]:
    """Each such input, and the attribute that it looks like."""
    return {column.name: found for column in schema.inputs if (found := _resembled(column))}


def _resembled(column: Column) -> str | None:
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", column.name)
    words = " ".join(folded(apart).split())
    for attribute, pattern in _NAMES.items():
        if re.search(pattern, words):
            return attribute
    values = set(map(folded, column.spellings))
    for attribute, pattern in _VALUES.items():
        found = {text for text in values if re.fullmatch(rf"({pattern})\.?", text)}
        if len(found) >= 2 and found != _ONLY_COLOURS:
            return attribute
    return None
