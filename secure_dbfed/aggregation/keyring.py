"""The secrets of one attempt at a run. Sites agree them afresh whenever they connect.

None of them is ever saved, so no crash and no restored folder can bring a mask or a pad back.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.aggregation.bfv import new_secret
from secure_dbfed.aggregation.integrity import IntegrityError
from secure_dbfed.aggregation.parameters import require_site_count
from secure_dbfed.aggregation.primitives import SECRET_BYTES, extract, lock, unlock

_PARCEL = "parcel"


@dataclass(frozen=True, repr=False)
class Keyring:
    """Sites are numbered by their place in the federation."""

    key: bytes  # of the encryption
    secret: bytes  # of all sites, for the tags
    roster: tuple[int, ...]  # the sites whose uploads make a sum
    pair_secrets: Mapping[int, Mapping[int, bytes]]  # of each site in this process, by the other

    @classmethod
    def simulated(cls, sites: int, key: bytes | None = None) -> "Keyring":
        """For sites that are all in this process, and so have nobody to agree with."""
        require_site_count(sites)
        roster = tuple(range(sites))
        drawn = {(a, b): secrets.token_bytes(SECRET_BYTES) for b in roster for a in range(b)}
        pairs = {a: {b: drawn[min(a, b), max(a, b)] for b in roster if b != a} for a in roster}
        return cls(key or new_secret(), secrets.token_bytes(SECRET_BYTES), roster, pairs)


class Agreement:
    """One site's part in agreeing a keyring through the coordinator.

    Each pair of sites runs X25519. One site then deals the common secret to each of the others, and
    under that secret a parcel for all: the key of the encryption, and anything else.
    """

    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.public_key = self._private.public_key().public_bytes_raw()
        self._site, self._pairs = -1, dict[int, bytes]()

    def meet(self, site: int, public_keys: Mapping[int, bytes], attempt: bytes) -> None:
        """The caller has checked whose keys these are. `attempt` covers them all, and the run."""
        self._site = site
        for other, public_key in public_keys.items():
            shared = self._private.exchange(X25519PublicKey.from_public_bytes(public_key))
            pair = b"pair %d %d" % (min(site, other), max(site, other))
            self._pairs[other] = extract(shared, attempt, pair)

    def deal(self, content: bytes) -> Payload:
        secret, key = secrets.token_bytes(SECRET_BYTES), new_secret()
        dealt = {str(other): lock(pair, b"deal", secret) for other, pair in self._pairs.items()}
        parcel = lock(secret, b"parcel", len(key).to_bytes(4) + key + content)
        return dealt | {_PARCEL: parcel, "dealer": np.array([self._site])}

    def accept(self, dealt: Payload) -> tuple[Keyring, bytes]:
        try:
            pair = self._pairs[int(dealt["dealer"][0])]
            secret = unlock(pair, b"deal", dealt[str(self._site)])
            parcel = secret and unlock(secret, b"parcel", dealt[_PARCEL])
        except (LookupError, TypeError, ValueError):
            secret = parcel = None
        if not secret or not parcel:
            raise IntegrityError(
                "the sites' secrets did not arrive as they were dealt, so they were altered or "
                "the sites were told different things"
            )
        end = 4 + int.from_bytes(parcel[:4])
        others = {other: pair for other, pair in self._pairs.items() if other != self._site}
        key, roster = parcel[4:end], tuple(sorted(self._pairs))
        return Keyring(key, secret, roster, {self._site: others}), parcel[end:]
