"""Training settings for data of any size. They use row counts only, which are public."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from secure_dbfed.privacy.plan import default_delta
from secure_dbfed.runs.config import TrainConfig

DEFAULT_CLIENTS = 5


def resolve(config: TrainConfig, client_rows: Sequence[int]) -> TrainConfig:
    """Fill in every open setting, so that the stored config says all that was done."""
    private, total = config.dp_epsilon is not None, sum(client_rows)
    typical = total / len(client_rows)
    defaults: dict[str, Any] = {
        "model": "mlp",
        "rounds": 30,
        "local_epochs": 1,
        "batch_size": int(np.clip(2 ** round(np.log2(typical / 12)), 32, 4096)),
        "lr": 0.02,
        "weight_decay": 0.0,
    }
    if private:
        defaults |= {"dp_delta": default_delta(max(client_rows)), "dp_clip_norm": 1.0}
    return TrainConfig(**defaults | config.settings())
