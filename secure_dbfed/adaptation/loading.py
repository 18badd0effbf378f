"""From the settings, and any data frames, to the rows of the sources and the targets."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from secure_dbfed.adaptation.domains import Preparation, prepare_domains
from secure_dbfed.config.defaults import image_size
from secure_dbfed.config.reading import column_choices, read_options
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.images.dataset import find_image_column, folder_table
from secure_dbfed.data.partitions import Split
from secure_dbfed.data.reading import read_table
from secure_dbfed.data.schema import Schema
from secure_dbfed.data.site_names import name_sites
from secure_dbfed.errors import InputError, listing

_NEEDED = {
    "source": "adapt needs labelled rows to learn from. Give them with --source; it repeats.",
    "target": "adapt needs the rows to adapt to. Give them with --target-domain; it repeats.",
}


def load_domains(
    config: TrainConfig, source: Any, target: Any, schema: Schema | None, split: Split
) -> tuple[TrainConfig, Dataset]:
    """The rows, and the config with what they settle. A site on its own machine has one side."""
    if site := split.site:
        own = {site: config.data[0]}
        sources, targets = ({}, own) if site in (config.unlabelled_site or ()) else (own, {})
    elif config.data:
        raise InputError("adapt takes its rows from --source and --target-domain, not from --data.")
    else:
        clients = _given("source", config.source or (), source)
        sources, targets = _by_name(clients + _given("target", config.target_domain or (), target))
        config = config.changed(unlabelled_site=list(targets))
    options, scaling = read_options(config, schema, old=split.by_position), config.scaling
    tables = {name: read_table(one, options, name) for name, one in sources.items()}
    column = config.image_column
    if tables and not column:
        first, private = next(iter(tables.values())), config.dp_epsilon is not None
        column = find_image_column(first, config.drop, private=private)
    target_tables = {
        name: folder_table(Path(one), column)
        if column and _is_path(one) and Path(one).is_dir()
        else read_table(one, options, name)
        for name, one in targets.items()
    }
    if column:
        if site:
            raise InputError("Across machines, adapt takes tables and no images.")
        if scaling not in (None, "bounds"):
            raise InputError("--scaling is for a table's numbers, not for images. Leave it out.")
        config = config.changed(image_column=column, image_size=image_size(config))
    choices, private = column_choices(config), config.dp_epsilon is not None
    how = Preparation(choices, scaling, column, image_size(config), split, private)
    dataset = prepare_domains(tables, target_tables, schema, how)
    assert dataset.schema is not None
    return config.changed(scaling=how.scaling_for(dataset.schema)), dataset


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
        raise InputError(f"{listing(twice)} names two sites. Rename one.")
    return [{c.name: c.data for c in clients if c.role == role} for role in _NEEDED]


def _is_path(data: Any) -> bool:
    return isinstance(data, str | Path)
