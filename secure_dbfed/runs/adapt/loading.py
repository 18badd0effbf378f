"""From the settings, and any data frames, to the domains' rows and the model's description."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from secure_dbfed.data import roles
from secure_dbfed.data.domains import Domains, Preparation, prepare_domains
from secure_dbfed.data.images.dataset import find_image_column, folder_table
from secure_dbfed.data.reading import read_table
from secure_dbfed.data.schema import Schema
from secure_dbfed.errors import InputError, listing
from secure_dbfed.models.classifier import AdaptationSpec, ImageSpec, ModelSpec, encoding_digest
from secure_dbfed.runs.adapt.config import AdaptConfig
from secure_dbfed.runs.defaults import image_size, network_name, with_weights_named
from secure_dbfed.runs.sources import column_choices, name_sites, read_options

_NEEDED = {
    "source": "adapt needs labelled rows to learn from. Give them with --source; it repeats.",
    "target": "adapt needs the rows to adapt to. Give them with --target-domain; it repeats.",
}


def load_domains(config: AdaptConfig, source: Any, target: Any) -> tuple[AdaptConfig, Domains]:
    """The rows, and the config with what they settle."""
    sources, targets = _named(
        _given("source", config.own.source, source),
        _given("target", config.own.target_domain, target),
    )
    shared = config.shared
    given = Schema.read(shared.schema_file) if shared.schema_file else None
    options = read_options(shared, given)
    source_tables = {name: read_table(one, options, name) for name, one in sources.items()}
    first = next(iter(source_tables.values()))
    column = shared.image_column or find_image_column(first, shared.drop)
    target_tables = {
        name: folder_table(Path(one), column)
        if column and isinstance(one, str | Path) and Path(one).is_dir()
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


def _given(role: str, paths: tuple[Path, ...], data: Any) -> dict[str, Any]:
    if paths and data is not None:
        raise InputError(f"The {role} is given twice. Leave it out of the config or of the call.")
    data = paths if data is None else data
    if isinstance(data, dict):
        named = {str(name): one for name, one in data.items()}
    elif isinstance(data, list | tuple):
        named = {f"{role}-{i}": one for i, one in enumerate(data)}
    else:
        named = {f"{role}-0": data}
    if not named:
        raise InputError(_NEEDED[role])
    return named


def _named(
    sources: dict[str, Any], targets: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A file names its client, unless the caller gave a name."""
    if twice := sources.keys() & targets.keys():
        raise InputError(f"{listing(twice)} names a source and a target. Rename one.")
    everything = sources | targets
    files = {n: Path(one) for n, one in everything.items() if isinstance(one, str | Path)}
    if len({path.resolve() for path in files.values()}) < len(files):
        raise InputError(
            "One file is given twice, and a domain cannot be told from itself. Give each "
            "--source and --target-domain once."
        )
    numbered = [n for n in files if n.rstrip("0123456789") in ("source-", "target-")]
    stems = name_sites([files[name] for name in numbered]) if numbered else {}
    names = dict(zip(numbered, stems, strict=True)) if not stems.keys() & everything else {}
    return (
        {names.get(name, name): one for name, one in sources.items()},
        {names.get(name, name): one for name, one in targets.items()},
    )
