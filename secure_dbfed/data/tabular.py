"""A federation's rows from tables: one to partition, or one for each site."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from secure_dbfed.data import roles
from secure_dbfed.data.agreement import warn_of_repeated_row
from secure_dbfed.data.cohort import read_cells
from secure_dbfed.data.coverage import coverage_of
from secure_dbfed.data.encoding import at_resolution
from secure_dbfed.data.examples import Dataset, Notices, Units
from secure_dbfed.data.faults import Faults
from secure_dbfed.data.giveaways import warn_of_giveaways
from secure_dbfed.data.hashing import cell_hashes, mixed, row_hashes
from secure_dbfed.data.later import lateness
from secure_dbfed.data.partitions import Owners, Placement, Split, owners_among, require_few_clients
from secure_dbfed.data.people import read_people
from secure_dbfed.data.preparation import (
    ColumnChoices,
    compare_files,
    labelled_examples,
    require_roles,
    settle_schema,
)
from secure_dbfed.data.schema import FEWEST_ROWS, Schema
from secure_dbfed.data.spelling import name_key, sort_key
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError
from secure_dbfed.notices import Code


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
    split = replace(split, is_drafted=bool(given and given.private_draft))
    require_roles(tables[0], given, choices)
    require_few_clients(len(tables))
    schema = settle_schema(tables, given, choices, notices, test, private=bool(split.surveyor))
    rows, people = sum(map(len, tables)), read_people([*tables, *filter(None, [test])], schema)
    own, tests = (None, None) if people is None else np.split(people, [rows])
    only = needs_groups(schema, choices, split)
    leniency = {"grouped_only": only, "may_be_empty": split.may_be_empty}
    usable = np.concatenate([roles.are_present(table, schema, **leniency) for table in tables])
    owners = owners_of(sites, usable, given, schema, choices, split)
    all_units = units_of(tables, schema, choices, split)
    placed = split.place(all_units, usable, owners, holds_out=test is None and not split.describes)
    placed, schema = drafted(placed, schema, tables, own, notices, test)
    described = roles.described(schema)
    described["agreed"] = described["schema"] if split.describes else None
    # The model's shape is public, so it must not depend on how many rows a person has.
    units = placed.all_units or (rows if own is None else len(np.unique(own)))
    described["schema"] = schema = at_resolution(described["schema"], units, fine=fine_inputs)

    examples, kept = labelled_examples(tables, schema, notices, None, own, **leniency)
    if split.describes:
        examples = replace(examples, cells=read_cells(tables, schema)[kept])
    split.require_variety(examples.labels, examples.groups)
    for table in tables:
        warn_of_repeated_row(table, schema, notices)
    private = split.is_private or split.by_position  # an earlier release's split does not tell
    warn_of_giveaways(tables, schema, notices, private=private)
    described["coverage"] = None if private else coverage_of(tables, schema)
    if split.may_be_empty:
        described["all_rows_digest"] = rows_digest(
            [*tables, *filter(None, [test])], schema, choices
        )
    left_out, held = rows - len(kept), None
    if test is not None:
        _check_apart(test, tables, notices, split)
        test_examples, tested = labelled_examples([test], schema, notices, None, tests, **leniency)
        left_out += len(test) - len(test_examples)
        whose = named_owners(test.select(tested), choices.partition, placed)
        held = test_examples, units_of([test], schema, choices, split).select(tested), whose
    return placed.dataset(
        examples, kept, held, notices, name=name, rows_left_out=left_out, **described
    )


def rows_digest(tables: Sequence[Table], schema: Schema, choices: ColumnChoices) -> str:
    """Of all cells that a run reads, as they are before classes or markers apply."""
    used = [column.name for column in schema.columns if column.type != "ignore"]
    used += filter(None, (schema.person, *(choices.boundary or ())[:1]))
    hasher = hashlib.sha256()
    for table in tables:
        for name in (one for one in used if one in table):
            hasher.update(cell_hashes(table, name).tobytes())
    return hasher.hexdigest()


def needs_groups(schema: Schema, choices: ColumnChoices, split: Split) -> bool:
    """Where the groups are the sites, no site holds a row without one."""
    are_sites = name_key(choices.partition or "") in map(name_key, schema.sensitive)
    return are_sites or bool(split.survey and split.survey.grouped_only)


def units_of(
    tables: Sequence[Table],
    schema: Schema,
    choices: ColumnChoices,
    split: Split,
    keys: np.ndarray | None = None,
) -> Units:
    """Rows are known by their cells unless they have other `keys`, and people by their names."""
    if schema.person:
        keys = np.concatenate([cell_hashes(table, schema.person) for table in tables])
    elif keys is None:
        used = [c.name for c in schema.columns if c.type != "ignore"] + [choices.partition or ""]
        each = (row_hashes(t, choices.missing, used, private=split.is_private) for t in tables)
        keys = np.concatenate([*each])
    strata = np.zeros(len(keys), np.uint64)
    for column in map(schema.column, schema.roles):
        # By the cells, and not by what a draft makes of them, since the draft comes later.
        own = [
            np.searchsorted(column.cuts, np.fmin(*table[column.name].readings))[
                table[column.name].codes
            ]
            if column.cuts
            else cell_hashes(table, column.name)
            for table in tables
        ]
        strata = mixed(strata, np.concatenate(own))
    later = lateness(tables, schema, *choices.boundary) if choices.boundary else None
    return Units(keys, strata, are_people=bool(schema.person), lateness=later)


def drafted(
    placed: Placement,
    schema: Schema,
    tables: Sequence[Table],
    people: np.ndarray | None,
    notices: Notices,
    test: Table | None = None,
) -> tuple[Placement, Schema]:
    """In a new private run, what the schema leaves open is drafted from the training rows."""
    if (surveyor := placed.split.surveyor) is None:
        return placed, schema
    marks = np.split(placed.trained, np.cumsum([len(table) for table in tables])[:-1])
    training = [table.select(np.flatnonzero(own)) for table, own in zip(tables, marks, strict=True)]
    people = None if people is None else people[placed.trained]
    survey, finished = surveyor.draft(placed.survey, schema, training, people, notices)
    compare_files(tables, test, schema, finished, notices, Faults())
    return replace(placed, survey=survey), finished


def owners_of(
    sites: Mapping[str, Table],
    usable: np.ndarray,
    given: Schema | None,
    schema: Schema,
    choices: ColumnChoices,
    split: Split,
) -> Owners | None:
    """The sites that the files or a column name."""
    if len(sites) > 1:
        sizes = [len(table) for table in sites.values()]
        return Owners(list(sites), np.repeat(np.arange(len(sites)), sizes))
    if not (column := choices.partition):
        return None
    (table,) = sites.values()
    written, used = table[column], table.select(np.flatnonzero(usable))
    keys = used[column].value_keys()
    require_few_clients(len(set(keys)))
    if (absent := np.isin(keys, list(schema.missing_keys(schema.column(column))))).any():
        raise InputError(
            f"{used.first(column, absent)} names no site. Fill it in, or remove the row."
        )
    spelt = Owners(written.texts.to_pylist(), written.codes, are_public=False)
    if split.survey and split.survey.sizes:
        return spelt
    listed = (c for c in (given.columns if given else ()) if name_key(c.name) == name_key(column))
    if split.is_private:
        declared = next((c.categories for c in listed if c.categories and not c.merge), None)
        return owners_among(declared, spelt) if declared else spelt
    counts = used[column].key_counts(set())
    if (rare := np.array([counts[key] < FEWEST_ROWS for key in keys])).any():
        raise InputError(  # its name would single those people out in the report
            f"{used.first(column, rare)} names a site with fewer than {FEWEST_ROWS} rows. "
            "Correct its spelling, merge it with another, or remove its rows."
        )
    names = dict(zip(keys[::-1], used[column].texts.to_pylist()[::-1], strict=True))
    return owners_among([names[key] for key in sorted(names, key=sort_key)], spelt)


def named_owners(test: Table, column: str | None, placed: Placement) -> np.ndarray | None:
    """The client that each test row names, or -1. None if no row names one, which DP must hide."""
    if not column or column not in test:
        return None
    cells = test[column]
    owners = owners_among(placed.names, Owners(cells.texts.to_pylist(), cells.codes)).codes
    return owners if placed.split.is_private or (owners >= 0).any() else None


def _check_apart(test: Table, tables: Sequence[Table], notices: Notices, split: Split) -> None:
    file = Path(test.name).resolve()  # a data frame has a label instead
    if file not in {Path(table.name).resolve() for table in tables} or not file.is_file():
        return
    both = f"{test.base_name} is both trained and tested on"
    if split.surveyor:
        raise InputError(f"{both}, so its rows would be charged twice. Leave out --test.")
    notices.add(Code.TESTED_ON_TRAINING_ROWS, f"{both}. Its metrics flatter the model.")
