"""The randomness that privacy rests on. It never comes from a seed, and is never saved."""

import math
import secrets
import sys

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from randomgen import AESCounter
from torch import Tensor

_LEAST_AT_ONCE = 2**16  # in float64, this many stay in a core's cache
_MOST_AT_ONCE_ON_A_GPU = 2**22
_HAS_QUICK_NUMPY = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ZEROS = memoryview(bytes(8 * _LEAST_AT_ONCE))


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
    """

    def __init__(self, generator: np.random.Generator) -> None:
        self._cipher = Cipher(algorithms.AES(generator.bytes(16)), modes.CTR(bytes(16))).encryptor()
        self._unused = torch.empty(0)

    def add_to(self, total: Tensor, deviation: float) -> None:
        """Add to a flat tensor in float64, then round.

        Float32 noise ends near 8 deviations, and its gaps would show in the low bits of the sum.
        """
        rest, work = total.detach(), None
        while count := rest.numel():
            if not self._unused.numel() or self._unused.device != total.device:
                # Fresh memory is slow to touch. A GPU may still be reading the last words, though.
                work = work if work and total.is_cpu else _workspace(count, total.device)
                self._unused = self._draw(*work)
            used = min(count, self._unused.numel())
            part, noise = rest[:used], self._unused[:used]
            if work and total.is_cpu:  # the same sum, in the spent words' memory
                part.copy_(
                    work[0][:used].view(torch.float64).copy_(part).add_(noise, alpha=deviation)
                )
            else:
                part.add_(noise, alpha=deviation)  # in the wider of the two types
            rest, self._unused = rest[used:], self._unused[used:]

    def _draw(self, words: Tensor, values: Tensor) -> Tensor:
        room = words.numpy().data.cast("B")
        for block in range(len(values) // _LEAST_AT_ONCE):
            self._cipher.update_into(_ZEROS, room[block * len(_ZEROS) :])
        fraction = (int.from_bytes(self._cipher.update(bytes(8))) + 0.5) / 2**64
        return box_muller(words[:-2].to(values.device, non_blocking=True), fraction, values)


def _workspace(wanted: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Memory for the words of one draw, and for its values."""
    on_gpu = device.type == "cuda"
    most = _MOST_AT_ONCE_ON_A_GPU if on_gpu else _LEAST_AT_ONCE * torch.get_num_threads()
    count = math.ceil(min(wanted, most) / _LEAST_AT_ONCE) * _LEAST_AT_ONCE
    # Page-locked, so that the host does not wait for the copy. The cipher wants room to spare.
    words = torch.empty(count + 2, dtype=torch.int64, pin_memory=on_gpu)
    return words, torch.empty(count, dtype=torch.float64, device=device)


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
