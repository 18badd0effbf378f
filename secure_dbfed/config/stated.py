"""The settings that a user has stated, and those of them that each command takes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from secure_dbfed import registry
from secure_dbfed.config import groups
from secure_dbfed.config.files import require_whole
from secure_dbfed.config.settings import TrainConfig, with_test_counts
from secure_dbfed.errors import InputError
from secure_dbfed.storage import in_current_form, read_mapping

DESCRIBE_SETTINGS = frozenset(
    groups.names_in(groups.ColumnSettings, groups.PersonSettings, groups.ReadingSettings)
) | {
    *("data", "schema", "clients", "partition", "seed", "dp_epsilon", "dp_delta", "encrypt"),
    *("budget", "lifetime_epsilon", "private_out", "site_checks"),
}
VALIDATE_SETTINGS = frozenset(groups.names_in(groups.PersonSettings, groups.ReadingSettings)) | {
    *("data", "test", "dp_epsilon", "dp_delta", "encrypt", "noise", "colluding_sites"),
    *("budget", "lifetime_epsilon", "private_out"),
}
_DESCRIBED_DELTA = 1e-6
ConfigLike = TrainConfig | Mapping[str, Any] | str | Path | None


def settings_of(config: ConfigLike) -> dict[str, Any]:
    """The settings that were stated, from a config, a mapping or a TOML file."""
    if isinstance(config, TrainConfig):
        unwritten = {"private_out": config.private_out} if config.private_out else {}
        return config.model_dump(by_alias=True, exclude_unset=True) | unwritten
    remedy = "A config is a TOML file like a run's config.toml."
    if not isinstance(config, str | Path):
        return with_test_counts(in_current_form(config or {}, TrainConfig, "The config", remedy))
    path = Path(config)
    require_whole(path)
    stated = in_current_form(read_mapping(path, remedy), TrainConfig, str(path), remedy)
    settings = {name.replace("-", "_"): value for name, value in stated.items()}
    # Paths are relative to the file.
    lists = {"data", "source", "target_domain"}
    for name in settings.keys() & {*lists, "test", "schema", "budget", "init_from", "private_out"}:
        paths = groups.several(settings[name])
        if isinstance(paths, list | tuple):
            beside = [path.parent / Path(str(one)).expanduser() for one in paths]
            settings[name] = beside if name in lists or len(beside) != 1 else beside[0]
    if isinstance(weights := settings.get("pretrained"), str) and (path.parent / weights).exists():
        settings["pretrained"] = path.parent / weights
    return with_test_counts(settings)


def adapt_settings(config: ConfigLike) -> dict[str, Any]:
    """Likewise for `adapt`, to which a setting of None is one that was not stated."""
    settings = {name: value for name, value in settings_of(config).items() if value is not None}
    if settings.setdefault("method", registry.ADAPT) != registry.ADAPT:
        raise InputError("'method' is no setting of adapt. Leave it out, or use train.")
    return settings


def description_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that `describe` reads, so that one config serves it and the training after it."""
    kept = {name: value for name, value in settings.items() if name in DESCRIBE_SETTINGS}
    # Sites draft before they know each other's sizes, so δ cannot follow from those.
    delta = {"dp_delta": kept.get("dp_delta") or _DESCRIBED_DELTA} if kept.get("dp_epsilon") else {}
    return kept | delta | {"job": "describe", "fine_inputs": False}


def validation_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Likewise for the validation of an existing model."""
    kept = {name: value for name, value in settings.items() if name in VALIDATE_SETTINGS}
    return kept | {"job": "validate", "fine_inputs": False, "site_checks": False}
