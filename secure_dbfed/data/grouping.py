"""Groups by any columns of a table, whatever those were to the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from secure_dbfed.data import roles
from secure_dbfed.data.numbers import number_like
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.spelling import name_key, value_key
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError, listing


@dataclass(frozen=True)
class Grouping:
    sensitive: Sequence[str] = ()  # by default, those of training
    bins: Mapping[str, Sequence[float]] = field(default_factory=dict)

    def differs_from(self, trained: Schema) -> bool:
        """Whether these are other groups than those that the model was trained with."""
        own = {name_key(name): trained.column(name).cuts for name in trained.sensitive}
        if self.sensitive and set(map(name_key, self.sensitive)) != own.keys():
            return True
        return any(own.get(name_key(name)) != tuple(cuts) for name, cuts in self.bins.items())

    def schema(self, table: Table, trained: Schema) -> Schema:
        """One of the target and these groups alone."""
        assert trained.target is not None
        names = {name_key(name): name for name in self.sensitive or trained.sensitive}
        cuts = {name_key(name): tuple(cuts) for name, cuts in self.bins.items()}
        if name_key(trained.target) in names:
            raise InputError(f"{trained.target!r} is the target. Choose another --sensitive.")
        if stray := [name for name in self.bins if name_key(name) not in names]:
            raise InputError(
                f"--bins cuts a sensitive column, and {listing(stray)} is none. "
                "Name it with --sensitive too."
            )
        columns = [_column(table, trained, name, cuts.get(key)) for key, name in names.items()]
        changed = {
            "columns": (trained.column(trained.target), *columns),
            "sensitive": tuple(column.name for column in columns),
        }
        return roles.with_groups_of(table, trained.model_copy(update=changed))


def _column(table: Table, trained: Schema, name: str, cuts: tuple[float, ...] | None) -> Column:
    cells, key = table[name], name_key(name)
    known = next((c for c in trained.columns if name_key(c.name) == key), None)
    known = known or Column(name=table.header[key])
    if cuts:
        return Column(name=known.name, type="number", cuts=cuts, missing=known.missing)
    if known.name in trained.sensitive:
        return known
    missing = trained.missing_keys(known)
    present = cells.key_counts(missing)
    numbers = zip(number_like(cells), cells.value_keys(), strict=True)
    is_numeric = known.type != "category" and all(like or own in missing for like, own in numbers)
    if is_numeric and len(present) > roles.MOST_NUMERIC_LEVELS:
        raise roles.continuous(known.name)
    # The other values are added as groups that training never saw.
    listed = tuple(text for text in known.categories or () if value_key(text) in present)
    stated = known.model_dump(include={"name", "missing", "merge"})
    return Column(**stated, type="category", categories=listed)
