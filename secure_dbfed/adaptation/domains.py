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
from secure_dbfed.data.giveaways import warn_of_giveaways
from secure_dbfed.data.hashing import cell_hashes, one_for_each, row_hashes, text_hashes
from secure_dbfed.data.images.dataset import image_schema, images_to_predict
from secure_dbfed.data.images.inputs import ImageInputs
from secure_dbfed.data.partitions import TEST, Split
from secure_dbfed.data.people import read_people
from secure_dbfed.data.preparation import DRAFTED_SCHEMA, ColumnChoices, settle_schema
from secure_dbfed.data.scalings import Scaling
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.survey import Survey
from secure_dbfed.data.table import Cells, Table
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
    split: Split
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
        schema = _as_agreed(list(tables.values()), given, how)
    everyone = read_people(list(tables.values()), schema)
    ends = np.cumsum([len(table) for table in tables.values()])[:-1]
    people = dict(
        zip(
            tables,
            [None] * len(tables) if everyone is None else np.split(everyone, ends),
            strict=True,
        )
    )
    read = {name: _Read.of(t, schema, how, notices, name in sources) for name, t in tables.items()}
    _count_each_person_once(read, bool(schema.person) and how.split.is_private, notices)
    survey, schema = _surveyed(read, people, schema, how.split, notices)
    notices.not_covered[:] = [DRAFTED_SCHEMA] * schema.is_from_exact_rows
    described = roles.described(schema)
    schema = described["schema"]
    if not how.image_column:
        require_few_inputs(schema, how.scaling_for(schema))
        if sources:
            warn_of_giveaways([*sources.values()], schema, notices, private=how.split.is_private)
    members = []
    for index, (name, own) in enumerate(read.items()):
        domain = _domain(name, index, own, people[name], schema, how, notices)
        places = records[name][domain.places] if name in records else domain.places
        members.append(replace(domain, places=places))
    learnt = {label for one in members if one.is_source for label in one.training.labels}
    if sources and targets and len(learnt) < 2:
        raise InputError("The sources hold only one value of the target. Check the column.")
    last = members[-1]
    return Dataset(
        name=", ".join(targets or sources),
        clients={one.name: one.training for one in members},
        test=last.rows.select(np.flatnonzero(last.held_out)),
        notices=notices,
        rows_left_out=sum(map(len, tables.values())) - sum(len(one.rows) for one in members),
        domains=members,
        survey=survey,
        **described,
    )


@dataclass
class _Read:
    """A domain's readable rows, before anything is known of the schema's open parts."""

    table: Table
    is_source: bool
    places: np.ndarray  # of those rows in the table
    images: ImageInputs | None
    keys: np.ndarray
    held_out: np.ndarray
    counted: np.ndarray  # marks those that have any label that they need, and count here

    @classmethod
    def of(
        cls, table: Table, schema: Schema, how: Preparation, notices: Notices, is_source: bool
    ) -> "_Read":
        assert schema.target is not None
        images, places = None, np.arange(len(table))
        if how.image_column:
            images, readable, notes = images_to_predict(
                table, column=how.image_column, size=how.image_size
            )
            notices.private.extend(notes)
            places, keys = np.flatnonzero(readable), images.store.hashes[images.rows]
        else:
            unlabelled = _part(table, table.columns.keys() - {name_key(schema.target)})
            hashed, used = table if is_source else unlabelled, [c.name for c in schema.inputs]
            keys = row_hashes(hashed, how.choices.missing, used, private=how.split.is_private)
        keys = cell_hashes(table, schema.person)[places] if schema.person else keys
        counted = np.ones(len(places), bool)
        if is_source:
            counted = roles.are_present(table, schema.model_copy(update={"sensitive": ()}))[places]
        held_out = how.split.parts(keys, holds_out=True) == TEST
        return cls(table, is_source, places, images, keys, held_out, counted)

    @property
    def trained(self) -> np.ndarray:
        return np.asarray(self.counted & ~self.held_out)


def _count_each_person_once(read: Mapping[str, _Read], applies: bool, notices: Notices) -> None:
    """Under DP, a person's rows in all domains but one are predicted, and otherwise unused."""
    if not applies:
        return
    domains = text_hashes(read).repeat([len(one.keys) for one in read.values()])
    keys = np.concatenate([np.where(one.counted, one.keys, ~one.keys) for one in read.values()])
    is_home = domains == domains[one_for_each(keys, domains)]
    for one, name in zip(read.values(), text_hashes(read), strict=True):
        one.counted = one.counted & is_home[domains == name]
    if elsewhere := int((~is_home).sum()):
        notices.private.append(
            f"Some people are in several domains. Each counts in one, so {elsewhere:,} rows are "
            "neither trained on nor scored."
        )


