"""Encrypted aggregation for a run: its key, its public bounds, and its part of the report."""

import secrets
from collections.abc import Sequence

from secure_dbfed.aggregation.parameters import SCHEME, SECURITY_BITS, THREAT_MODEL
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.protocol.meter import Meter
from secure_dbfed.protocol.site import update_name
from secure_dbfed.protocol.trainer import Trainer
from secure_dbfed.store.report import EncryptionReport


def encrypted_aggregation(
    config: TrainConfig,
    trainer: Trainer,
    client_rows: Sequence[int],
    *,
    metered: int,
    attempt: str | None,
) -> Meter | None:
    if not config.encrypt:
        return None
    from secure_dbfed.aggregation.encrypted import EncryptedAdder, EncryptedSealer
    from secure_dbfed.aggregation.keys import Key

    assert config.fewest_sites is not None
    # What has no bound known in advance, such as BatchNorm's statistics, is sent at full width.
    bound = trainer.schedule.largest_change(max(client_rows))
    names = [name for name, p in trainer.network.named_parameters() if p.requires_grad]
    sealer = EncryptedSealer(
        # No ciphertext outlives a round, so a resumed run can do with another key.
        Key.read(config.key) if config.key else Key.generate(),
        clients=len(client_rows),
        bounds={} if bound is None else dict.fromkeys(map(update_name, names), bound),
        fewest_sites=config.fewest_sites,
        session=attempt or secrets.token_hex(16),
    )
    return Meter(sealer, EncryptedAdder(), metered)


def encryption_section(config: TrainConfig, meter: Meter | None) -> EncryptionReport | None:
    if meter is None:
        return None
    fixed = {"scheme": SCHEME, "security_bits": SECURITY_BITS, "threat_model": THREAT_MODEL}
    return EncryptionReport.model_validate(
        {**fixed, **meter.summary(), "fewest_sites": config.fewest_sites}
    )


def encryption_warnings(config: TrainConfig) -> list[str]:
    if config.fewest_sites != 2:
        return []
    return [
        "An encrypted sum may hold only two sites, and then each of them can work out the "
        "other's update from it. Only --dp-epsilon protects records from that."
    ]
