"""The settings of a run. Each field is the `train` option of the same name."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from secure_dbfed.errors import InputError
from secure_dbfed.fairness.criteria import DEFAULT_GAP, Criterion, Target
from secure_dbfed.storage import Document, explain, read_mapping, require_known_version

LEAST_EPSILON, MOST_EPSILON = 0.01, 100.0


def _several(value: Any) -> Any:
    return (value,) if isinstance(value, str | Path | int | float) else value


def _path_as_text(value: Any) -> Any:
    return str(_absolute(value)) if isinstance(value, Path) else value


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()


FilePath = Annotated[Path, AfterValidator(_absolute)]
Names = Annotated[tuple[str, ...], BeforeValidator(_several)]
Cuts = Annotated[tuple[float, ...], BeforeValidator(_several), Field(min_length=1)]


class TrainConfig(Document):
    """Settings left at None are chosen from the size of the data. A bad one raises InputError."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    format_version: int = 1

    dataset: Literal["adult", "digits", "celeba", "fairface", "utkface"] | None = None
    data: Annotated[tuple[FilePath, ...], BeforeValidator(_several)] = ()
    test: FilePath | None = None
    schema_file: FilePath | None = Field(None, alias="schema")
    target: str | None = None
    sensitive: Names = ()
    drop: Names = ()
    bins: dict[str, Cuts] = Field(default_factory=dict)
    positive_label: str | None = None
    columns: Names = ()
    missing: Names = ()
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    sheet: str | None = None
    image_column: str | None = None
    image_size: int | None = Field(None, ge=8, le=512)
    all_races: bool = False

    method: Literal["dbfed", "fedavg", "fairfed", "local"] = "dbfed"
    model: Literal["mlp", "linear", "cnn", "resnet18", "resnet34", "custom"] | None = None
    pretrained: Annotated[bool | str, BeforeValidator(_path_as_text)] = False
    freeze_backbone: bool = False
    preset: Literal["paper"] | None = None
    slice_rule: Literal["mean-probability", "summed-logits"] = "mean-probability"
    fairfed_beta: float = Field(1.0, ge=0, le=100)
    reweigh: bool = True
    clients: int | None = Field(None, ge=1)
    partition: str = "iid"

    fair: Criterion | None = None
    max_gap: float | None = Field(None, ge=0, lt=1)
    fair_also: Names = ()
    known_group: bool = False
    min_group_size: int | None = Field(None, ge=0)
    select_share: float | None = Field(None, gt=0, lt=1)

    rounds: int | None = Field(None, ge=1, le=10_000)
    local_epochs: int | None = Field(None, ge=1, le=1000)
    batch_size: int | None = Field(None, ge=1)
    lr: float | None = Field(None, gt=0)
    lr_schedule: Literal["linear", "constant"] | None = None
    optimizer: Literal["adam", "sgd"] = "adam"
    weight_decay: float | None = Field(None, ge=0)

    dp_epsilon: float | None = None
    dp_delta: float | None = Field(None, gt=0, lt=1)
    dp_clip_norm: float | None = Field(None, ge=1e-3, le=1e6)
    dp_engine: Literal["auto", "opacus"] = "auto"
    noise_test_counts: bool | None = None
    micro_batch_size: int | None = Field(None, ge=1)

    encrypt: bool = False
    key: FilePath | None = None
    fewest_sites: int | None = Field(None, ge=2)

    device: Literal["auto", "cpu", "cuda"] = "auto"
    seed: int = Field(0, ge=0, lt=2**63)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError(_as_option(error)) from None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.dp_epsilon is None:
            if self.dp_delta is not None or self.dp_clip_norm is not None:
                raise ValueError("--dp-delta and --dp-clip-norm need --dp-epsilon. Add it.")
            if self.noise_test_counts:
                raise ValueError("--noise-test-counts needs --dp-epsilon. Add it.")
        elif not LEAST_EPSILON <= self.dp_epsilon <= MOST_EPSILON:
            raise ValueError(
                f"--dp-epsilon must be positive, from {LEAST_EPSILON} to {MOST_EPSILON:g}, not "
                f"{self.dp_epsilon:g}. Try 8 or 1, or leave it out to train without privacy."
            )
        if self.partition != "iid" and not self.partition_column and self.alpha is None:
            raise ValueError(
                f"--partition {self.partition} is not understood. Use iid, column:NAME, or "
                "dirichlet:ALPHA with a positive ALPHA such as 0.5."
            )
        if self.freeze_backbone and not self.pretrained:
            raise ValueError("--freeze-backbone would keep random weights. Add --pretrained.")
        if self.pretrained and self.model not in {None, "resnet18", "resnet34"}:
            raise ValueError("--pretrained needs --model resnet18 or resnet34.")
        if self.all_races and self.dataset != "utkface":
            raise ValueError("--all-races belongs to --dataset utkface. Leave it out.")
        if not self.encrypt and (self.key or self.fewest_sites):
            raise ValueError("--key and --fewest-sites need --encrypt. Add it.")
        if self.encrypt and self.method == "local":
            raise ValueError("--method local sends nothing to encrypt. Leave out --encrypt.")
        if self.noise_test_counts and self.method == "local":
            raise ValueError("--method local sends no counts. Leave out --noise-test-counts.")
        if not self.fair and (self.max_gap is not None or self.fair_also or self.known_group):
            raise ValueError(
                "--max-gap, --fair-also and --known-group need a criterion. Add one, such as "
                "--fair demographic-parity."
            )
        if not self.fair and self.select_share is not None:
            raise ValueError("--select-share needs a criterion, such as --fair demographic-parity.")
        if self.targets and self.method == "local":
            raise ValueError("--fair needs sums over all clients. Choose another --method.")
        for name, cuts in self.bins.items():
            if list(cuts) != sorted(set(cuts)):
                raise ValueError(f"--bins for {name!r} must rise, as in {name}=30,50.")
        return self

    @property
    def target_gap(self) -> float:
        return DEFAULT_GAP if self.max_gap is None else self.max_gap

    @property
    def targets(self) -> list[Target]:
        """The fairness target of the model, and then the others that the run prepares."""
        first = [Target(self.fair, self.target_gap)] if self.fair else []
        return list(dict.fromkeys([*first, *map(Target.parse, self.fair_also)]))

    @property
    def alpha(self) -> float | None:
        kind, _, text = self.partition.partition(":")
        try:
            return float(text) if kind == "dirichlet" and 0 < float(text) < math.inf else None
        except ValueError:
            return None

    @property
    def partition_column(self) -> str | None:
        kind, _, name = self.partition.partition(":")
        return name if kind == "column" and name else None

    def settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def changed(self, **settings: Any) -> "TrainConfig":
        return TrainConfig(**self.settings() | settings)

    def to_toml(self) -> str:
        return tomli_w.dumps({k: v for k, v in self.settings().items() if v not in ([], {})})


