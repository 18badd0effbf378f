"""An adaptation's defaults, and the settings that it refuses. Checking them needs no torch."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from secure_dbfed.config.defaults import network_name
from secure_dbfed.config.settings import TrainConfig, option
from secure_dbfed.core.plan import SideRelease, default_delta
from secure_dbfed.core.release import TEST_COUNTS, TEST_RANGE, TEST_SCORES, TEST_TOTALS
from secure_dbfed.errors import InputError

TEST_PREDICTIONS = "test-predictions"

_DEFAULTS: dict[str, Any] = {
    "local_steps": 1,
    "rounds": 600,
    "batch_size": 128,
    "lr": 1e-3,
    "lr_schedule": "constant",  # the method lowers it in the second half
    "weight_decay": 0.0,
    "invariance_weight": 0.6,
    "specificity_weight": 0.02,
    "one_class_weight": 0.02,
    "reconstruction_weight": 0.1,
    "self_training_weight": 1.0,
}
# A rule, a cut-off or calibration would need the targets' labels.
_UNFIT = (
    *("fair", "proxies", "calibrate", "select_share", "min_recall", "dataset", "test"),
    *("clients", "init_from", "preset", "local_epochs", "validation", "patience"),
    *("augment", "feature_depths", "train_last_blocks", "site_checks", "accept"),
    *("test_site", "test_after"),
)


def require_fit(config: TrainConfig) -> None:
    unfit = [name for name in _UNFIT if getattr(config, name, None)]
    unfit += ["local_steps"] * (config.local_steps not in (None, 1))
    unfit += ["partition"] * (config.partition != "iid")
    if unfit:
        raise ValueError(f"{unfit[0]!r} is no setting of adapt. Leave out {option(unfit[0])}.")
    if config.model not in (None, "mlp", "cnn", "resnet18", "resnet34"):
        raise ValueError("--model must be mlp or, for images, cnn, resnet18 or resnet34.")


def defaults(config: TrainConfig, site_rows: Sequence[int], *, images: bool) -> dict[str, Any]:
    if config.fewest_sites not in (None, 2):
        raise InputError("An adaptation needs all of its sites. Leave out --fewest-sites.")
    settings = _DEFAULTS | {"model": network_name(config, images=images)}
    if config.dp_epsilon is not None:
        settings |= {
            "dp_delta": default_delta(max(site_rows)),
            "dp_clip_norm": 0.5,
            "noise_test_counts": True,
            "rounds": 120,
            "batch_size": min(math.ceil(fmean(site_rows) / 4), 8192),
            "lr": 0.005 if images and not config.freeze_backbone else 0.04,
        }
    if config.encrypt:  # the least, since some sums hold the rows of only one side
        settings["fewest_sites"] = 2
    return settings


def held_out_releases(groups: int) -> list[SideRelease]:
    """Of a domain's held-out rows: one table for both models, and the others for each."""
    return [
        SideRelease(TEST_TOTALS, 1, share=0.4),
        SideRelease(TEST_PREDICTIONS, 2, share=0.2),
        SideRelease(TEST_RANGE, 2, share=0.05),
        SideRelease(TEST_SCORES, 2, share=0.2),
        *[SideRelease(TEST_COUNTS, 2, share=0.4)] * (groups > 1),
    ]
