"""Arrays as signed 48-bit words, such that adding the words adds the arrays."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from secure_dbfed.aggregation.masks import Masks
from secure_dbfed.aggregation.parameters import WORD_BITS
from secure_dbfed.errors import SecureDbfedError

_LANE_BITS = WORD_BITS // 2
# The margin holds every client's rounding, and shares that add up to a little over 1.
_LEVELS = (1 << _LANE_BITS - 1) - 512
_FLOAT32_SLACK = 1 + 1e-6  # multiplying by the share may round a value up past share × bound
_LIMB_BITS = 40  # a word's other bits hold the sign and the carries


class Encoding(Protocol):
    def words(self, values: int) -> int:
        """How many words this many values take."""

    def limit(self, share: float) -> float:
        """The largest magnitude that one client may send."""

    def encode(self, values: np.ndarray, masks: Masks) -> np.ndarray: ...

    def decode(self, words: np.ndarray) -> np.ndarray:
        """The values, perhaps followed by padding."""


@dataclass(frozen=True)
class Packed:
    """Two 24-bit values a word. The shares add up to 1, so the sum needs no room for carries."""

    bound: float

    @property
    def step(self) -> float:
        return self.bound / _LEVELS

    def words(self, values: int) -> int:
        return (values + 1) // 2

    def limit(self, share: float) -> float:
        return share * self.bound * _FLOAT32_SLACK

    def encode(self, values: np.ndarray, masks: Masks) -> np.ndarray:
        scaled = np.multiply(values, _LEVELS / self.bound, dtype=np.float64)
        levels: np.ndarray = np.rint(scaled, out=scaled).astype(np.int64)
        half = self.words(values.size)
        low, high = levels[:half], levels[half:]
        low[: high.size] += high << _LANE_BITS
        return low

    def decode(self, words: np.ndarray) -> np.ndarray:
        high = (words + (1 << _LANE_BITS - 1)) >> _LANE_BITS
        levels = np.concatenate([words - (high << _LANE_BITS), high])
        return np.asarray(levels * self.step)


@dataclass(frozen=True)
class Stepped:
    """One word a value, in whole steps."""

    step: float

    def words(self, values: int) -> int:
        return values

    def limit(self, share: float) -> float:
        return self.step * 2.0 ** (_LIMB_BITS - 1)

    def encode(self, values: np.ndarray, masks: Masks) -> np.ndarray:
        return np.asarray(np.rint(np.divide(values, self.step, dtype=np.float64)), np.int64)

    def decode(self, words: np.ndarray) -> np.ndarray:
        return np.asarray(words * self.step)


@dataclass(frozen=True)
class WideFloat:
    """Several words a value, most significant first, in steps of 2**-fraction_bits."""

    limbs: int
    fraction_bits: int

    def words(self, values: int) -> int:
        return values * self.limbs

    def limit(self, share: float) -> float:
        return 2.0 ** (self.limbs * _LIMB_BITS - 1 - self.fraction_bits)

    def encode(self, values: np.ndarray, masks: Masks) -> np.ndarray:
        rest = values.astype(np.float64) / self._top_unit
        limbs = np.empty((self.limbs, values.size), np.int64)
        for limb in limbs:  # exact: only the last limb's remainder is lost
            limb[:] = whole = np.rint(rest)
            rest = (rest - whole) * 2.0**_LIMB_BITS
        return _scrambled(limbs, masks)

    def decode(self, words: np.ndarray) -> np.ndarray:
        values = np.zeros(words.size // self.limbs)
        for place, limb in enumerate(_carried(words.reshape(self.limbs, -1).copy())):
            values += limb * (self._top_unit / 2.0 ** (place * _LIMB_BITS))
        return values

    @property
    def _top_unit(self) -> float:
        return 2.0 ** ((self.limbs - 1) * _LIMB_BITS - self.fraction_bits)


class WideInteger:
    """Two words a count, exactly."""

    def words(self, values: int) -> int:
        return 2 * values

    def limit(self, share: float) -> float:
        return 1 << 55  # the sum over the most clients still fits an int64

    def encode(self, values: np.ndarray, masks: Masks) -> np.ndarray:
        return _scrambled(np.stack(np.divmod(values, 1 << _LIMB_BITS)), masks)

    def decode(self, words: np.ndarray) -> np.ndarray:
        high, low = words.reshape(2, -1)
        return np.asarray((high << _LIMB_BITS) + low)


def _scrambled(limbs: np.ndarray, masks: Masks) -> np.ndarray:
    """Limbs are summed apart, so their sums would show the parts' signs and sizes.

    With masks in the lower limbs, and their carries in the top one, they show the total alone.
    """
    limbs[1:] += masks.limbs(limbs[1:].size, _LIMB_BITS).reshape(limbs[1:].shape)
    return _carried(limbs).ravel()


def _carried(limbs: np.ndarray) -> np.ndarray:
    """In place: the same numbers, with every limb but the top one from 0 to its base."""
    for place in range(len(limbs) - 1, 0, -1):
        limbs[place - 1] += limbs[place] >> _LIMB_BITS
        limbs[place] &= (1 << _LIMB_BITS) - 1
    return limbs


WIDE: dict[str, Encoding] = {
    "int64": WideInteger(),
    "float32": WideFloat(limbs=2, fraction_bits=40),
    "float64": WideFloat(limbs=3, fraction_bits=64),
}


def choose_encoding(dtype: str, of_update: Encoding | None) -> Encoding:
    return WIDE[dtype] if of_update is None or dtype == "int64" else of_update


def require_encodable(name: str, values: np.ndarray, encoding: Encoding, share: float) -> None:
    """The messages quote no value, since they may be shown beyond the site."""
    extremes = values.min(initial=0).item(), values.max(initial=0).item()
    if not np.isfinite(extremes).all():
        raise SecureDbfedError(
            f"{name!r} holds NaN or infinity, so it was not encrypted. "
            "If training diverged, lower --lr."
        )
    if max(map(abs, extremes)) <= encoding.limit(share):
        return
    if isinstance(encoding, Packed):
        raise SecureDbfedError(
            f"The update of {name!r} is beyond its public bound of {encoding.bound:.3g}, so it "
            "was not encrypted. Check that nothing but the optimiser changes this parameter."
        )
    raise SecureDbfedError(
        f"{name!r} holds a value beyond ±{encoding.limit(share):.3g}, the most that can be "
        "encrypted. If training diverged, lower --lr."
    )