ConfigLike = TrainConfig | Mapping[str, Any] | str | Path | None


def settings_of(config: ConfigLike) -> dict[str, Any]:
    """The settings that were stated, from a config, a mapping or a TOML file."""
    if isinstance(config, TrainConfig):
        return config.model_dump(by_alias=True, exclude_unset=True)
    if not isinstance(config, str | Path):
        return dict(config or {})
    path = Path(config)
    stated = read_mapping(path, "A config is a TOML file like a run's config.toml.")
    require_known_version(stated, TrainConfig.model_fields["format_version"].default, str(path))
    settings = {name.replace("-", "_"): value for name, value in stated.items()}
    for name in settings.keys() & {
        "data",
        "test",
        "schema",
        "key",
    }:  # they are relative to the file
        paths = _several(settings[name])
        if isinstance(paths, list | tuple):
            beside = [path.parent / Path(str(one)).expanduser() for one in paths]
            settings[name] = beside if name == "data" or len(beside) != 1 else beside[0]
    if isinstance(weights := settings.get("pretrained"), str) and (path.parent / weights).is_file():
        settings["pretrained"] = path.parent / weights
    return settings


def option(field: str) -> str:
    return "--" + field.replace("_", "-")


def _as_option(error: ValidationError) -> str:
    fault = error.errors()[0]
    if fault["type"] in {"extra_forbidden", "value_error"}:
        return explain(error, TrainConfig)
    name = str(fault["loc"][0])
    hint = {"dp_epsilon": " Try 8 or 1.", "dp_delta": " It lies between 0 and 1: try 1e-5."}
    demand = fault["msg"].removeprefix("Input ")
    return f"{option(name)} {demand}, not {fault['input']!r}.{hint.get(name, '')}"
