"""From tables and the user's choices to a finished schema, and on to a federation's rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from secure_dbfed.data import roles
from secure_dbfed.data.agreement import compare_categories, compare_numbers, require_columns
from secure_dbfed.data.bins import bins_of
from secure_dbfed.data.drafting import complete
from secure_dbfed.data.examples import Examples, Notices
from secure_dbfed.data.faults import Faults
from secure_dbfed.data.numbers import number_like, read_numbers
from secure_dbfed.data.people import read_people, require_people_named, warn_of_repeats
from secure_dbfed.data.scalings import Scaling
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.sizes import require_size
from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.table import Cells, Table
from secure_dbfed.errors import InputError, listing
from secure_dbfed.notices import Code

DRAFTED_SCHEMA = "the schema: bounds, categories, classes and groups came from the data"


@dataclass(frozen=True)
class ColumnChoices:
    """What the user said about the columns. It overrides the schema."""

    target: str | None = None
    sensitive: Sequence[str] = ()
    drop: Sequence[str] = ()
    bins: Mapping[str, Sequence[float]] = field(default_factory=dict)
    missing: Sequence[str] = ()
    positive_label: str | None = None
    partition: str | None = None
    person: str | None = None
    by_row: bool = False  # each row is protected by itself, whatever a column looks like
    boundary: tuple[str, str] | None = None  # the column and the value after which rows are tested


def require_roles(table: Table, given: Schema | None, choices: ColumnChoices) -> None:
    """Training needs a target and groups. A draft of a schema does not."""
    for option in ("target", "sensitive"):
        if not getattr(choices, option) and not getattr(given, option, None):
            raise InputError(
                f"Name the {option} column with --{option}. "
                f"The columns are {listing(table.header.values(), 30)}."
            )


def draft_schema(tables: Sequence[Table], choices: ColumnChoices, notices: Notices) -> Schema:
    """A schema to edit. What training would refuse in the rows is a private warning here."""
    faults = Faults(tolerated=True)
    draft = settle_schema(tables, None, choices, notices, faults=faults)

    def settled(names: Sequence[str]) -> bool:
        return bool(names) and all(c.complete or c.cuts for c in map(draft.column, names))

    classes = None
    if draft.target and settled([draft.target]):
        with faults.checking():
            classes = roles.class_names(draft)
    if classes:
        draft = roles.with_positive_label(draft)
    if settled(draft.sensitive):
        with faults.checking():
            roles.group_names(draft)
    for table in tables:
        for column in draft.columns:
            if column.cuts and column.name in table:
                with faults.checking():
                    read_numbers(table, column.name, draft.missing_keys(column))
    with faults.checking():
        read_people(tables, draft)
    notices.private.extend(f"Training would stop here. {fault}" for fault in faults.found)
    return draft


def settle_schema(
    tables: Sequence[Table],
    given: Schema | None,
    choices: ColumnChoices,
    notices: Notices,
    test: Table | None = None,
    *,
    faults: Faults | None = None,
    private: bool = False,
) -> Schema:
    """Apply the choices, check the files against each other, and draft what is left open.

    Nothing is drafted from the `test` rows. A `private` run drafts later, and with noise.
    """
    faults = faults or Faults()
    notices.private.extend(note for table in filter(None, [*tables, test]) for note in table.notes)
    written = {key: name for table in reversed(tables) for key, name in table.header.items()}
    if given is None:
        keys = dict.fromkeys(key for table in tables for key in table.header)
        require_size("The data", columns=len(keys))
        given = Schema(columns=tuple(Column(name=written[key]) for key in keys))
        _require_header(tables[0], choices, notices, private=private)
        if private:  # an unnamed column exists only if some cell fills it
            unnamed = {key for table in tables for key in table.unnamed}
            named = tuple(c for c in given.columns if name_key(c.name) not in unnamed)
            given = _with_named_columns(Schema(columns=named), written, choices, notices)
    else:
        given = _with_named_columns(given, written, choices, notices)
        _compare_order(tables, given, notices)
    schema = _with_declared_types(_apply(given, choices), tables, private=private)
    used = [column for column in schema.columns if column.type != "ignore"]
    with faults.checking():
        require_columns(tables, [column.name for column in used], schema.roles)
    if private:
        if not choices.by_row:
            require_people_named(tables, schema)
        return schema
    finished = complete(schema, tables, notices, faults)
    compare_files(tables, test, schema, finished, notices, faults)
    if not choices.by_row:
        warn_of_repeats(tables, finished, notices)
    if finished.is_from_exact_rows:
        notices.not_covered.append(DRAFTED_SCHEMA)
    return finished


def compare_files(
    tables: Sequence[Table],
    test: Table | None,
    schema: Schema,
    finished: Schema,
    notices: Notices,
    faults: Faults,
) -> None:
    """Whether all files mean the same by the columns, before and after they were drafted."""
    files = [*tables, *([] if test is None else [test])]
    pairs = [
        (a, b) for a, b in zip(schema.columns, finished.columns, strict=True) if b.type != "ignore"
    ]
    if test is not None:
        require_columns(files, [column.name for column, _ in pairs], schema.roles)
    for stated, column in pairs if len(files) > 1 else ():
        holders = [table for table in files if column.name in table]
        with faults.checking():
            if column.type == "number":
                compare_numbers(holders, finished, column, notices)
            elif column.type != "date" and not stated.complete:
                compare_categories(holders, finished, column, notices)


def labelled_examples(
    tables: Sequence[Table],
    schema: Schema,
    notices: Notices,
    scaling: Scaling | None = None,
    people: np.ndarray | None = None,
    *,
    grouped_only: bool = False,
    may_be_empty: bool = False,
) -> tuple[Examples, np.ndarray]:
    """The rows that have a class, and which of all the rows those are."""
    from secure_dbfed.data.encoding import read_inputs  # a draft need not wait for torch

    coded = [roles.read_roles(table, schema) for table in tables]
    labels, groups = (np.concatenate(parts) for parts in zip(*coded, strict=True))
    usable, leniency = [], {"grouped_only": grouped_only, "may_be_empty": may_be_empty}
    for table, codes in zip(tables, coded, strict=True):
        usable.append(roles.are_usable(table, schema, codes[0], codes[1], **leniency))
        if lacking := (~usable[-1]).sum():
            notices.add(
                Code.ROWS_LEFT_OUT,
                f"{lacking:,} of {len(table):,} rows of {table.base_name} have no known "
                f"class{' or no group' * grouped_only}, and are left out.",
            )
        notices.private.extend(roles.common_but_pooled(table, schema))
    kept = np.flatnonzero(np.concatenate(usable))
    read = read_inputs(tables, schema, notices.private, scaling)
    bins = bins_of(read.columns, read.cells, labels, groups)
    examples = Examples(read.for_training(), labels, groups, people, bins)
    return examples if len(kept) == len(examples) else examples.select(kept), kept


def _require_header(
    table: Table, choices: ColumnChoices, notices: Notices, *, private: bool
) -> None:
    """A first row of data would be lost, and its values written out as the columns' names."""
    names = list(table.header.values())
    if table.headerless or (choices.target and choices.target in table):
        return
    if private and table.guessed_header and not choices.target:
        raise InputError(
            f"The header of {table.name} was guessed to be {listing(names, 4)}. Under differential "
            "privacy it must be certain: name the --target, or delete the rows above the header."
        )
    # Numbered columns, as in 0, 1, 2 or 2019, 2020, are names all the same.
    numbers = [n for n, like in zip(names, _number_like(names), strict=True) if like]
    numbered = len(numbers) > 1 and all(
        a.isdecimal() and b == str(int(a) + 1) for a, b in pairwise(numbers)
    )
    if not numbers or numbered:
        return
    doubt = (
        f"its first row ({listing(names, 4)}) looks like data. If it has no header, name its "
        "columns with --columns or --schema."
    )
    if choices.target:
        raise InputError(f"{table.name} has no column {choices.target!r}, and {doubt}")
    if private:
        raise InputError(f"{table.name}: {doubt} If it has one, name the --target.")
    notices.private.append(f"{table.name}: {doubt}")


