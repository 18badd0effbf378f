"""Encrypted aggregation for a run: its key and its public bounds."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from secure_dbfed.aggregation.fixed_point import Packed
from secure_dbfed.clipping.contract import named_trainable
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core import sharing
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.federation.meter import Meter
from secure_dbfed.federation.site import update_name
from secure_dbfed.stages.network.trainer import Trainer

if TYPE_CHECKING:
    from secure_dbfed.aggregation.keyring import Keyring


def simulated_keyring(config: TrainConfig, sites: int) -> "Keyring":
    from secure_dbfed.aggregation.encrypted import require_fewest
    from secure_dbfed.aggregation.keyring import Keyring

    # No ciphertext outlives a round, so a resumed run can do with another key.
    keyring = Keyring.simulated(sites)
    require_fewest(config.fewest_among(sites), sites)
    return keyring


def encrypted_aggregation(
    config: TrainConfig,
    keyring: "Keyring",
    trainer: Trainer,
    site_rows: Collection[int],
    plan: PrivacyPlan | None,
) -> Meter:
    """`site_rows` are those of the sites in the keyring's roster."""
    from secure_dbfed.aggregation.encrypted import EncryptedAdder, EncryptedSealer

    assert config.fewest_sites is not None
    names = [update_name(name) for name in named_trainable(trainer.network)]
    # What has no bound known in advance, such as BatchNorm's statistics, is sent at full width.
    bound, steps = trainer.schedule.largest_change(max(site_rows)), {}
    if plan and plan.colluding_sites and plan.rounds:
        encoding = sharing.update_encoding(plan, site_rows)
        bound = encoding.bound if isinstance(encoding, Packed) else None
        steps = {} if bound else dict.fromkeys(names, encoding.step)
    bounds = {} if bound is None else dict.fromkeys(names, bound)
    sealer = EncryptedSealer(keyring, bounds=bounds, steps=steps, fewest_sites=config.fewest_sites)
    return Meter(sealer, EncryptedAdder(), len(keyring.roster), metered=min(keyring.pair_secrets))
