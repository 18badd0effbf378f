"""From tables and the user's choices to a finished schema, and on to a federation's rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from secure_dbfed.data import roles
from secure_dbfed.data.agreement import require_columns, spelling_conflict
from secure_dbfed.data.drafting import complete
from secure_dbfed.data.encoding import encode_inputs
from secure_dbfed.data.examples import Examples, Notices
from secure_dbfed.data.numbers import number_like
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.table import Cells, Table
from secure_dbfed.errors import InputError, listing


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


def settle_schema(
    tables: Sequence[Table], given: Schema | None, choices: ColumnChoices, notices: Notices
) -> Schema:
    """Apply the choices, check the sites against each other, and draft what is left open."""
    notices.private.extend(note for table in tables for note in table.notes)
    written = {key: name for table in reversed(tables) for key, name in table.header.items()}
    if given is None:
        keys = dict.fromkeys(key for table in tables for key in table.header)
        given = Schema(columns=tuple(Column(name=written[key]) for key in keys))
        _require_header(tables[0], choices)
    elif extra := [written[key] for key in written.keys() - set(map(name_key, given.names))]:
        notices.warnings.append(
            f"Columns not in the schema are left out: {listing(sorted(extra))}."
        )
    schema = _apply(given, choices)
    used = [column for column in schema.columns if column.type != "ignore"]
    require_columns(tables, [column.name for column in used])

    finished = complete(schema, tables, notices)
    for column in used:
        if column.complete or finished.column(column.name).type != "category":
            continue
        if conflict := spelling_conflict(tables, schema, column):
            if column.name in schema.roles:
                raise InputError(
                    f"{conflict} Spell them alike or, if these really are different values, "
                    "list them all as the column's categories in a schema."
                )
            notices.private.append(f"{conflict} They count as different categories.")
    if not finished.public:
        notices.not_covered.append(
            "the schema: bounds, categories, classes and groups came from the data"
        )
    return finished


def labelled_examples(
    tables: Sequence[Table], schema: Schema, notices: Notices
) -> tuple[Examples, np.ndarray]:
    """The rows that have a class and a group, and which of all the rows those are."""
    coded = [roles.read_roles(table, schema) for table in tables]
    labels, groups = (np.concatenate(parts) for parts in zip(*coded, strict=True))
    for table, (own_labels, own_groups) in zip(tables, coded, strict=True):
        lacking = (own_labels == roles.ABSENT) | (own_groups == roles.ABSENT)
        if lacking.all():
            raise InputError(f"No row of {table.name} has all of {listing(schema.roles)}.")
        if lacking.any():
            notices.warnings.append(
                f"{lacking.sum():,} of {len(table):,} rows of {table.name} have no target or no "
                "group, and are left out."
            )
    kept = np.flatnonzero((labels != roles.ABSENT) & (groups != roles.ABSENT))
    examples = Examples(encode_inputs(tables, schema, notices.private), labels, groups)
    return examples if len(kept) == len(examples) else examples.select(kept), kept


def _require_header(table: Table, choices: ColumnChoices) -> None:
    names = Cells.from_list(list(table.header.values()))
    if number_like(names).any() and choices.target and choices.target not in table:
        raise InputError(
            f"{table.name} has no column {choices.target!r}, and its first row "
            f"({listing(table.header.values(), 4)}) looks like data. If it has no header, name "
            "its columns with --columns or --schema."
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
        dropped[named(choices.partition)] = "names the client"
    changed = [Column(name=name, type="ignore", reason=why) for name, why in dropped.items()]
    rebinned = False
    for name, cuts in choices.bins.items():
        column = schema.column(name)
        if column.name not in {target, *sensitive}:
            raise InputError(
                f"--bins cuts the target or a sensitive column, and {name!r} is neither. "
                "Inputs need no bins."
            )
        rebinned |= column.name == target and column.cuts != tuple(cuts)
        changed.append(column.model_copy(update={"type": "number", "cuts": tuple(cuts)}))
    same_classes = not rebinned and name_key(schema.target or target or "") == name_key(
        target or ""
    )
    return schema.replacing(*changed).model_copy(
        update={
            "target": target,
            "sensitive": sensitive,
            "missing": tuple(dict.fromkeys((*schema.missing, *choices.missing))),
            "positive_label": choices.positive_label
            or (schema.positive_label if same_classes else None),
        }
    )
