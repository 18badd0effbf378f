"""The real `train` again, on a run's own file with one planted person first."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from secure_dbfed.config.groups import PrivacySettings, names_in
from secure_dbfed.config.reading import read_options
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data import adult
from secure_dbfed.data.hashing import text_hashes
from secure_dbfed.data.partitions import TRAINING
from secure_dbfed.data.reading import read_table
from secure_dbfed.data.roles import are_present
from secure_dbfed.data.schema import FEWEST_ROWS, Column, Schema
from secure_dbfed.data.site_names import name_sites
from secure_dbfed.data.spelling import name_key
from secure_dbfed.data.table import Cells, Table
from secure_dbfed.runs.sources import Supplied, split_of
from secure_dbfed.runs.training import train
from secure_dbfed.store.folder import RunFolder

_PERSON = "person of the audit"
# The secret number lies between two powers of two, at which a private draft's noise could put a
# bound by chance, and far above any other in its column.
_EXTREME, _ORDINARY = 15 * 10**13, 10**10


@dataclass(frozen=True)
class Trained:
    folder: RunFolder
    supplied: Supplied


class Neighbours:
    """Tensors have no schema, and nothing in them can be given a secret name."""

    def __init__(
        self, config: TrainConfig, supplied: Supplied, schema: Schema | None, scratch: Path
    ) -> None:
        data, test = config.data if supplied.data is None else supplied.data, supplied.test
        if supplied.data is None and not config.data:
            data = adult.TRAIN
            config = config.changed(
                schema=config.schema_file or adult.SCHEMA, test=config.test or adult.TEST
            )
        sites, test = name_sites(data), config.test if test is None else test
        if schema:
            options = read_options(config, schema)
            sites = {site: read_table(source, options, site) for site, source in sites.items()}
            test = None if test is None else read_table(test, options, "the test data")
            config = config.changed(person=schema.person or "none")
        unset = dict.fromkeys(["dataset", "test", "budget", "lifetime_epsilon"])
        self.config = config.changed(**unset, data=(), rounds=1)
        self.original = Supplied(sites, test, supplied.model)
        self._schema, self._scratch = schema, scratch
        self.number = _EXTREME + secrets.randbelow(_EXTREME // 3)
        self.name = next(filter(self._is_trained_on, iter(_fresh_name, None)))

    def planted(self, *, only_inputs: bool = False) -> Supplied:
        """One more of what the run protects: a person, or else a single row."""
        if self._schema is None:
            site, rows = next(iter(self.original.data.items()))
            columns = [np.asarray(column) for column in rows]
            first = [np.full(columns[0][:1].shape, 1e4), *(one[:1] for one in columns[1:3])]
            first += [people.max(0, keepdims=True) + self.number for people in columns[3:]]
            more = tuple(map(np.concatenate, zip(first, columns, strict=True)))
            return replace(self.original, data=self.original.data | {site: more})
        count = FEWEST_ROWS if self._schema.person else 1
        return self._with_first(self.original, count, only_inputs=only_inputs)

    def runs(self) -> Iterator[Trained]:
        """Without end. Even an exact draft names no value that only one row has, so in the first
        run every row becomes a person, and the planted one has several rows within the same ε.
        """
        if self._schema and not self._schema.person:
            sites = {site: _as_people(table, site) for site, table in self.original.data.items()}
            test = self.original.test and _as_people(self.original.test, "")
            people = self._with_first(replace(self.original, data=sites, test=test), FEWEST_ROWS)
            yield self._train(self.config.changed(person=_PERSON), people)
        while True:
            yield self._train(self.config, self.planted())

    def without_dp(self) -> Trained:
        """The control. It drafts one input of each type from the exact rows, declared or not."""
        dropped = {*names_in(PrivacySettings), "init_from", "partition"}
        settings = {name: v for name, v in self.config.settings().items() if name not in dropped}
        if self._schema is None:
            return self._train(TrainConfig(**settings), self.planted())
        opened = {column.type: Column(name=column.name) for column in self._schema.inputs}
        schema = self._schema.replacing(*opened.values()).model_copy(update={"public": None})
        (path := self._scratch / "schema.toml").write_text(schema.to_toml(), "utf-8")
        rows = self._with_first(self.original, FEWEST_ROWS, only_inputs=True)
        return self._train(TrainConfig(**settings | {"schema": path}), rows)

    def _train(self, config: TrainConfig, rows: Supplied) -> Trained:
        place = Path(mkdtemp(dir=self._scratch))
        settings = config.settings() | {"private_out": config.dp_epsilon and place / "private"}
        train(settings, out=place / "run", data=rows.data, test=rows.test, model=rows.model)
        return Trained(RunFolder(place / "run"), rows)

    def _is_trained_on(self, person: str) -> bool:
        return bool(split_of(self.config).parts(text_hashes([person]), holds_out=True) == TRAINING)

    def _with_first(self, rows: Supplied, count: int, *, only_inputs: bool = False) -> Supplied:
        """The first usable row again, with a secret wherever that would not refuse the file."""
        (site, table), schema = next(iter(rows.data.items())), self._schema
        assert schema is not None
        named = [_PERSON, schema.person, *(c.name for c in schema.inputs if c.type == "category")]
        if not only_inputs:
            is_open = schema.private_draft or not (self.config.schema_file or self.config.init_from)
            roles = [name for name in schema.roles if schema.column(name).type == "category"]
            site_column = name_key(self.config.partition_column or "")
            named += roles if is_open else []
            named += [] if site_column in map(name_key, schema.roles) else [site_column]
        cells = dict.fromkeys(map(name_key, filter(None, named)), self.name)
        cells |= dict.fromkeys(self.extreme_columns(), str(self.number))
        first = _repeated(table, int(are_present(table, schema).argmax()), count, cells)
        return replace(rows, data=rows.data | {site: first})

    def extreme_columns(self) -> list[str]:
        """Numeric inputs in which nobody else comes near the secret number."""
        inputs, tables = self._schema.inputs if self._schema else (), self.original.data.values()
        return [
            name_key(c.name)
            for c in inputs
            if c.type == "number"
            and (c.max or 0) < _ORDINARY
            and not any((t[c.name].readings[0] > _ORDINARY).any() for t in tables if c.name in t)
        ]


def _fresh_name() -> str:
    return f"secret{secrets.token_hex(12)}"


def _repeated(table: Table, row: int, count: int, cells: Mapping[str, str]) -> Table:
    """With `count` copies of a row first, in which `cells` are changed."""
    copied = table.select(np.append(np.full(count, row), np.arange(len(table))))
    columns = dict(copied.columns)
    for key in cells.keys() & columns.keys():
        texts = Cells.from_list([*columns[key].texts.to_pylist(), cells[key]])
        codes = texts.codes[np.append(np.full(count, -1), columns[key].codes[count:])]
        columns[key] = Cells(texts.texts, codes, columns[key].typed)
    return replace(copied, columns=columns)


def _as_people(table: Table, site: str) -> Table:
    people, key = Cells.from_list([f"{site}:{n}" for n in range(len(table))]), name_key(_PERSON)
    return replace(
        table, header=table.header | {key: _PERSON}, columns=table.columns | {key: people}
    )
