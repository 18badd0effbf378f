"""Arrays as signed 48-bit words, such that adding the words adds the arrays."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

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

    def encode(self, values: np.ndarray) -> np.ndarray: ...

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

    def encode(self, values: np.ndarray) -> np.ndarray:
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
class WideFloat:
    """Several words a value, most significant first, in steps of 2**-fraction_bits."""

    limbs: int
    fraction_bits: int

    def words(self, values: int) -> int:
        return values * self.limbs

    def limit(self, share: float) -> float:
        return 2.0 ** (self.limbs * _LIMB_BITS - 1 - self.fraction_bits)

    def encode(self, values: np.ndarray) -> np.ndarray:
        rest = values.astype(np.float64) / self._top_unit
        limbs = np.empty((self.limbs, values.size), np.int64)
        for limb in limbs:  # exact: only the last limb's remainder is lost
            limb[:] = whole = np.rint(rest)
            rest = (rest - whole) * 2.0**_LIMB_BITS
        return limbs.ravel()

    def decode(self, words: np.ndarray) -> np.ndarray:
        values = np.zeros(words.size // self.limbs)
        for place, limb in enumerate(words.reshape(self.limbs, -1)):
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

    def encode(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate(np.divmod(values, 1 << _LIMB_BITS))

    def decode(self, words: np.ndarray) -> np.ndarray:
        high, low = words.reshape(2, -1)
        return np.asarray((high << _LIMB_BITS) + low)


WIDE: dict[str, Encoding] = {
    "int64": WideInteger(),
    "float32": WideFloat(limbs=2, fraction_bits=40),
    "float64": WideFloat(limbs=3, fraction_bits=64),
}


def choose_encoding(dtype: str, bound: float | None) -> Encoding:
    return WIDE[dtype] if bound is None or dtype == "int64" else Packed(bound)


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
