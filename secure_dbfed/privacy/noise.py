"""The randomness that privacy rests on. It never comes from a seed, and is never saved."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

import numpy as np
import torch
from randomgen import AESCounter
from torch import Tensor

_NOISE_AT_ONCE = 2**16  # in float64, this many stay in a core's cache
_LEAST_FOR_A_THREAD = 2**19


def secure_generator() -> np.random.Generator:
    """AES-128 in counter mode, keyed by the operating system."""
    return _cipher(secrets.randbits(128))


def _cipher(key: int) -> np.random.Generator:
    return np.random.Generator(AESCounter(key=key))


def poisson_sample(generator: np.random.Generator, rows: int, rate: float) -> np.ndarray:
    """Row numbers, each taken independently with probability `rate`.

    A binomial size and then a uniform subset is the same law, without a draw for every row.
    """
    return generator.choice(rows, generator.binomial(rows, rate), replace=False, shuffle=False)


def add_gaussian(generator: np.random.Generator, total: Tensor, deviation: float) -> None:
    """Add to a flat tensor in float64, then round.

    Float32 noise ends near 8 deviations, and its gaps would show in the low bits of the sum.
    """
    if total.is_cuda:  # from page-locked memory, so that the host does not wait for the copy
        noise = torch.zeros(len(total), dtype=torch.float64, pin_memory=True)
        _add_in_threads(generator, noise.numpy(), deviation)
        total.copy_(noise.to(total.device, non_blocking=True).add_(total))
    else:
        _add_in_threads(generator, total.detach().numpy(), deviation)


def _add_in_threads(generator: np.random.Generator, values: np.ndarray, deviation: float) -> None:
    threads = min(torch.get_num_threads(), len(values) // _LEAST_FOR_A_THREAD)
    if threads < 2:
        _add(generator, values, deviation)
        return
    # A cipher for each thread, keyed by the first one's output.
    ciphers = [_cipher(int.from_bytes(generator.bytes(16))) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(_add, ciphers, np.array_split(values, threads), [deviation] * threads))


def _add(generator: np.random.Generator, values: np.ndarray, deviation: float) -> None:
    for start in range(0, len(values), _NOISE_AT_ONCE):
        part = values[start : start + _NOISE_AT_ONCE]
        noise = generator.standard_normal(len(part))
        noise *= deviation
        noise += part
        part[:] = noise


def own_randomness() -> AbstractContextManager[None]:
    """Leaves the generators that `seed_torch` seeds as they were."""
    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return torch.random.fork_rng(range(gpus))  # named, or several GPUs warn


def seed_torch(seed: int) -> None:
    """`torch.manual_seed` also queues a call and a traceback for each kind of absent device."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
