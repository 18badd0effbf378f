"""The randomness that privacy rests on. It never comes from a seed, and is never saved."""

import math
import secrets
import sys
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakSet

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from randomgen import AESCounter
from torch import Tensor

_LEAST_AT_ONCE = 2**16  # in float64, this many stay in a core's cache
_MOST_AT_ONCE_ON_A_GPU = 2**22
_SPARE = 2  # words of room that the cipher wants beyond what it writes
_MOST_AHEAD = 2**27  # words, for all the sites in this process
_HAS_QUICK_NUMPY = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ZEROS = memoryview(bytes(8 * _LEAST_AT_ONCE))
_THREADS = ThreadPoolExecutor(6, "noise")  # none starts until a GPU needs noise
_on_gpus: "WeakSet[GaussianNoise]" = WeakSet()


def secure_generator() -> np.random.Generator:
    """AES-128 in counter mode, keyed by the operating system."""
    return np.random.Generator(AESCounter(key=secrets.randbits(128)))


def poisson_sample(generator: np.random.Generator, rows: int, rate: float) -> np.ndarray:
    """Row numbers, each taken independently with probability `rate`.

    A binomial size and then a uniform subset is the same law, without a draw for every row.
    """
    return generator.choice(rows, generator.binomial(rows, rate), replace=False, shuffle=False)


class GaussianNoise:
    """A stream of noise, of which no value is used twice.

    The host only runs AES, under a key from `generator`. Nearly all of the work is to turn its
    words into Gaussian values, and that is done on the device of the tensor that gets them.
    For a GPU, other threads draw the next step's words meanwhile. They are held only in memory.
    """

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator, self._cipher = generator, _cipher_keyed_by(generator)
        self._ordered: deque[tuple[Tensor, Future[float]]] = deque()
        self._words_ordered = 0
        self._unused = torch.empty(0)

    def add_to(self, total: Tensor, deviation: float) -> None:
        """Add to a flat tensor in float64, then round.

        Float32 noise ends near 8 deviations, and its gaps would show in the low bits of the sum.
        """
        rest, work = total.detach(), None
        while count := rest.numel():
            if not self._unused.numel() or self._unused.device != total.device:
                if total.is_cpu:
                    work = work or _workspace(count)  # fresh memory is slow to touch
                    # A stock at each of many sites would not stay in the cache.
                    size = count + count % 2 if 0.5 <= count / len(work[1]) < 1 else len(work[1])
                    fraction = _fill(self._cipher, work[0].numpy()[: size + _SPARE])
                    self._unused = box_muller(work[0][:size], fraction, work[1][:size])
                else:
                    self._unused = self._next_on(total.device, count)
            used = min(count, self._unused.numel())
            part, noise = rest[:used], self._unused[:used]
            if work:  # the same sum, in the spent words' memory
                part.copy_(
                    work[0][:used].view(torch.float64).copy_(part).add_(noise, alpha=deviation)
                )
            else:
                part.add_(noise, alpha=deviation)  # in the wider of the two types
            rest, left = rest[used:], self._unused[used:]
            self._unused = left if left.numel() > 1 else torch.empty(0)  # which frees its memory
        if not total.is_cpu:
            _on_gpus.add(self)
            wanted = total.numel() - self._unused.numel()
            if wanted + sum(one._words_ordered for one in _on_gpus) <= _MOST_AHEAD:
                self._order(wanted)

    def _order(self, wanted: int) -> None:
        """Each piece has a key of its own, so the threads share nothing."""
        while self._words_ordered < wanted:
            count = _in_blocks(min(wanted - self._words_ordered, _MOST_AT_ONCE_ON_A_GPU))
            # Page-locked, so that the host does not wait for the copy.
            words = torch.empty(count + _SPARE, dtype=torch.int64, pin_memory=True)
            filling = _THREADS.submit(_fill, _cipher_keyed_by(self._generator), words.numpy())
            self._ordered.append((words[:count], filling))
            self._words_ordered += count

    def _next_on(self, device: torch.device, wanted: int) -> Tensor:
        self._order(min(wanted, _MOST_AHEAD))
        words, filling = self._ordered.popleft()
        self._words_ordered -= len(words)
        fraction = filling.result()  # only now are the words random
        return box_muller(words.to(device, non_blocking=True), fraction)


def _cipher_keyed_by(generator: np.random.Generator) -> CipherContext:
    return Cipher(algorithms.AES(generator.bytes(16)), modes.CTR(bytes(16))).encryptor()


def _fill(cipher: CipherContext, words: np.ndarray) -> float:
    """Write the cipher's stream to the words, and return a uniform fraction that follows it."""
    room = words.data.cast("B")
    for start in range(0, size := 8 * (len(words) - _SPARE), len(_ZEROS)):
        cipher.update_into(_ZEROS[: size - start], room[start:])
    return (int.from_bytes(cipher.update(bytes(8))) + 0.5) / 2**64


def _in_blocks(count: int) -> int:
    return math.ceil(count / _LEAST_AT_ONCE) * _LEAST_AT_ONCE


def _workspace(wanted: int) -> tuple[Tensor, Tensor]:
    """The CPU's memory for the words of one draw, and for its values."""
    count = _in_blocks(min(wanted, _LEAST_AT_ONCE * torch.get_num_threads()))
    return torch.empty(count + _SPARE, dtype=torch.int64), torch.empty(count, dtype=torch.float64)


def box_muller(words: Tensor, fraction: float, out: Tensor | None = None) -> Tensor:
    """One standard Gaussian value in float64 for each random int64. The words are overwritten.

    63 bits for a radius would end near 9 deviations. A uniform `fraction` of the last bit takes
    that to 13.
    """
    first, second = words.view(2, -1)
    first.bitwise_and_(2**63 - 1)
    values = words.double() if out is None else out.copy_(words)
    radii, angles = values.view(2, -1)
    _apply("sqrt", _apply("log", radii.add_(fraction).mul_(2.0**-63)).mul_(-2))
    # One tangent of half the angle gives both its sine, 2t / (1 + t²), and its cosine.
    tangents = _apply("tan", angles.mul_(math.pi * 2.0**-64))
    scaled = torch.mul(tangents, tangents, out=second.view(torch.float64)).add_(1).mul_(0.5)
    torch.div(radii, scaled, out=scaled)
    tangents.mul_(scaled)
    torch.sub(scaled, radii, out=radii)
    return values


def _apply(function: str, values: Tensor) -> Tensor:
    """In place. With AVX-512, NumPy's functions are two to four times as quick on one thread."""
    if _HAS_QUICK_NUMPY and values.is_cpu and torch.get_num_threads() == 1:
        getattr(np, function)(array := values.numpy(), out=array)
    else:
        getattr(torch, function)(values, out=values)
    return values
