"""Sites that share a key, for tests of encrypted sums."""

from dataclasses import replace
from functools import cache

import numpy as np

from secure_dbfed.aggregation.bfv import new_secret
from secure_dbfed.aggregation.encrypted import EncryptedAdder, EncryptedSealer
from secure_dbfed.aggregation.keyring import Keyring

TOPIC = "update@1"

shared_key = cache(new_secret)


_agreed = cache(lambda clients, attempt: Keyring.simulated(clients, shared_key()))


def keyring(clients=3, attempt="one"):
    """The same for the same arguments, as if the sites had agreed it."""
    return _agreed(clients, attempt)


def sealer(clients=3, *, key=None, bounds=None, steps=None, fewest_sites=2, attempt="one"):
    return EncryptedSealer(
        replace(keyring(clients, attempt), key=key or shared_key()),
        bounds={"update": 1.0} if bounds is None else bounds,
        steps=steps,
        fewest_sites=fewest_sites,
    )


def summed(contributions, shares=None, **settings):
    """What the sites read after each has sent its arrays."""
    site = sealer(len(contributions), **settings)
    shares = np.ones(len(contributions)) if shares is None else shares
    uploads = (
        site.seal(values, topic=TOPIC, client=client, share=share)
        for client, (values, share) in enumerate(zip(contributions, shares, strict=True))
    )
    return site.open(EncryptedAdder().add(uploads), topic=TOPIC)
