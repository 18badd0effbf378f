"""Whose row it is: reading a column of people, and noticing one that was not named."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from secure_dbfed.data.examples import Dataset, Notices
from secure_dbfed.data.roles import MOST_NUMERIC_LEVELS
from secure_dbfed.data.schema import Schema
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


def warn_of_repeats(tables: Sequence[Table], schema: Schema, notices: Notices) -> None:
    """Without --person, ε is for a row, and the same people sit on both sides of the split."""
    if schema.person:
        return
    for column in schema.columns:
        if column.name in schema.roles or column.reason in _NAMES_THE_SITE:
            continue
        if most := most_rows_of_one(tables, column.name, schema.missing_keys(column)):
            use = "It is left out" if column.type == "ignore" else "The schema makes it an input"
            notices.add(
                Code.REPEATED_IDENTIFIER,
                f"The column {column.name!r} looks like an identifier of people, and one of them "
                f"has {most:,} rows. {use}. As things stand, ε protects a row and not a person, "
                "and the same people can be in both the training and the test rows, which "
                f"flatters the model. If it names people, add --person {quoted(column.name)}",
            )


def warn_of_overlap(dataset: Dataset) -> None:
    """The counts come from the rows, so they are for the user alone."""
    clients = [rows.people for rows in dataset.clients.values() if rows.people is not None]
    test, notices = dataset.test.people, dataset.notices
    if test is None:
        return
    everyone, sites = np.unique(
        np.concatenate([np.unique(one) for one in clients]), return_counts=True
    )
    if (several := int((sites > 1).sum())) > 0:
        notices.private.append(
            f"{several:,} people have rows at several sites, one of them at {sites.max()}. Each "
            "site's ε covers its own rows, so for such a person those add up."
        )
    if both := len(np.intersect1d(everyone, test)):
        notices.private.append(
            f"{both:,} people are in both the training and the test rows, which flatters the "
            "model. Remove them from one, or leave out --test to split by person."
        )
