"""What the parties must agree on: the settings that a coordinator may choose, and the schema."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from secure_dbfed.config.groups import (
    SHARED_GROUPS,
    AdaptationSettings,
    ColumnSettings,
    HoldOutSettings,
    PersonSettings,
    TaskSettings,
    names_in,
)
from secure_dbfed.config.reading import column_choices
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.schema import Column, Schema, require_stated
from secure_dbfed.data.spelling import name_key, value_key
from secure_dbfed.deploy.messages import Header, Offer
from secure_dbfed.errors import InputError, listing
from secure_dbfed.registry import ADAPT, title_of

SHARED = frozenset(names_in(*SHARED_GROUPS, AdaptationSettings, TaskSettings, HoldOutSettings))
_COLUMN_CHOICES = set(names_in(ColumnSettings, PersonSettings))


def shared_settings(config: TrainConfig) -> dict[str, Any]:
    settings = {name: value for name, value in config.settings().items() if name in SHARED}
    return settings | {"pretrained": bool(config.pretrained)}


def fewest_sites(offer: Offer) -> int:
    """How many sites the coordinator needs to go on. Each site checks that for itself."""
    if offer.settings.get("method") == ADAPT:
        return len(offer.sites)
    deciding = "encrypt", "fewest_sites", "job", "test_site"
    stated = {name: offer.settings[name] for name in deciding if name in offer.settings}
    return TrainConfig(**stated).fewest_among(len(offer.sites))


def describe(offer: Offer) -> str:
    config = TrainConfig(**offer.settings)
    terms = [
        f"{config.job} without training" if config.job else title_of(config.method),
        f"ε = {config.dp_epsilon:g}" if config.dp_epsilon else "no differential privacy",
        "encrypted" if config.encrypt else "not encrypted",
        *[f"shared noise against {config.colluding_sites or 1} colluding"] * config.shares_noise,
        *[f"tested on {config.test_site} alone"] * bool(config.test_site),
        *[f"tested after {config.test_after}"] * bool(config.test_after),
        *(f"accepting the failed check {name}" for name in config.accept or ()),
        *(f"{name} without labels" for name in config.unlabelled_site or ()),
        *(
            f"{one.name} {'of' if one.is_floor else 'within'} {one.bound:g}"
            for one in config.targets[:1]
        ),
    ]
    return f"Run {offer.run} of {', '.join(offer.sites)}: {', '.join(terms)}."


def sites_own(config: TrainConfig) -> list[str]:
    """The settings of a config that a coordinator cannot pass on."""
    usual, known = TrainConfig().settings(), SHARED | _COLUMN_CHOICES | {"schema"}
    return [n for n, value in config.settings().items() if n not in known and value != usual.get(n)]


def read_agreed_schema(path: Path) -> Schema:
    """Each site would fill a gap from its own rows, and so build another model."""
    schema = Schema.read(path)
    remedy = "Agree on one with `serve --describe`, which sites join without --schema."
    require_stated(schema, path, open_columns(schema), "sites must agree on all of them", remedy)
    return schema


def open_columns(schema: Schema) -> list[str]:
    roles = [schema.column(name) for name in schema.roles]

    def is_open(column: Column) -> bool:
        if column in roles and column.type == "number" and not (column.cuts or schema.public):
            return True  # its classes would be read from the rows
        if name_key(column.name) == name_key(schema.person or ""):
            return False
        return not column.complete and not (column in roles and column.cuts)

    return [column.name for column in schema.columns if is_open(column)]


def require_same_columns(headers: Mapping[str, Header], offer: Offer) -> None:
    """Before any site has paid for a draft. A site may lack the groups, if another has them."""
    assert offer.choices is not None
    choices, stated = offer.choices, offer.agreed_schema
    if len({name_key(header.person or "") for header in headers.values()}) > 1:
        raise InputError("The sites differ in --person. All must name the same column, or none.")
    names = [name for header in headers.values() for name in header.columns]
    if stated:
        names = [column.name for column in stated.columns if column.type != "ignore"]
    own = {site: set(map(name_key, header.columns)) for site, header in headers.items()}
    passed = {*map(name_key, choices.drop), *(name_key(h.person or "") for h in headers.values())}
    wanted = {name_key(name): name for name in (*names, choices.target, *choices.sensitive) if name}
    groups, held = set(map(name_key, choices.sensitive)), set().union(*own.values())
    lacking = {
        site: [wanted[key] for key in wanted if key not in keys | passed | (groups & held)]
        for site, keys in own.items()
    }
    if told := [f"{site!r} lacks {listing(found)}" for site, found in lacking.items() if found]:
        raise InputError(
            f"The sites' columns disagree: {'; '.join(told)}. Rename them at the sites, or leave "
            "them out with --drop. Nothing has been spent."
        )


def require_choices_in_schema(config: TrainConfig, schema: Schema) -> None:
    """A config may repeat what the schema says of the columns, as a run's own config does."""

    def keys(*names: str | None) -> list[str]:
        return [name_key(name) for name in names if name]

    ignored = keys(*(column.name for column in schema.columns if column.type == "ignore"))
    listed = keys(*schema.names)
    same = {
        "target": keys(config.target) in ([], keys(schema.target)),
        "person": keys(column_choices(config).person) in ([], keys(schema.person)),
        "sensitive": keys(*config.sensitive) in ([], keys(*schema.sensitive)),
        "positive_label": value_key(config.positive_label or "")
        in ("", value_key(schema.positive_label or "")),
        "drop": all(key in ignored or key not in listed for key in keys(*config.drop)),
        "bins": all(schema.column(name).cuts == cuts for name, cuts in config.bins.items()),
    }
    if differing := [name for name, agrees in same.items() if not agrees]:
        raise InputError(
            f"The config and the schema differ in {listing(differing)}. Across machines the schema "
            "decides about columns: change it, and give every site the new copy."
        )


def differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    return [name for name in {**one, **other} if one.get(name) != other.get(name)]


def schema_differences(one: Schema | None, other: Schema | None) -> list[str]:
    if not (one and other):
        return ["the columns"] * (one != other)

    def facts(schema: Schema) -> dict[str, Any]:
        words = {"reason", "unit", "meanings"}
        columns = {f"column {c.name}": c.model_dump(exclude=words) for c in schema.columns}
        # An offer that an earlier release stored says false where the file says nothing.
        head = schema.model_dump(exclude={"columns", "format_version"})
        return head | {"public": bool(schema.public)} | columns

    found = differences(facts(one), facts(other))
    return found or ([] if one.names == other.names else ["the order of the columns"])


def changes_of_plan(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Among shared settings. A run may go on with more of its failed checks accepted."""
    return [name for name in differences(before, now) if name != "accept"]
