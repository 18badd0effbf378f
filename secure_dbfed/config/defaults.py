"""Settings for data of any size. They use row counts only, which are public."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.models.networks import IMAGE_NETWORKS
from secure_dbfed.models.pretrained import HUB_NAMES, is_hub_name
from secure_dbfed.privacy.plan import default_delta

DEFAULT_CLIENTS = 5
FEWEST_SITES = 3

# The paper states neither its number of rounds nor its image size.
PAPER = {
    "rounds": 10,
    "local_epochs": 3,
    "batch_size": 128,
    "lr": 1e-4,
    "lr_schedule": "constant",
    "weight_decay": 3e-4,
}


def network_name(config: TrainConfig, *, images: bool) -> str:
    if config.model:
        return config.model
    if images and config.preset == "paper":
        return "resnet34"
    return "resnet18" if config.pretrained else "cnn" if images else "mlp"


def image_size(config: TrainConfig) -> int:
    if config.image_size:
        return config.image_size
    resnet = network_name(config, images=True) in HUB_NAMES
    if config.dataset == "digits":
        return 32 if resnet else 8
    return 96 if resnet else 32


def resolve(config: TrainConfig, client_rows: Sequence[int], *, images: bool) -> TrainConfig:
    """Fill in every open setting, so that the stored config says all that was done."""
    network = network_name(config, images=images)
    settings: dict[str, Any] = {"model": network, "local_epochs": 1, "lr_schedule": "linear"}
    if config.freeze_backbone:
        settings |= _for_features(config, client_rows)
    elif images and network in (*IMAGE_NETWORKS, "custom"):
        settings |= _for_convolutions(config, client_rows, network)
    else:
        settings |= _for_tables(config, client_rows)
    if config.preset == "paper":
        settings |= PAPER
    if config.local_steps:
        del settings["local_epochs"]
    if config.dp_epsilon is not None:
        settings = {"dp_delta": default_delta(max(client_rows)), "dp_clip_norm": 1.0} | settings
    settings["calibrate"] = not config.trains_alone
    if config.encrypt:
        settings["fewest_sites"] = max(2, min(FEWEST_SITES, len(client_rows)))
    return with_weights_named(TrainConfig(**settings | config.settings()))


def with_weights_named(config: TrainConfig) -> TrainConfig:
    """Turn `pretrained` into a hub name or an absolute path."""
    if config.pretrained is True:
        return config.changed(pretrained=HUB_NAMES[network_name(config, images=True)])
    if config.pretrained and not is_hub_name(config.pretrained):
        return config.changed(pretrained=Path(config.pretrained))
    return config


def _batch_size(client_rows: Sequence[int], steps: int, least: int, most: int) -> int:
    """A power of two that gives the average client about `steps` steps an epoch."""
    return int(np.clip(2 ** np.round(np.log2(np.mean(client_rows) / steps)), least, most))


def _for_tables(config: TrainConfig, client_rows: Sequence[int]) -> dict[str, Any]:
    settings = {"rounds": 30, "batch_size": _batch_size(client_rows, 12, 32, 4096)}
    if config.dp_epsilon is not None:
        # Noise shortens Adam's steps and does the regularising.
        return settings | {"lr": 0.02, "weight_decay": 0.0, "dp_clip_norm": 4.0}
    total = sum(client_rows)  # few rows are quickly learnt by heart
    lr = np.clip(np.sqrt(total) / 14_000, 0.004, 0.015)
    return settings | {
        "lr": float(f"{lr:.2g}"),
        "weight_decay": float(f"{min(0.01, 5 / total):.2g}"),
    }


def _for_features(config: TrainConfig, client_rows: Sequence[int]) -> dict[str, Any]:
    settings = {
        "rounds": 30,
        "batch_size": _batch_size(client_rows, 12, 32, 4096),
        "weight_decay": 0.0,
    }
    if config.dp_epsilon is None:
        return settings | {"lr": 0.003}
    return settings | {"lr": 0.01, "dp_clip_norm": 15.0}  # a row's features have a length of 23


def _for_convolutions(
    config: TrainConfig, client_rows: Sequence[int], network: str
) -> dict[str, Any]:
    private = config.dp_epsilon is not None
    lr = 3e-4 if config.pretrained else 1e-3
    if network == "cnn":
        lr = 0.02 if private else 0.005
    return {
        "rounds": 20,
        "batch_size": _batch_size(client_rows, 12, 32, 1024 if private else 128),
        "lr": lr,
        "weight_decay": 0.0,
    }
