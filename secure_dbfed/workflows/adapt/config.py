"""The settings of `adapt`: its own, and those that it shares with `train`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from secure_dbfed.config.files import config_text
from secure_dbfed.config.groups import (
    ColumnSettings,
    FilePath,
    ReadingSettings,
    names_in,
)
from secure_dbfed.config.settings import TrainConfig, option, settings_of
from secure_dbfed.data.scalings import Scaling
from secure_dbfed.errors import InputError, suggestion
from secure_dbfed.storage import Document

DEFAULTS = {"rounds": 400, "batch_size": 128, "lr": 1e-3}

_DOMAINS = ("source", "target_domain")
_SHARED = (
    *names_in(ColumnSettings, ReadingSettings),
    *("model", "pretrained", "freeze_backbone", "image_size"),
    *("format_version", "schema", "image_column", *DEFAULTS, "device", "seed"),
)
_PROTECTIONS = ("dp_epsilon", "dp_delta", "encrypt")


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


Paths = Annotated[tuple[FilePath, ...], BeforeValidator(_listed)]
Weight = Annotated[float, Field(ge=0, le=1e6)]


class Adaptation(Document):
    source: Paths = ()
    target_domain: Paths = ()
    scaling: Scaling = "bounds"
    invariance_weight: Weight = 0.6
    specificity_weight: Weight = 0.02
    one_class_weight: Weight = 0.02
    reconstruction_weight: Weight = 0.1
    self_training_weight: Weight = 1.0


@dataclass(frozen=True)
class AdaptConfig:
    own: Adaptation
    shared: TrainConfig

    def settings(self) -> dict[str, Any]:
        shared = {name: value for name, value in self.shared.settings().items() if name in _SHARED}
        return self.own.model_dump(mode="json") | shared

    def to_toml(self) -> str:
        return config_text(self.settings())


def adapt_settings(config: Mapping[str, Any] | str | Path | None) -> dict[str, Any]:
    """The settings that were stated. A file's paths start at its folder."""
    settings = settings_of(config)
    if isinstance(config, str | Path):
        for name in settings.keys() & _DOMAINS:
            if isinstance(paths := _listed(settings[name]), list):
                settings[name] = [Path(config).parent / Path(str(p)).expanduser() for p in paths]
    return settings


def adapt_config(settings: Mapping[str, Any]) -> AdaptConfig:
    stated = {name: value for name, value in settings.items() if value is not None}
    if asked := [option(name) for name in _PROTECTIONS if stated.pop(name, False) is not False]:
        raise InputError(
            f"adapt cannot take {' or '.join(asked)}: clients send feature rows, one for each "
            "record, which are neither private nor summable, so no ε and no encrypted sum could "
            "cover them. Leave that out, or use train, which shares only sums."
        )
    known = [*Adaptation.model_fields, *_SHARED]
    if unknown := [name for name in stated if name not in known]:
        raise InputError(f"{unknown[0]!r} is no setting of adapt. {suggestion(unknown[0], known)}")
    if stated.get("model") not in (None, "mlp", "cnn", "resnet18", "resnet34"):
        raise InputError("--model must be mlp or, for images, cnn, resnet18 or resnet34.")
    try:
        own = Adaptation(**{name: v for name, v in stated.items() if name not in _SHARED})
    except ValidationError as error:
        fault = error.errors()[0]
        demand = fault["msg"].removeprefix("Input ")
        name = option(str(fault["loc"][0]))
        raise InputError(f"{name} {demand}, not {fault['input']!r}.") from None
    shared = {name: value for name, value in stated.items() if name in _SHARED}
    return AdaptConfig(own, TrainConfig(**DEFAULTS | shared))
