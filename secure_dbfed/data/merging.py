"""One schema from the drafts of sites on different machines. Every party works out the same."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations
from typing import Any

from secure_dbfed.data import roles
from secure_dbfed.data.examples import Notices
from secure_dbfed.data.schema import MISSING_MARKERS, MOST_CATEGORIES, Column, PrivateDraft, Schema
from secure_dbfed.data.spelling import code_key, name_key, sort_key, value_key
from secure_dbfed.errors import InputError, listing
from secure_dbfed.notices import Code

_KINDS = {"number": "numbers", "date": "dates", "category": "categories"}


def merged(drafts: Mapping[str, Schema], given: Schema | None, notices: Notices) -> Schema:
    """`drafts` are by site, and each completes the `given` schema."""
    (first_site, first), *others = drafts.items()
    for site, draft in others:
        if _outline(draft) != _outline(first):
            raise InputError(
                f"The sites {first_site!r} and {site!r} drafted different columns, or differ in "
                "--person. Give every site's file the same columns, and the same --person."
            )
    by_name = {site: {name_key(c.name): c for c in one.columns} for site, one in drafts.items()}
    columns = []
    for name in first.names:
        own = {site: found[name_key(name)] for site, found in by_name.items()}
        if name_key(name) == name_key(first.person or ""):  # no other site says what names nobody
            columns.append(Column(name=name, type="ignore", reason="names people"))
        else:
            columns.append(_column(name, own, first, notices))
    if left_out := [f"{c.name!r} ({c.reason})" for c in columns if _is_left_out(c, first, given)]:
        notices.add(
            Code.COLUMNS_LEFT_OUT,
            f"Columns left out: {', '.join(left_out)}. To use one, give it a type in the schema, "
            "with its categories or its min and max.",
        )
    schema = Schema(
        public=None if first.private_draft else False,
        private_draft=_cost([one.private_draft for one in drafts.values() if one.private_draft]),
        missing=given.missing if given else MISSING_MARKERS,
        columns=tuple(columns),
        **first.model_dump(include={"target", "sensitive", "person", "positive_label"}),
    )
    roles.group_names(schema)
    return roles.with_positive_label(schema)


def _outline(draft: Schema) -> object:
    names = [name_key(name) for name in (*draft.roles, draft.person or "")]
    return names, set(map(name_key, draft.names)), draft.private_draft is None


def _is_left_out(column: Column, schema: Schema, given: Schema | None) -> bool:
    stated = [c.name for c in given.columns if c.type == "ignore"] if given else []
    return column.type == "ignore" and column.name not in (schema.person, *stated)


def _cost(costs: list[PrivateDraft]) -> PrivateDraft | None:
    """That of the site which spent most. The id covers every site's, so none can choose it."""
    if not costs:
        return None
    return PrivateDraft(
        unit=costs[0].unit,
        noise_multiplier=min(one.noise_multiplier for one in costs),
        threshold_delta=max(one.threshold_delta for one in costs),
        id=hashlib.sha256(ascii([one.id for one in costs]).encode()).hexdigest()[:16],
        epsilon=max(one.epsilon or 0 for one in costs),
        delta=max(one.delta or 0 for one in costs),
    )


def _column(name: str, drafts: Mapping[str, Column], schema: Schema, notices: Notices) -> Column:
    """A site at which nothing of the column showed has no say."""
    found = {site: c for site, c in drafts.items() if c.type != "ignore" and (c.complete or c.cuts)}
    if not found and name in schema.roles:
        raise _too_few(name, ())
    if not found:
        reasons = Counter(column.reason or "no site could draft it" for column in drafts.values())
        return Column(name=name, type="ignore", reason=reasons.most_common(1)[0][0])
    by_kind = defaultdict(list)
    orders = {column.day_first for column in found.values()} - {None}
    for site, column in found.items():
        kind = _KINDS[column.type or "number"]
        if column.day_first is not None and len(orders) > 1:
            kind += f" with the {'day' if column.day_first else 'month'} first"
        by_kind[kind].append(site)
    if len(by_kind) > 1:
        told = " and ".join(f"{kind} at {listing(sites)}" for kind, sites in by_kind.items())
        notices.add(
            Code.SITES_DISAGREE,
            f"The column {name!r} holds {told}, so it is left out. Export it alike at every site, "
            "and then give it a type in the schema.",
        )
        return Column(name=name, type="ignore", reason="the sites disagree on its type")
    columns = list(found.values())
    facts: dict[str, Any] = {"name": name, "missing": _union(c.missing for c in columns)}
    if columns[0].type == "category":
        facts |= _categories(name, found, schema, notices)
    elif all(column.complete for column in columns):
        facts |= {
            "min": min(c.min for c in columns if c.min is not None),
            "max": max(c.max for c in columns if c.max is not None),
            "integer": all(column.integer for column in columns),
            # Where sites differ in the unit, it also keeps the smaller numbers apart.
            "scale": "log" if any(column.scale == "log" for column in columns) else "linear",
            "day_first": next(iter(orders), None),
        }
    return columns[0].model_copy(update=facts)


def _categories(
    name: str, found: Mapping[str, Column], schema: Schema, notices: Notices
) -> dict[str, Any]:
    key_of = value_key if name in schema.roles else code_key
    listed = {site: column.categories or () for site, column in found.items()}
    keys = {site: set(map(value_key, values)) for site, values in listed.items() if len(values) > 1}
    if apart := [pair for pair in combinations(keys, 2) if keys[pair[0]].isdisjoint(keys[pair[1]])]:
        each = (f"{site!r} has {listing(listed[site])}" for site in apart[0])
        told = f"The sites disagree on how to spell {name!r}: {' where '.join(each)}."
        remedy = "Spell them alike, or give the column a line such as merge = { F = ['female'] }"
        if name == schema.target:
            raise InputError(f"{told} {remedy} in a --schema.")
        notices.add(Code.SITES_DISAGREE, f"{told} They count as different categories. {remedy}.")
    values = _union(listed.values(), key_of)
    if len(set(listed.values())) > 1:  # otherwise their order may be a declared one
        sites = Counter(key_of(value) for own in listed.values() for value in own)
        common = sorted(values, key=lambda value: -sites[key_of(value)])[:MOST_CATEGORIES]
        values = tuple(sorted(common, key=sort_key))
    if name in schema.roles and len(values) < 1 + (name == schema.target):
        raise _too_few(name, values)
    return {"categories": values, "pooled": any(column.pooled for column in found.values())}


def _union(
    lists: Iterable[Iterable[str]], key_of: Callable[[str], str] = value_key
) -> tuple[str, ...]:
    spellings: dict[str, str] = {}
    for value in (value for values in lists for value in values):
        spellings.setdefault(key_of(value), value)
    return tuple(spellings.values())


def _too_few(name: str, found: tuple[str, ...]) -> InputError:
    seen = f"only {found[0]!r}" if found else "no value"
    return InputError(
        f"In the column {name!r}, {seen} is common enough to show at any site. List its values as "
        "categories in a schema for `serve --describe --schema`, or name a class with "
        "--positive-label."
    )
