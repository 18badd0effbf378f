"""The randomness that privacy rests on. It never comes from a seed, and is never saved."""

import secrets

import numpy as np
from randomgen import AESCounter


def secure_generator() -> np.random.Generator:
    """AES-128 in counter mode, keyed by the operating system."""
    return np.random.Generator(AESCounter(key=secrets.randbits(128)))


def poisson_sample(generator: np.random.Generator, rows: int, rate: float) -> np.ndarray:
    """Row numbers, each taken independently with probability `rate`.

    A binomial size and then a uniform subset is the same law, without a draw for every row.
    """
    return generator.choice(rows, generator.binomial(rows, rate), replace=False, shuffle=False)
