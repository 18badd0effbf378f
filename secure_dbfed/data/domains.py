"""Labelled source domains and unlabelled target domains, as a federation's rows.

A target's label column is set aside before anything else is done. So the schema, the classes,
the usable rows and the split cannot depend on it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from secure_dbfed.data import roles
from secure_dbfed.data.encoding import encode_inputs, require_few_inputs
from secure_dbfed.data.examples import Examples, Inputs, Notices
from secure_dbfed.data.images.dataset import image_schema, images_to_predict
from secure_dbfed.data.partitions import hold_out
from secure_dbfed.data.preparation import ColumnChoices, settle_schema
from secure_dbfed.data.scalings import Scaling
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.spelling import name_key, value_key
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError, listing, suggestion

FEWEST_ROWS = 50  # ten are then held out
MOST_DOMAINS = 100


@dataclass(frozen=True)
class Domain:
    name: str
    is_source: bool
    rows: Examples  # every usable row, in order; a target's labels and groups are all ABSENT
    held_out: np.ndarray  # marks the rows that training never sees
    places: np.ndarray  # of the rows in their file
    truth: tuple[np.ndarray, np.ndarray] | None = None  # a target's labels and groups, for scoring

    @property
    def training(self) -> Examples:
        return self.rows.select(np.flatnonzero(~self.held_out))


@dataclass(frozen=True)
class Domains:
    members: list[Domain]  # the sources come first
    schema: Schema
    notices: Notices
    rows_left_out: int


@dataclass(frozen=True)
class Preparation:
    choices: ColumnChoices
    scaling: Scaling
    image_column: str | None
    image_size: int
    seed: int


def prepare_domains(
    sources: Mapping[str, Table],
    targets: Mapping[str, Table],
    given: Schema | None,
    how: Preparation,
) -> Domains:
    tables, notices = {**sources, **targets}, Notices()
    if len(tables) > MOST_DOMAINS:
        raise InputError(f"{len(tables)} domains exceed the limit of {MOST_DOMAINS}. Merge some.")
    for table in tables.values():
        _require_enough(table, len(table), "row(s)")
    schema = _settle(list(sources.values()), list(targets.values()), given, how, notices)
    members = []
    for index, (name, table) in enumerate(tables.items()):
        inputs, places, units = _inputs(table, schema, how, notices)
        labels = groups = np.full(len(places), roles.ABSENT)
        truth = None
        if name in sources:
            labels = roles.read_labels(table, schema)[places]
            if len(kept := np.flatnonzero(labels != roles.ABSENT)) < len(places):
                notices.warnings.append(
                    f"{len(places) - len(kept):,} of {len(table):,} rows of {table.base_name} have "
                    "no label, and are left out."
                )
                inputs, places, units = inputs.select(kept), places[kept], units[kept]
                labels, groups = labels[kept], groups[kept]
        else:
            own_labels, own_groups = _truth(table, schema, notices)
            truth = own_labels[places], own_groups[places]
        _require_enough(table, len(np.unique(units)), "usable, distinct row(s)")
        generator = np.random.default_rng([how.seed, index])
        held_out = hold_out(np.zeros(len(places), np.int64), generator, units)
        rows = Examples(inputs, labels, groups)
        members.append(Domain(name, name in sources, rows, held_out, places, truth))
    learnt = np.concatenate([one.rows.labels[~one.held_out] for one in members if one.is_source])
    if learnt.min() == learnt.max():
        raise InputError("The sources hold only one value of the target. Check the column.")
    left_out = sum(map(len, tables.values())) - sum(len(one.rows) for one in members)
    return Domains(members, schema, notices, left_out)


def _require_enough(table: Table, rows: int, what: str) -> None:
    if rows < FEWEST_ROWS:
        raise InputError(
            f"{table.name} is too small a domain: it has {rows} {what}, and aligning a domain "
            f"takes at least {FEWEST_ROWS}. Add rows, or merge it with a similar file."
        )


def _inputs(
    table: Table, schema: Schema, how: Preparation, notices: Notices
) -> tuple[Inputs, np.ndarray, np.ndarray]:
    """The inputs of the readable rows, their places, and which of them are copies of one image."""
    if how.image_column is None:
        if empty := [column.name for column in schema.inputs if _is_empty(table, schema, column)]:
            notices.warnings.append(
                f"{table.base_name} has no value in {listing(empty)}, which other domains have. "
                "Fill it in, or use --drop."
            )
        places = np.arange(len(table))
        return encode_inputs([table], schema, notices.private, how.scaling), places, places
    images, readable, notes = images_to_predict(table, column=how.image_column, size=how.image_size)
    if notes:  # the first counts the unreadable images, and the last names them
        notices.warnings.append(notes[0].replace(table.name, table.base_name))
        notices.private.append(notes[-1])
    return images, np.flatnonzero(readable), np.asarray(images.store.units[images.rows])


def _is_empty(table: Table, schema: Schema, column: Column) -> bool:
    cells, missing = table[column.name], schema.missing_keys(column)
    return len(cells.texts) <= len(missing) and not cells.key_counts(missing)


def _settle(
    sources: Sequence[Table],
    targets: Sequence[Table],
    given: Schema | None,
    how: Preparation,
    notices: Notices,
) -> Schema:
    """Classes come from the sources, groups from the targets, and inputs from all."""
    choices, tables = how.choices, [*sources, *targets]
    label = choices.target or (given and given.target)
    if not label:
        raise InputError(
            "Name the sources' label column with --target. "
            f"The columns are {listing(sources[0].header.values(), 30)}."
        )
    sensitive = choices.sensitive or (given.sensitive if given else ())
    _require_column(sources, label, "Every --source needs its labels.")
    for name in sensitive:
        _require_column(targets, name, "Fairness is measured on every --target-domain.")
    role_keys = set(map(name_key, [label, *sensitive]))
    others = [*sensitive, *choices.drop, how.image_column or ""]
    if name_key(label) in map(name_key, others) or role_keys & set(map(name_key, choices.drop)):
        raise InputError(
            "One column is named twice among --target, --sensitive, --drop and the image paths. "
            "Give each column one role."
        )
    if stray := [name for name in choices.bins if name_key(name) not in role_keys]:
        raise InputError(f"--bins cuts the target or a sensitive column, not {listing(stray)}.")

    def settled(files: Sequence[Table], keys: set[str], own: ColumnChoices) -> Schema:
        bins = {name: cuts for name, cuts in choices.bins.items() if name_key(name) in keys}
        own = replace(own, bins=bins, missing=choices.missing)
        parts = [_part(table, keys) for table in files]
        return settle_schema(parts, _stated(given, keys, own), own, notices)

    notices.private.extend(note for table in tables for note in table.notes)
    own = ColumnChoices(target=label, positive_label=choices.positive_label)
    schema = settled(sources, {name_key(label)}, own)
    classes = roles.class_names(schema)
    found = {"positive_label": classes[roles.positive_class(classes, schema.positive_label)]}
    columns, groups = list(schema.columns), schema.sensitive
    if sensitive:
        part = settled(targets, set(map(name_key, sensitive)), ColumnChoices(sensitive=sensitive))
        roles.group_names(part)
        columns, groups = [*columns, *part.columns], part.sensitive

    order = [*(given.names if given else ()), *(n for t in tables for n in t.header.values())]
    keys = set(map(name_key, order)) - role_keys
    if how.image_column:
        columns += image_schema(
            [_part(t, keys) for t in tables], how.image_column, choices, notices
        )
    elif keys and (given is None or keys & set(map(name_key, given.names))):
        columns += settled(tables, keys, ColumnChoices(drop=choices.drop)).columns
    place = {key: i for i, key in enumerate(dict.fromkeys(map(name_key, order)))}
    columns.sort(key=lambda column: place[name_key(column.name)])
    schema = schema.model_copy(update=found | {"columns": tuple(columns), "sensitive": groups})
    if not how.image_column:
        require_few_inputs(schema, how.scaling)
    return schema


def _require_column(tables: Sequence[Table], name: str, why: str) -> None:
    for table in tables:
        if name not in table:
            hint = suggestion(name, table.header.values())
            raise InputError(f"{table.name} has no column {name!r}. {why} {hint}")


def _part(table: Table, keys: set[str]) -> Table:
    header = {key: name for key, name in table.header.items() if key in keys}
    columns = {key: table.columns[key] for key in header}
    return replace(table, header=header, columns=columns, notes=[])


def _stated(given: Schema | None, keys: set[str], own: ColumnChoices) -> Schema | None:
    """What the user's schema says of these columns."""
    if given is None:
        return None
    columns = tuple(column for column in given.columns if name_key(column.name) in keys)
    if not columns:
        named = [own.target] if own.target else own.sensitive
        columns = tuple(Column(name=name) for name in named)
    target = given.target if own.target else None
    return given.model_copy(update={"columns": columns, "target": target, "sensitive": ()})


def _truth(table: Table, schema: Schema, notices: Notices) -> tuple[np.ndarray, np.ndarray]:
    """A target's labels and groups. A label that no source has leaves its row unscored."""
    assert schema.target is not None
    groups = roles.read_groups(table, schema)
    if schema.target not in table:
        return np.full(len(table), roles.ABSENT), groups
    column, cells = schema.column(schema.target), table[schema.target]
    if not column.cuts and not column.pooled:
        known = schema.missing_keys(column) | set(map(value_key, roles.levels(column)))
        foreign = np.array([key not in known for key in cells.value_keys()])
        if foreign.any():
            notices.warnings.append(
                f"{cells.counts[foreign].sum():,} of {len(table):,} rows of {table.base_name} have "
                "a label that is no class of the sources, and are not scored."
            )
            notices.private.append(
                f"{table.first(column.name, foreign)} is none of {listing(roles.levels(column))}. "
                "Spell the labels as the sources do."
            )
            schema = schema.also_missing(cells.texts.filter(foreign).to_pylist())
    return roles.read_labels(table, schema), groups
