"""The randomness that privacy rests on. It never comes from a seed, and is never saved."""

import math
import secrets
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakSet

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from randomgen import AESCounter
from torch import Tensor

from secure_dbfed.core.ziggurat import ziggurat

_BLOCK = 2**16  # in float64, this many stay in a core's cache
_FEW = 2**12  # for which NumPy's own sampler is as quick
_MOST_AT_ONCE_ON_A_GPU = 2**22
_SPARE = 2  # words of room that the cipher wants beyond what it writes
_MOST_AHEAD = 2**27  # words, for all the sites in this process
_ZEROS = memoryview(bytes(8 * _BLOCK))
_THREADS = ThreadPoolExecutor(6, "noise")  # none starts until a large model needs noise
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

    Its words are AES's, under keys from `generator`. Nearly all of the work is to turn them into
    Gaussian values, and that is done on the device of the tensor that gets them.
    For a GPU, other threads draw the next step's words meanwhile. They are held only in memory.
    """

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator, self._cipher = generator, _cipher_keyed_by(generator)
        self._ordered: deque[tuple[Tensor, Future[float]]] = deque()
        self._words_ordered = 0
        self._stock, self._unused = np.empty(0), torch.empty(0)  # on the CPU, and on a GPU

    def add_to(self, total: Tensor, deviation: float) -> None:
        """Add to a flat tensor in float64, then round.

        Float32 noise ends near 8 deviations, and its gaps would show in the low bits of the sum.
        """
        if not total.is_cpu:
            self._add_on_gpu(total.detach(), deviation)
            return
        values = total.detach().numpy()
        span = max(_BLOCK, math.ceil(len(values) / torch.get_num_threads()))
        others = [
            _THREADS.submit(self._apart()._add_on_cpu, values[start : start + span], deviation)
            for start in range(span, len(values), span)
        ]
        self._add_on_cpu(values[:span], deviation)
        for other in others:
            other.result()

    def _apart(self) -> "GaussianNoise":
        """For another thread, with which it shares nothing."""
        key = int.from_bytes(self._generator.bytes(16))
        return GaussianNoise(np.random.Generator(AESCounter(key=key)))

    def _add_on_cpu(self, total: np.ndarray, deviation: float) -> None:
        for start in range(0, len(total), _BLOCK):
            part = total[start : start + _BLOCK]
            noise = self._next_on_cpu(len(part))
            part += np.multiply(noise, deviation, out=noise)  # in the wider of the two types

    def _next_on_cpu(self, count: int) -> np.ndarray:
        """A small model gets the values of several steps at once, since each draw has overhead."""
        if count <= _FEW:
            return self._generator.standard_normal(count)
        if len(self._stock) < count:
            _fill(self._cipher, words := np.empty(_BLOCK // count * count + _SPARE, np.int64))
            self._stock = ziggurat(words[:-_SPARE], self._generator)
        noise, left = self._stock[:count], self._stock[count:]
        self._stock = left if len(left) else np.empty(0)  # which frees its memory
        return noise

    def _add_on_gpu(self, total: Tensor, deviation: float) -> None:
        rest = total
        while count := rest.numel():
            if not self._unused.numel() or self._unused.device != total.device:
                self._unused = self._next_on(total.device, count)
            used = min(count, self._unused.numel())
            rest[:used].add_(self._unused[:used], alpha=deviation)  # in the wider of the two types
            rest, left = rest[used:], self._unused[used:]
            self._unused = left if left.numel() else torch.empty(0)  # which frees its memory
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
    return math.ceil(count / _BLOCK) * _BLOCK


def box_muller(words: Tensor, fraction: float) -> Tensor:
    """For a GPU, which the ziggurat's few rejections would keep waiting for the host.

    It gives one standard Gaussian value in float64 for each random int64, and overwrites the words.
    63 bits for a radius would end near 9 deviations. A uniform `fraction` of the last bit takes
    that to 13.
    """
    first, second = words.view(2, -1)
    radii = first.bitwise_and_(2**63 - 1).double().add_(fraction).mul_(2.0**-63)
    angles = second.double().mul_(math.pi * 2.0**-63)
    return torch.stack([angles.cos(), angles.sin()]).mul_(radii.log_().mul_(-2).sqrt_()).view(-1)
