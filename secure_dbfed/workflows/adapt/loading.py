"""From the settings, and any data frames, to the domains' rows and the model's description."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from secure_dbfed.config.defaults import image_size, network_name, with_weights_named
from secure_dbfed.config.reading import column_choices, read_options
from secure_dbfed.data import roles
from secure_dbfed.data.domains import Domains, Preparation, prepare_domains
from secure_dbfed.data.images.dataset import find_image_column, folder_table
from secure_dbfed.data.reading import read_table
from secure_dbfed.data.schema import Schema
from secure_dbfed.errors import InputError, listing
from secure_dbfed.models.classifier import AdaptationSpec, ImageSpec, ModelSpec, encoding_digest
from secure_dbfed.workflows.adapt.config import AdaptConfig
from secure_dbfed.workflows.sources import name_sites

_NEEDED = {
    "source": "adapt needs labelled rows to learn from. Give them with --source; it repeats.",
    "target": "adapt needs the rows to adapt to. Give them with --target-domain; it repeats.",
}


def load_domains(config: AdaptConfig, source: Any, target: Any) -> tuple[AdaptConfig, Domains]:
    """The rows, and the config with what they settle."""
    clients = _given("source", config.own.source, source)
    sources, targets = _by_name(clients + _given("target", config.own.target_domain, target))
    shared = config.shared
    given = Schema.read(shared.schema_file) if shared.schema_file else None
    options = read_options(shared, given)
    source_tables = {name: read_table(one, options, name) for name, one in sources.items()}
    first = next(iter(source_tables.values()))
    column = shared.image_column or find_image_column(first, shared.drop)
    target_tables = {
        name: folder_table(Path(one), column)
        if column and _is_path(one) and Path(one).is_dir()
        else read_table(one, options, name)
        for name, one in targets.items()
    }
    if column:
        if config.own.scaling != "bounds":
            raise InputError("--scaling is for a table's numbers, not for images. Leave it out.")
        shared = shared.changed(image_column=column, image_size=image_size(shared))
    shared = with_weights_named(shared.changed(model=network_name(shared, images=bool(column))))
    how = Preparation(
        column_choices(shared), config.own.scaling, column, image_size(shared), shared.seed
    )
    return replace(config, shared=shared), prepare_domains(source_tables, target_tables, given, how)


def spec_of(config: AdaptConfig, domains: Domains) -> ModelSpec:
    shared, schema, shape = config.shared, domains.schema, domains.members[0].rows.inputs.shape
    classes = roles.class_names(schema)
    assert shared.model is not None
    return ModelSpec(
        network=shared.model,
        input_shape=shape,
        classes=tuple(classes),
        groups=tuple(roles.group_names(schema)),
        positive=roles.positive_class(classes, schema.positive_label),
        slices=1,
        slice_rule=shared.slice_rule,
        encoding_digest=encoding_digest(schema),
        images=ImageSpec(column=shared.image_column, size=shape[-1])
        if shared.image_column
        else None,
        # Running statistics would be one domain's or another's, depending on who trained last.
        norm="locked" if shared.pretrained else "group",
        frozen_backbone=shared.freeze_backbone,
        adaptation=AdaptationSpec(
            scaling=config.own.scaling, domains=tuple(one.name for one in domains.members)
        ),
    )


class _Client(NamedTuple):
    role: str
    name: str
    data: Any
    named_by_file: bool


def _given(role: str, paths: tuple[Path, ...], data: Any) -> list[_Client]:
    if paths and data is not None:
        raise InputError(f"The {role} is given twice. Leave it out of the config or of the call.")
    data = paths if data is None else data
    if isinstance(data, Mapping):
        clients = [_Client(role, str(name), one, False) for name, one in data.items()]
    else:
        several = enumerate(data if isinstance(data, list | tuple) else [data])
        clients = [_Client(role, f"{role}-{i}", one, _is_path(one)) for i, one in several]
    if not clients:
        raise InputError(_NEEDED[role])
    return clients


def _by_name(clients: list[_Client]) -> list[dict[str, Any]]:
    """The sources' data, and the targets'. A file names its client, unless the caller did."""
    files = [Path(client.data).resolve() for client in clients if _is_path(client.data)]
    if len(set(files)) < len(files):
        raise InputError(
            "One file is given twice, and a domain cannot be told from itself. Give each "
            "--source and --target-domain once."
        )
    unnamed = [client.data for client in clients if client.named_by_file]
    stems = iter(name_sites(unnamed) if unnamed else ())
    clients = [c._replace(name=next(stems)) if c.named_by_file else c for c in clients]
    if twice := [name for name, n in Counter(c.name for c in clients).items() if n > 1]:
        raise InputError(f"{listing(twice)} names two clients. Rename one.")
    return [{c.name: c.data for c in clients if c.role == role} for role in _NEEDED]


def _is_path(data: Any) -> bool:
    return isinstance(data, str | Path)