def _surveyed(
    read: Mapping[str, _Read],
    people: Mapping[str, np.ndarray | None],
    schema: Schema,
    split: Split,
    notices: Notices,
) -> tuple[Survey, Schema]:
    """A new private run counts its training rows with noise, and drafts from them."""
    if split.surveyor is None:
        return split.survey or Survey(), schema
    sizes, tables, owners = [], [], []
    for name, one in read.items():
        rows, own = one.places[one.trained], people[name]
        sizes.append(len(rows) if own is None else len(np.unique(own[rows])))
        owners += [] if own is None else [own[rows]]
        # Classes come from the sources alone, and groups from the targets.
        unused = schema.sensitive if one.is_source else [schema.target or ""]
        blank = dict.fromkeys(map(name_key, unused), Cells.from_list([""] * len(rows)))
        table = one.table.select(rows)
        tables.append(replace(table, columns=table.columns | blank))
    survey = split.surveyor.count(list(read), np.repeat(np.arange(len(read)), sizes))
    return split.surveyor.draft(
        survey, schema, tables, np.concatenate(owners) if owners else None, notices
    )


def _domain(
    name: str,
    index: int,
    read: _Read,
    people: np.ndarray | None,
    schema: Schema,
    how: Preparation,
    notices: Notices,
) -> Domain:
    table, places, kept, truth = read.table, read.places, np.arange(len(read.places)), None
    inputs = _encoded(table, schema, how, notices) if read.images is None else read.images
    labels = np.zeros(len(places), np.int64)
    if read.is_source:
        labels = roles.read_labels(table, schema)[places]
        if len(kept := np.flatnonzero(labels != roles.ABSENT)) < len(places):
            notices.add(
                Code.ROWS_LEFT_OUT,
                f"{len(places) - len(kept):,} of {len(table):,} rows of {table.base_name} have "
                "no label, and are left out.",
            )
            inputs, places, labels = inputs.select(kept), places[kept], labels[kept]
    else:
        own_labels, own_groups = _truth(table, schema, notices)
        truth = own_labels[places], own_groups[places]
    copies = places if read.images is None else read.images.store.units[read.images.rows][kept]
    _require_enough(table, len(np.unique(copies)), "usable, distinct row(s)")
    groups, people = np.zeros_like(labels), None if people is None else people[places]
    held_out = read.held_out[kept]
    if how.split.by_position:
        held_out = splits.held_out(
            groups, np.random.default_rng([how.split.seed, index]), people, copies
        )
    rows = Examples(inputs, labels, groups, people)
    return Domain(name, read.is_source, rows, held_out, read.counted[kept], places, truth)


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


def _encoded(table: Table, schema: Schema, how: Preparation, notices: Notices) -> Inputs:
    if empty := [column.name for column in schema.inputs if _is_empty(table, schema, column)]:
        notices.add(
            Code.EMPTY_COLUMNS,
            f"{table.base_name} has no value in {listing(empty)}, which other domains have. "
            "Fill it in, or use --drop.",
        )
    return encode_inputs([table], schema, notices.private, how.scaling_for(schema))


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

    drafted: list[bool] = []

    def settled(files: Sequence[Table], keys: set[str], own: ColumnChoices) -> Schema:
        bins = {name: cuts for name, cuts in choices.bins.items() if name_key(name) in keys}
        own = replace(own, bins=bins, missing=choices.missing, by_row=choices.by_row)
        parts = [_part(table, keys) for table in files]
        private = bool(how.split.surveyor)
        part = settle_schema(parts, _stated(given, keys, own), own, notices, private=private)
        drafted.append(part.is_from_exact_rows)
        return part

    notices.private.extend(note for table in tables for note in table.notes)
    own = ColumnChoices(target=label, positive_label=choices.positive_label)
    schema = settled(sources, {name_key(label)}, own)
    found: dict[str, Any] = {}
    columns, groups = list(schema.columns), schema.sensitive
    if sensitive:
        part = settled(targets, set(map(name_key, sensitive)), ColumnChoices(sensitive=sensitive))
        columns, groups = [*columns, *part.columns], part.sensitive

    order = [*(given.names if given else ()), *(n for t in tables for n in t.header.values())]
    keys = set(map(name_key, order)) - role_keys
    person = None if choices.by_row else choices.person or (given.person if given else None)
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
    found |= {"public": False} if any(drafted) else {}
    return schema.model_copy(update=found | {"columns": tuple(columns), "sensitive": groups})


def _as_agreed(tables: Sequence[Table], agreed: Schema, how: Preparation) -> Schema:
    """With a site's own --person and --missing. The label column is not looked at."""
    unheard, private = Notices(), bool(how.split.surveyor)  # join has warned
    own = settle_schema(tables, agreed.without_target(), how.choices, unheard, private=private)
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
        known = schema.missing_keys(column) | set(roles.level_places(column))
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