def _number_like(texts: Sequence[str]) -> np.ndarray:
    cells = Cells.from_list(texts)
    return np.asarray(number_like(cells)[cells.codes])


def _with_named_columns(
    schema: Schema, written: Mapping[str, str], choices: ColumnChoices, notices: Notices
) -> Schema:
    """An option may name a column that only the files have. Other such columns are left out."""
    listed = set(map(name_key, schema.names))
    extra = {key: name for key, name in written.items() if key not in listed}
    named = (
        choices.target,
        *choices.sensitive,
        *choices.drop,
        choices.partition,
        choices.person or schema.person,
        *(choices.boundary or ())[:1],
    )
    added = [Column(name=extra.pop(name_key(n))) for n in named if n and name_key(n) in extra]
    if extra:
        # Private, because a column without a name exists only where some cell fills it.
        notices.private.append(
            f"Columns not in the schema are left out: {listing(extra.values())}."
        )
    return schema.model_copy(update={"columns": (*schema.columns, *added)})


def _with_declared_types(schema: Schema, tables: Sequence[Table], *, private: bool) -> Schema:
    """As the files' format states them. An exact draft first looks for identifiers."""
    kinds = {key: "category" for table in tables if private for key in table.categorical}
    kinds |= {key: "date" for table in tables for key in table.calendars}
    untyped = (c for c in schema.inputs if (c.type, c.min, c.max, c.categories) == (None,) * 4)
    typed = ((c, kinds.get(name_key(c.name))) for c in untyped if not schema.public)
    return schema.replacing(*(c.model_copy(update={"type": kind}) for c, kind in typed if kind))


