"""Labelled source domains and unlabelled target domains, as a federation's rows.

A target's label column is set aside before anything else is done. So the schema, the classes,
the usable rows and the split cannot depend on it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from secure_dbfed.data import roles
from secure_dbfed.data.encoding import encode_inputs, require_few_inputs
from secure_dbfed.data.examples import Dataset, Domain, Examples, Inputs, Notices
from secure_dbfed.data.images.dataset import image_schema, images_to_predict
from secure_dbfed.data.people import read_people
from secure_dbfed.data.preparation import DRAFTED_SCHEMA, ColumnChoices, settle_schema
from secure_dbfed.data.scalings import Scaling
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.spelling import name_key, value_key
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError, listing, suggestion
from secure_dbfed.migrations import splits
from secure_dbfed.notices import Code

FEWEST_ROWS = 50  # ten are then held out
MOST_DOMAINS = 100

_MANY_COUNTS = 1000


@dataclass(frozen=True)
class Preparation:
    choices: ColumnChoices
    scaling: Scaling | None
    image_column: str | None
    image_size: int
    seed: int
    is_private: bool

    def scaling_for(self, schema: Schema) -> Scaling:
        """Bounds weigh a rare count like a common one, though under DP it learns only noise."""
        counts = sum(bool(c.integer) and c.min == 0 for c in schema.inputs)
        is_wide = counts >= max(_MANY_COUNTS, 0.9 * len(schema.inputs))
        return self.scaling or ("log" if self.is_private and is_wide else "bounds")


def prepare_domains(
    sources: Mapping[str, Table],
    targets: Mapping[str, Table],
    given: Schema | None,
    how: Preparation,
) -> Dataset:
    """Across machines there is only one of either kind, and `given` is the agreed schema."""
    label = how.choices.target or (given.target if given else None)
    records = {name: _with_any_value_but(label, table) for name, table in targets.items()}
    targets = {
        name: table if len(own) == len(table) else replace(table.select(own), notes=table.notes)
        for (name, table), own in zip(targets.items(), records.values(), strict=True)
    }
    tables, notices = {**sources, **targets}, Notices()
    if len(tables) > MOST_DOMAINS:
        raise InputError(f"{len(tables)} domains exceed the limit of {MOST_DOMAINS}. Merge some.")
    for table in tables.values():
        _require_enough(table, len(table), "row(s)")
    if sources and targets:
        schema = _settle(list(sources.values()), list(targets.values()), given, how, notices)
    else:
        assert given is not None
        schema = _as_agreed(list(tables.values()), given, how.choices)
    if not schema.public:
        notices.not_covered[:] = [DRAFTED_SCHEMA]
    members, everyone = [], read_people(list(tables.values()), schema)
    ends = np.cumsum([len(table) for table in tables.values()])
    for index, (name, table) in enumerate(tables.items()):
        inputs, places, units = _inputs(table, schema, how, notices)
        labels = groups = np.zeros(len(places), np.int64)
        truth = None
        if name in sources:
            labels = roles.read_labels(table, schema)[places]
            if len(kept := np.flatnonzero(labels != roles.ABSENT)) < len(places):
                notices.add(
                    Code.ROWS_LEFT_OUT,
                    f"{len(places) - len(kept):,} of {len(table):,} rows of {table.base_name} have "
                    "no label, and are left out.",
                )
                inputs, places, units = inputs.select(kept), places[kept], units[kept]
                labels, groups = labels[kept], groups[kept]
        else:
            own_labels, own_groups = _truth(table, schema, notices)
            truth = own_labels[places], own_groups[places]
        _require_enough(table, len(np.unique(units)), "usable, distinct row(s)")
        generator = np.random.default_rng([how.seed, index])
        people = None if everyone is None else everyone[ends[index] - len(table) + places]
        held_out = splits.held_out(np.zeros(len(places), np.int64), generator, people, units)
        rows = Examples(inputs, labels, groups, people)
        places = records[name][places] if name in records else places
        members.append(Domain(name, name in sources, rows, held_out, places, truth))
    learnt = {label for one in members if one.is_source for label in one.rows.labels[~one.held_out]}
    if sources and targets and len(learnt) < 2:
        raise InputError("The sources hold only one value of the target. Check the column.")
    classes, last = roles.class_names(schema), members[-1]
    return Dataset(
        name=", ".join(targets or sources),
        clients={one.name: one.training for one in members},
        test=last.rows.select(np.flatnonzero(last.held_out)),
        classes=classes,
        groups=roles.group_names(schema),
        positive=roles.positive_class(classes, schema.positive_label),
        schema=schema,
        notices=notices,
        rows_left_out=sum(map(len, tables.values())) - sum(len(one.rows) for one in members),
        domains=members,
    )


def _with_any_value_but(label: str | None, table: Table) -> np.ndarray:
    """The reader passes over blank records, so a label alone must not keep a target's row."""
    others = [cells.filled for key, cells in table.columns.items() if key != name_key(label or "")]
    return np.flatnonzero(np.any(others, axis=0)) if others else np.arange(len(table))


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
            notices.add(
                Code.EMPTY_COLUMNS,
                f"{table.base_name} has no value in {listing(empty)}, which other domains have. "
                "Fill it in, or use --drop.",
            )
        places = np.arange(len(table))
        return (
            encode_inputs([table], schema, notices.private, how.scaling_for(schema)),
            places,
            places,
        )
    images, readable, notes = images_to_predict(table, column=how.image_column, size=how.image_size)
    notices.private.extend(notes)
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
    found: dict[str, Any] = {
        "positive_label": classes[roles.positive_class(classes, schema.positive_label)]
    }
    columns, groups = list(schema.columns), schema.sensitive
    if sensitive:
        part = settled(targets, set(map(name_key, sensitive)), ColumnChoices(sensitive=sensitive))
        roles.group_names(part)
        columns, groups = [*columns, *part.columns], part.sensitive

    order = [*(given.names if given else ()), *(n for t in tables for n in t.header.values())]
    keys = set(map(name_key, order)) - role_keys
    person = choices.person or (given.person if given else None)
    if how.image_column:
        found["person"] = person
        columns += image_schema(
            [_part(t, keys) for t in tables], how.image_column, choices, notices
        )
    elif keys and (given is None or keys & set(map(name_key, given.names))):
        part = settled(tables, keys, ColumnChoices(drop=choices.drop, person=person))
        columns, found["person"] = [*columns, *part.columns], part.person
    place = {key: i for i, key in enumerate(dict.fromkeys(map(name_key, order)))}
    columns.sort(key=lambda column: place[name_key(column.name)])
    schema = schema.model_copy(update=found | {"columns": tuple(columns), "sensitive": groups})
    if not how.image_column:
        require_few_inputs(schema, how.scaling_for(schema))
    return schema


def _as_agreed(tables: Sequence[Table], agreed: Schema, choices: ColumnChoices) -> Schema:
    """With a site's own --person and --missing. The label column is not looked at."""
    own = settle_schema(tables, agreed.without_target(), choices, Notices())  # join has warned
    assert agreed.target is not None
    label, columns = agreed.column(agreed.target), list(own.columns)
    columns.insert(agreed.columns.index(label), label)
    labelled = {"target": agreed.target, "positive_label": agreed.positive_label}
    return own.model_copy(update=labelled | {"columns": tuple(columns)})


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
    return given.model_copy(
        update={"columns": columns, "target": target, "sensitive": (), "person": None}
    )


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
            notices.add(
                Code.ROWS_LEFT_OUT,
                f"{cells.counts[foreign].sum():,} of {len(table):,} rows of {table.base_name} have "
                "a label that is no class of the sources, and are not scored.",
            )
            notices.private.append(
                f"{table.first(column.name, foreign)} is none of {listing(roles.levels(column))}. "
                "Spell the labels as the sources do."
            )
            schema = schema.also_missing(cells.texts.filter(foreign).to_pylist())
    return roles.read_labels(table, schema), groups
