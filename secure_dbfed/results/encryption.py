"""What a report says of encrypted aggregation."""

from collections.abc import Iterator, Sequence

from secure_dbfed.aggregation.parameters import SCHEME, SECURITY_BITS
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.federation.meter import Meter
from secure_dbfed.notices import Code, Notice
from secure_dbfed.store.attendance import Keys
from secure_dbfed.store.report import EncryptionReport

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
    fewest = 1 if config.test_site else fewest  # all test rows are at one site
    stated = {"fewest_sites": fewest, "threat_model": _THREAT_MODELS[weakest]}
    return EncryptionReport.model_validate({**fixed, **meter.summary(), **stated})


def encryption_warnings(config: TrainConfig) -> Iterator[Notice]:
    if config.encrypt and config.adapts:
        yield Notice.of(
            Code.SUM_OF_FEW_SITES,
            "Some sums of an adaptation hold only the sources or only the targets. Where a side "
            "has one or two sites, other sites can work out what each sent. Encryption hides that "
            "from the coordinator, and only --dp-epsilon protects records from the sites.",
        )
    elif config.encrypt and config.fewest_sites == 2:
        yield Notice.of(
            Code.SUM_OF_FEW_SITES,
            "An encrypted sum may hold only two sites, and then each of them can work out the "
            "other's update from it. Only --dp-epsilon protects records from that.",
        )