def _compare_order(tables: Sequence[Table], schema: Schema, notices: Notices) -> None:
    listed = list(map(name_key, schema.names))
    if any(
        t.headerless and sorted(t.header) == sorted(listed) and list(t.header) != listed
        for t in tables
    ):
        notices.private.append(
            "--columns and the schema list the columns in different orders. predict and evaluate "
            "read a file without a header in the schema's order."
        )


def _apply(schema: Schema, choices: ColumnChoices) -> Schema:
    def named(name: str) -> str:
        return schema.column(name).name

    target = choices.target or schema.target
    target = target and named(target)
    sensitive = tuple(dict.fromkeys(map(named, choices.sensitive or schema.sensitive)))
    if target in sensitive:
        raise InputError(f"{target!r} cannot be both the target and sensitive. Choose two columns.")
    dropped = dict.fromkeys(map(named, choices.drop), "dropped")
    if clash := dropped.keys() & {target, *sensitive}:
        raise InputError(f"{listing(clash)} is the target or sensitive, so it cannot be dropped.")
    if choices.partition and named(choices.partition) not in {target, *sensitive}:
        dropped[named(choices.partition)] = "names the site"
    changed = [Column(name=name, type="ignore", reason=why) for name, why in dropped.items()]
    if choices.boundary and (time := schema.column(choices.boundary[0])).name not in sensitive:
        if time.name == target:
            raise InputError("--test-after cannot go by the target. Name a column of dates.")
        # The model would see no value of it that a test row has.
        reading = time.model_dump(include={"name", "missing", "day_first"})
        changed.append(Column(**reading, type="ignore", reason="tells the later rows"))
    if person := None if choices.by_row else choices.person or schema.person:
        person = named(person)
        if person in (target, *sensitive):
            raise InputError(f"{person!r} is the target or sensitive, so it cannot name people.")
        markers = schema.column(person).missing
        changed.append(Column(name=person, type="ignore", reason="names people", missing=markers))
    for column in map(schema.column, filter(None, (target, *sensitive))):
        if column.type == "number" and not column.cuts and not schema.public:
            # A draft's bounds say nothing of which values occur: -1 and 1 are two classes.
            changed.append(Column(name=column.name, missing=column.missing))
    rebinned = False
    for name, cuts in choices.bins.items():
        column = schema.column(name)
        if column.name not in {target, *sensitive}:
            raise InputError(
                f"--bins cuts the target or a sensitive column, and {name!r} is neither. "
                "Inputs need no bins."
            )
        rebinned |= column.name == target and column.cuts != tuple(cuts)
        changed.append(
            column.model_copy(update={"type": "number", "cuts": tuple(cuts), "merge": None})
        )
    same_classes = not rebinned and name_key(schema.target or target or "") == name_key(
        target or ""
    )
    schema = schema.replacing(*changed).also_missing(choices.missing)
    return schema.model_copy(
        update={
            "target": target,
            "sensitive": sensitive,
            "person": person,
            "positive_label": choices.positive_label
            or (schema.positive_label if same_classes else None),
        }
    )
