"""A federation's rows from tables: one to partition, or one for each site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from secure_dbfed.data import roles
from secure_dbfed.data.encoding import at_resolution
from secure_dbfed.data.examples import Dataset, Examples, Notices
from secure_dbfed.data.partitions import deal, hold_out, kept_together, require_few_clients
from secure_dbfed.data.people import read_people
from secure_dbfed.data.preparation import (
    ColumnChoices,
    labelled_examples,
    require_roles,
    settle_schema,
)
from secure_dbfed.data.schema import FEWEST_ROWS, Schema
from secure_dbfed.data.spelling import sort_key, value_key
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError, listing
from secure_dbfed.notices import Code


@dataclass(frozen=True)
class Split:
    clients: int
    alpha: float | None  # of a Dirichlet partition
    seed: int
    site: str | None = None  # all rows are this site's, and other sites hold the rest

    def require_variety(self, labels: np.ndarray, groups: np.ndarray) -> None:
        """One site of several may well hold a single class or group."""
        for codes, what in ((labels, "value of the target"), (groups, "group")):
            if self.site is None and codes.min() == codes.max():
                raise InputError(f"The rows hold only one {what}. Check the column and its --bins.")

    def apply(
        self,
        examples: Examples,
        test: Examples | None,
        owners: tuple[Sequence[str], np.ndarray] | None = None,
        units: np.ndarray | None = None,
    ) -> tuple[dict[str, Examples], Examples, np.ndarray | None]:
        """Each client's rows, the test rows, and whose those are if that follows from `owners`.

        `owners` are given names, and each row's.
        """
        generator = np.random.default_rng(self.seed)
        if self.site:
            owners = [self.site], np.zeros(len(examples), np.int64)
        names, owner = owners or ((), np.zeros(len(examples), np.int64))
        training, test_owners = np.arange(len(examples)), None
        if test is None:
            held = hold_out(owner, generator, kept_together(examples.people, units))
            training, test = np.flatnonzero(~held), examples.select(np.flatnonzero(held))
            test_owners = owner[held] if owners else None
        if owners:
            dealt = {name: np.flatnonzero(owner[training] == i) for i, name in enumerate(names)}
            if empty := [name for name, rows in dealt.items() if not len(rows)]:
                raise InputError(f"No training rows are left for {listing(empty)}. Remove them.")
        else:
            # Clients then differ in their mix of groups as well as of classes.
            strata = examples.groups * (examples.labels.max() + 1) + examples.labels
            people = None if examples.people is None else examples.people[training]
            dealt = deal(strata[training], self.clients, self.alpha, generator, people)
        clients = {name: examples.select(training[rows]) for name, rows in dealt.items()}
        return clients, test, test_owners


def tabular_dataset(
    name: str,
    sites: Mapping[str, Table],
    test: Table | None,
    given: Schema | None,
    choices: ColumnChoices,
    split: Split,
    *,
    fine_inputs: bool = False,
) -> Dataset:
    tables, notices = list(sites.values()), Notices()
    require_roles(tables[0], given, choices)
    require_few_clients(len(tables))
    schema = settle_schema(tables, given, choices, notices, test)
    classes, groups = roles.class_names(schema), roles.group_names(schema)
    positive = roles.positive_class(classes, schema.positive_label)
    rows, people = sum(map(len, tables)), read_people([*tables, *filter(None, [test])], schema)
    own, tests = (None, None) if people is None else np.split(people, [rows])
    # The model's shape is public, so it must not depend on how many rows a person has.
    schema = at_resolution(schema, rows if own is None else len(np.unique(own)), fine=fine_inputs)
    schema = schema.model_copy(update={"positive_label": classes[positive]})

    examples, kept = labelled_examples(tables, schema, notices, people=own)
    split.require_variety(examples.labels, examples.groups)
    left_out = sum(map(len, tables)) - len(kept)
    test_examples = None
    if test is not None:
        file = Path(test.name).resolve()  # a data frame has a label instead
        if file in {Path(table.name).resolve() for table in tables} and file.is_file():
            notices.add(
                Code.TESTED_ON_TRAINING_ROWS,
                f"{test.base_name} is both trained and tested on. Its metrics flatter the model, "
                "and as exact figures on training rows they are not covered by any ε.",
            )
        test_examples, tested = labelled_examples([test], schema, notices, people=tests)
        left_out += len(test) - len(test_examples)

    owners = None
    if len(tables) > 1:
        owners = list(sites), np.repeat(np.arange(len(tables)), list(map(len, tables)))[kept]
    elif choices.partition:
        owners = owners_by_column(tables[0].select(kept), schema, choices.partition)
        notices.not_covered.append("the sites' names, which came from the data")
    clients, test_examples, whose = split.apply(examples, test_examples, owners)
    if test is not None and choices.partition:
        whose = named_owners(test.select(tested), choices.partition, list(clients))
    return Dataset(
        name, clients, test_examples, classes, groups, positive, schema, notices, left_out, whose
    )


def named_owners(test: Table, column: str, clients: Sequence[str]) -> np.ndarray | None:
    """The client that each test row names, or -1. None if no row names one."""
    if column not in test:
        return None
    place, cells = {value_key(name): i for i, name in enumerate(clients)}, test[column]
    owners = np.array([place.get(key, -1) for key in cells.value_keys()])[cells.codes]
    return owners if (owners >= 0).any() else None


def owners_by_column(table: Table, schema: Schema, column: str) -> tuple[list[str], np.ndarray]:
    """The clients that a column names, and the number of each row's client."""
    cells = table[column]
    keys = cells.value_keys()
    require_few_clients(len(set(keys)))
    absent = np.isin(keys, list(schema.missing_keys(schema.column(column))))
    if absent.any():
        raise InputError(
            f"{table.first(column, absent)} names no site. Fill it in, or remove the row."
        )
    counts = cells.key_counts(set())
    if (rare := np.array([counts[key] < FEWEST_ROWS for key in keys])).any():
        raise InputError(  # its name would single those people out in the report
            f"{table.first(column, rare)} names a site with fewer than {FEWEST_ROWS} rows. "
            "Correct its spelling, merge it with another, or remove its rows."
        )
    written = dict(zip(keys[::-1], cells.texts.to_pylist()[::-1], strict=True))
    place = {key: i for i, key in enumerate(sorted(written, key=sort_key))}
    return [written[key] for key in place], np.array([place[key] for key in keys])[cells.codes]
