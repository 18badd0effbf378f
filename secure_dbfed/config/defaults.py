"""Settings for data of any size. They use only what is public: row counts, the schema and ε."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from secure_dbfed.config.settings import SUMMING_METHODS, TrainConfig
from secure_dbfed.core.plan import default_delta
from secure_dbfed.models.spec import HUB_NAMES, TABLE_NETWORKS, is_hub_name
from secure_dbfed.registry import ADDITIVE, from_adaptation

DEFAULT_CLIENTS = 5

_STEPS_IN_AN_EPOCH = 12
_FEATURE_DEPTHS = 3
_MOST_CURVES = 200  # beyond which a table holds pixels or word counts
_MOST_CHECKED = 500  # columns, each of which adds to the noise in all others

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
    resnet = config.names_hub_model or network_name(config, images=True) in HUB_NAMES
    if config.dataset == "digits":
        return 32 if resnet else 8
    return 96 if resnet else 32


def wants_fine_inputs(config: TrainConfig) -> bool:
    return not config.names_local_training if config.fine_inputs is None else config.fine_inputs


def resolve(
    config: TrainConfig,
    client_rows: Sequence[int],
    *,
    images: bool,
    columns: int = 1,
    codes: int = 0,
    table_classes: int = 0,
) -> TrainConfig:
    """Fill in every open setting, so that the stored config says all that was done.

    `columns` is the number of a table's input columns, or of the values in a tensor's row.
    `codes` is the number of categories in those columns that have very many.
    `table_classes` is the number of classes, if the rows are a table's. The additive model measures
    as well as a network only with two.
    """
    if config.job:  # a session needs the settings of a model, though none is trained
        config = config.changed(model="linear", device="cpu")
    if config.shares_noise:
        config.require_honest_site(len(client_rows))
        config = config.changed(local_steps=1, colluding_sites=config.colluding_sites or 1)
    if config.adapts:
        own = from_adaptation("settings:defaults")(config, client_rows, images=images)
        return with_weights_named(TrainConfig(**own | config.settings()))
    if config.monotone or (table_classes == 2 and _suits_additive(config, client_rows, columns)):
        config = config.changed(model=ADDITIVE)
    network = network_name(config, images=images)
    settings: dict[str, Any] = {"model": network}
    if config.dp_epsilon is not None:
        settings |= {"dp_delta": default_delta(max(client_rows)), "dp_clip_norm": 1.0}
        settings["noise_test_counts"] = True
    if config.freeze_backbone:
        config = config.changed(feature_depths=config.feature_depths or _FEATURE_DEPTHS)
    if network == ADDITIVE:
        settings |= {"local_steps": 1, "rounds": 24 if config.dp_epsilon else 40}
    else:
        settings |= _for_network(config, client_rows, network, columns, codes, images=images)
    if config.preset == "paper":
        settings |= PAPER
    elif config.method == "dbfed" and (network == ADDITIVE or config.standardises_features):
        # More would narrow the gap in parity further, and cost accuracy. A network on a table
        # gains nothing steady from them.
        settings["group_priors"] = 0.4 if network == ADDITIVE else 1.4
    if config.local_steps or "local_steps" in settings:
        settings.pop("local_epochs", None)
    if config.encrypt:
        settings["fewest_sites"] = config.fewest_among(len(client_rows))
    settings["calibrate"] = not config.trains_alone
    settings["proxies"] = (table_classes > 0 and not config.trains_alone) or None
    settings["site_checks"] = (settings["proxies"] and columns <= _MOST_CHECKED) or None
    settings["fine_inputs"] = None if images else wants_fine_inputs(config)
    return with_weights_named(TrainConfig(**settings | config.settings()))


def _for_network(
    config: TrainConfig,
    client_rows: Sequence[int],
    network: str,
    columns: int,
    codes: int,
    *,
    images: bool,
) -> dict[str, Any]:
    settings: dict[str, Any] = {"local_epochs": 1, "lr_schedule": "linear"}
    if config.caches_features:
        settings |= _for_features(config, client_rows)
    elif images and network not in TABLE_NETWORKS:
        settings |= _for_convolutions(config, client_rows, network)
    else:
        settings |= _for_tables(config, client_rows)
    if config.local_steps:  # as many steps in all as the local epochs would have taken
        settings["rounds"] = max(1, settings["rounds"] * _STEPS_IN_AN_EPOCH // config.local_steps)
    if config.standardises_features and _takes_summed_steps(config, network):
        settings |= _for_summed_features(config, client_rows)
    elif not images and _takes_summed_steps(config, network):
        settings |= _for_summed_steps(config, client_rows, columns, codes)
    return settings


def _takes_summed_steps(config: TrainConfig, network: str) -> bool:
    """By default only where the settings were tuned, and the method is no local one by nature."""
    if config.local_steps or config.names_local_training:
        return config.local_steps == 1
    is_tuned = network in TABLE_NETWORKS or config.standardises_features
    return is_tuned and config.method in SUMMING_METHODS


def _for_summed_steps(
    config: TrainConfig, client_rows: Sequence[int], columns: int, codes: int
) -> dict[str, Any]:
    """The sum is a pooled batch, so what counts is all the rows, and how much noise they bear."""
    rows, mean_rows = sum(client_rows), float(np.mean(client_rows))
    settings: dict[str, Any] = {"local_steps": 1, "rounds": 100}
    # Most codes are rare, and without decay their weights hold a few rows or mere noise.
    decay = 0.03 * min(1, codes / rows)
    if config.dp_epsilon is None:
        lr = 0.02 if config.model == "linear" else np.clip(rows**0.5 / 10_000, 0.004, 0.02)
        return settings | {
            "batch_size": min(math.ceil(mean_rows / 8), 4096),
            "lr": _rounded(lr),
            "weight_decay": _rounded(max(decay, min(0.03, 600 / rows**1.5))),
        }
    # A hidden layer finds what columns do together, but only where the rows outweigh the noise.
    # With many columns that takes far more rows, and short of them a linear model ranks better.
    hidden = _rows_over_noise(config, client_rows) >= 1.5 * max(columns, 10) ** 3
    return settings | {
        "model": config.model or ("mlp" if hidden else "linear"),
        "batch_size": min(math.ceil(mean_rows / 4), 8192),
        "lr": _rounded(np.clip(rows ** (1 / 3) / (50 * columns), 0.01, 0.1)),
        "weight_decay": _rounded(decay),
        "dp_clip_norm": 3.0,
    }


def _rows_over_noise(config: TrainConfig, client_rows: Sequence[int]) -> float:
    from secure_dbfed.core.accounting import single_release_noise  # slow to import

    assert config.dp_epsilon is not None
    delta, sites = config.dp_delta or default_delta(max(client_rows)), len(client_rows)
    sharing = sites - config.colluding_sites if config.colluding_sites else 1
    noise = single_release_noise(config.dp_epsilon, delta) * math.sqrt(sites / sharing)
    return sum(client_rows) / noise


def _suits_additive(config: TrainConfig, client_rows: Sequence[int], columns: int) -> bool:
    """With very few rows, its opening sums are mere noise and a linear model ranks better. With
    very many, noise no longer hides what columns do together, which only a network can learn.
    """
    if config.model or config.dp_epsilon is None or config.against_additive:
        return False
    clarity = _rows_over_noise(config, client_rows)
    return columns <= _MOST_CURVES and 650 <= clarity < max(75_000, 1.5 * columns**3)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def with_weights_named(config: TrainConfig) -> TrainConfig:
    """Turn `pretrained` into a hub name or an absolute path."""
    if config.pretrained is True:
        network = network_name(config, images=True)
        return config.changed(pretrained=HUB_NAMES.get(network, network))
    if config.pretrained and not is_hub_name(config.pretrained):
        return config.changed(pretrained=Path(config.pretrained))
    return config


def _batch_size(client_rows: Sequence[int], least: int, most: int) -> int:
    """A power of two that gives the average client about twelve steps an epoch."""
    return int(
        np.clip(2 ** np.round(np.log2(np.mean(client_rows) / _STEPS_IN_AN_EPOCH)), least, most)
    )


def _for_tables(config: TrainConfig, client_rows: Sequence[int]) -> dict[str, Any]:
    settings = {"rounds": 30, "batch_size": _batch_size(client_rows, 32, 4096)}
    if config.dp_epsilon is not None:
        # Noise shortens Adam's steps and does the regularising.
        return settings | {"lr": 0.02, "weight_decay": 0.0, "dp_clip_norm": 4.0}
    total = sum(client_rows)  # few rows are quickly learnt by heart
    lr = np.clip(np.sqrt(total) / 14_000, 0.004, 0.015)
    return settings | {
        "lr": _rounded(lr),
        "weight_decay": _rounded(min(0.01, 5 / total)),
    }


def _for_features(config: TrainConfig, client_rows: Sequence[int]) -> dict[str, Any]:
    settings = {
        "rounds": 30,
        "batch_size": _batch_size(client_rows, 32, 4096),
        "weight_decay": 0.0,
    }
    if config.dp_epsilon is None:
        return settings | {"lr": 0.003}
    lr = 0.004 if config.standardises_features else 0.01
    return settings | {"lr": lr, "dp_clip_norm": 15.0}  # a row's features have a length of 23


def _for_summed_features(config: TrainConfig, client_rows: Sequence[int]) -> dict[str, Any]:
    settings = {"local_steps": 1, "batch_size": min(math.ceil(np.mean(client_rows) / 4), 8192)}
    if config.dp_epsilon is None:
        return settings | {
            "rounds": 200,
            "lr": 0.014,
            "weight_decay": _rounded(1.75 / sum(client_rows) ** 0.5),
        }
    return settings | {"rounds": 100, "lr": 0.004, "dp_clip_norm": 12.0}


def _for_convolutions(
    config: TrainConfig, client_rows: Sequence[int], network: str
) -> dict[str, Any]:
    private = config.dp_epsilon is not None
    lr = 3e-4 if config.pretrained else 1e-3
    if network == "cnn":
        lr = 0.02 if private else 0.005
    return {
        "rounds": 20,
        "batch_size": _batch_size(client_rows, 32, 1024 if private else 128),
        "lr": lr,
        "weight_decay": 0.0,
    }
