"""Whose row it is: reading a column of people, and noticing one that was not named."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from secure_dbfed.data.examples import Dataset, Notices
from secure_dbfed.data.roles import MOST_NUMERIC_LEVELS
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError, listing, quoted
from secure_dbfed.notices import Code

REPEATS = "looks like an identifier of people, some with several rows"
_NAMES_THE_SITE = ("names the site", "names the client")  # stored schemas may say either

_SOMEONE = (
    "pat|patient|person|people|subject|participant|respondent|member|customer|cust|client|user"
    "|borrower|applicant|employee|student|account|acct|household|individual|donor|insured"
)
_NUMBER = r"u?id|uuid|guid|key|no|nr|nbr|num|number|code|ref|identifier|name"
_NAMES_PEOPLE = re.compile(rf"(\w+ )?({_SOMEONE}) ?({_NUMBER})?|({_NUMBER}) ?({_SOMEONE})|mrn|ssn")
_NAMES_ANYTHING = re.compile(r"(.* )?(u?id|uuid|guid|key|no|nr|nbr|number)|id .*")


def read_people(tables: Sequence[Table], schema: Schema) -> np.ndarray | None:
    """A number for the person of each row. One person has the same in every table."""
    if schema.person is None:
        return None
    missing, codes = schema.missing_keys(schema.column(schema.person)), dict[str, int]()
    people = []
    for table in tables:
        if schema.person not in table:
            raise InputError(
                f"{table.name} lacks the column {schema.person!r}, which says whose row it is. "
                f"It has {listing(table.header.values())}. Add or rename it."
            )
        cells = table[schema.person]
        keys = cells.value_keys()
        if (absent := np.array([key in missing for key in keys])).any():
            raise InputError(
                f"{table.first(schema.person, absent)} names no person "
                f"({cells.counts[absent].sum():,} such row(s)), so ε could not cover whoever it "
                "is. Fill it in, or remove the row."
            )
        people.append(np.array([codes.setdefault(key, len(codes)) for key in keys])[cells.codes])
    return np.concatenate(people)


def most_rows_of_one(tables: Sequence[Table], name: str, missing: set[str]) -> int | None:
    """The most rows that share a value, if the column looks like one of people who repeat."""
    words = re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).strip().lower()
    of_people = _NAMES_PEOPLE.fullmatch(words)
    if not (of_people or _NAMES_ANYTHING.fullmatch(words)):
        return None
    counts = sum((t[name].key_counts(missing) for t in tables if name in t), Counter[str]())
    # Wards and kinds of admission have numbers too, but many rows for each.
    rows_each = 100 if of_people else 12
    if len(counts) <= max(MOST_NUMERIC_LEVELS, counts.total() / rows_each):
        return None
    if not of_people and all(len(key) < 4 or "." in key for key in counts):  # a count or a measure
        return None
    return most if (most := max(counts.values())) > 1 else None


def _repeating(tables: Sequence[Table], schema: Schema) -> Iterator[tuple[str, str]]:
    """Columns of the files that look like identifiers of people, and what to say of each."""
    stated = {name_key(column.name): column for column in schema.columns}
    written = {key: name for table in tables for key, name in table.header.items()}
    for key, name in () if schema.person else written.items():
        column = stated.get(key, Column(name=name))
        if column.name in schema.roles or column.reason in _NAMES_THE_SITE:
            continue
        if most := most_rows_of_one(tables, name, schema.missing_keys(column)):
            looks = f"The column {name!r} looks like an identifier of people"
            yield name, f"{looks}, and one of them has {most:,} rows."


def require_people_named(tables: Sequence[Table], schema: Schema) -> None:
    for name, finding in _repeating(tables, schema):
        raise InputError(
            f"{finding} ε would then protect a row and not a person. If it names people, add "
            f"--person {quoted(name)}. If each row may stand for itself, add --person none."
        )


def warn_of_repeats(tables: Sequence[Table], schema: Schema, notices: Notices) -> None:
    for name, finding in _repeating(tables, schema):
        notices.add(
            Code.REPEATED_IDENTIFIER,
            f"{finding} The same people can be in both the training and the test rows, which "
            f"flatters the model. If it names people, add --person {quoted(name)}",
        )


def check_overlap(dataset: Dataset, *, refuse: bool) -> None:
    """Under DP each part has the whole ε, which holds only if nobody is in two of them."""
    if (test := dataset.test.people) is None:
        return
    parts = [*dataset.clients.values(), dataset.validation]
    others = [rows.people for rows in parts if rows is not None and rows.people is not None]
    if both := len(np.intersect1d(np.concatenate(others), test)):
        found = f"{both:,} people are in both the training and the test rows, which"
        remedy = "Remove them from one, or leave out --test to split by person."
        if refuse:
            raise InputError(f"{found} would charge them twice. {remedy}")
        dataset.notices.private.append(f"{found} flatters the model. {remedy}")
