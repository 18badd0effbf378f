"""Encrypted aggregation for a run: its key, its public bounds, and its part of the report."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from secure_dbfed.aggregation.fixed_point import Packed, Stepped
from secure_dbfed.aggregation.parameters import SCHEME, SECURITY_BITS
from secure_dbfed.clipping.contract import named_trainable
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.core import sharing
from secure_dbfed.core.plan import PrivacyPlan
from secure_dbfed.federation.meter import Meter
from secure_dbfed.federation.site import update_name
from secure_dbfed.stages.network.trainer import Trainer
from secure_dbfed.store.attendance import Keys
from secure_dbfed.store.report import EncryptionReport

if TYPE_CHECKING:
    from secure_dbfed.aggregation.keyring import Keyring

_HIDDEN = "The coordinator learns no update or statistic, and cannot alter a sum unnoticed."
_POISON = "A site can still poison its own update."
_MASKED = "Together with some sites it learns only the sum of the other sites."
_THREAT_MODELS: dict[Keys | None, str] = {
    None: f"{_HIDDEN} {_MASKED} {_POISON} These sites were simulated, in one process.",
    "roster": f"{_HIDDEN} {_MASKED} That rests on the sites having compared the fingerprint of "
    f"their roster. {_POISON}",
    "key-file": f"{_HIDDEN} The sites shared a key file and had no roster, which is weaker: a "
    "coordinator that gets the file from any site can pose as the others when they connect, and "
    f"then read every upload. {_POISON}",
    "unmasked": "The run began without masks and verified sums. A coordinator that gets the sites' "
    "key can read every upload of those rounds, and one that cheats could have altered their sums.",
}


def simulated_keyring(config: TrainConfig, sites: int) -> "Keyring":
    from secure_dbfed.aggregation.encrypted import require_fewest
    from secure_dbfed.aggregation.keyring import Keyring
    from secure_dbfed.aggregation.keys import Key

    # No ciphertext outlives a round, so a resumed run can do with another key.
    keyring = Keyring.simulated(sites, Key.read(config.key) if config.key else None)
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
    if plan and plan.colluding_sites:
        encoding = _encoding_under_shared_noise(plan, site_rows)
        bound = encoding.bound if isinstance(encoding, Packed) else None
        steps = {} if bound else dict.fromkeys(names, encoding.step)
    bounds = {} if bound is None else dict.fromkeys(names, bound)
    sealer = EncryptedSealer(keyring, bounds=bounds, steps=steps, fewest_sites=config.fewest_sites)
    return Meter(sealer, EncryptedAdder(), len(keyring.roster), metered=min(keyring.pair_secrets))


def _encoding_under_shared_noise(plan: PrivacyPlan, site_rows: Collection[int]) -> Packed | Stepped:
    """All sites round to one step. An exact sum of floats would show its parts in its low bits."""
    packed = Packed(sharing.gradient_bound(plan, site_rows))
    coarsest = sharing.gradient_noise(plan, site_rows) / sharing.LEAST_NOISE_IN_STEPS
    return packed if packed.step <= coarsest else Stepped(coarsest)


def noise_in_steps(plan: PrivacyPlan, site_rows: Collection[int]) -> float:
    """The least ratio of a site's shared noise to the step to which the site rounds."""
    step = _encoding_under_shared_noise(plan, site_rows).step
    training = sharing.gradient_noise(plan, site_rows) / step
    return min(training, sharing.side_noise_in_steps(plan, len(site_rows)))


def encryption_section(
    config: TrainConfig, meter: Meter | None, keys: Sequence[Keys]
) -> EncryptionReport | None:
    """Of the `keys` that the run's attempts had, the weakest is reported."""
    if meter is None:
        return None
    weakest = max(keys, key=list(_THREAT_MODELS).index, default=None)
    fixed = {"scheme": SCHEME, "security_bits": SECURITY_BITS, "keys": weakest or "simulated"}
    fewest = config.fewest_among(meter.sites)
    if config.adapts:  # some of its sums hold only one side
        targets = len(config.unlabelled_site or ())
        fewest = min(fewest, targets, max(1, meter.sites - targets))
    stated = {"fewest_sites": fewest, "threat_model": _THREAT_MODELS[weakest]}
    return EncryptionReport.model_validate({**fixed, **meter.summary(), **stated})


def encryption_warnings(config: TrainConfig) -> list[str]:
    if config.encrypt and config.adapts:
        return [
            "Some sums of an adaptation hold only the sources or only the targets. Where a side "
            "has one or two sites, other sites can work out what each sent. Encryption hides that "
            "from the coordinator, and only --dp-epsilon protects records from the sites."
        ]
    if not config.encrypt or config.fewest_sites != 2:
        return []
    return [
        "An encrypted sum may hold only two sites, and then each of them can work out the "
        "other's update from it. Only --dp-epsilon protects records from that."
    ]
