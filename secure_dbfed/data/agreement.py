"""Whether the sites' files mean the same thing, checked before any training."""

from collections import Counter
from collections.abc import Sequence

from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.data.table import Table
from secure_dbfed.errors import InputError, listing

_COMMON_SHARE = 0.1


def require_columns(tables: Sequence[Table], names: Sequence[str]) -> None:
    for table in tables:
        if lacking := [name for name in names if name not in table]:
            holder = next((other.name for other in tables if lacking[0] in other), "the schema")
            raise InputError(
                f"The columns disagree: {table.name} lacks {listing(lacking)}, which {holder} has. "
                f"It has {listing(table.header.values(), 20)}. Rename them, or use --drop."
            )


def spelling_conflict(tables: Sequence[Table], schema: Schema, column: Column) -> str | None:
    """Describe a site that has a common value of its own and lacks one common everywhere else."""
    if len(tables) < 2:
        return None
    missing = schema.missing_keys(column)
    counts: list[Counter[str]] = []
    for cells in (table[column.name] for table in tables):
        counts.append(Counter())
        for key, count in zip(cells.value_keys(), cells.counts.tolist(), strict=True):
            if key not in missing:
                counts[-1][key] += count
    if all(len(site) <= 1 for site in counts):  # each site serves one group
        return None

    def common(site: Counter[str]) -> set[str]:
        return {key for key, count in site.items() if count >= _COMMON_SHARE * site.total()}

    for place, (table, site) in enumerate(zip(tables, counts, strict=True)):
        for other_table, other in zip(tables[:place], counts, strict=False):
            own, theirs = common(site) - other.keys(), common(other) - site.keys()
            # A rare class may be under a tenth, but two sites with two values each must match.
            if not (own and theirs) and len(site) == len(other) == 2:
                own, theirs = site.keys() - other.keys(), other.keys() - site.keys()
            if own and theirs:
                return (
                    f"The sites disagree on how to spell {column.name!r}: {table.name} has "
                    f"{listing(sorted(own))} where {other_table.name} has {listing(sorted(theirs))}."
                )
    return None
