"""SEAL's serialised objects, split into a constant frame and the numbers that vary.

Only the numbers travel. The receiver puts its own frame round them, so SEAL's parser never sees
a length, a header or a compressed stream that someone else chose.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from secure_dbfed.aggregation.parameters import CIPHER_BITS, DEGREE
from secure_dbfed.errors import SecureDbfedError

_HEADER = struct.Struct("<HBBBBHQ")  # magic, own size, version (2), compression, reserved, size
_MAGIC, _UNCOMPRESSED, _ZSTD = 0xA15E, 0, 2
_SEED_BYTES, _BLAKE2XB = 64, b"\x01"

_SPARE_BITS = 64 - CIPHER_BITS
_GROUP = 64 // _SPARE_BITS
_SHIFTS = np.arange(0, CIPHER_BITS, _SPARE_BITS, dtype=np.uint64)[:, None]

Version = tuple[int, int]


@dataclass(frozen=True)
class Frame:
    """An object is a header, `fields`, the coefficients and, if it is seeded, the seed."""

    version: Version
    fields: bytes
    coefficients: int
    seeded: bool = False

    @classmethod
    def of_plaintext(cls, version: Version, parameters_id: Sequence[int] = (0,) * 4) -> "Frame":
        """A secret key is a plaintext that names its parameters."""
        return cls(version, struct.pack("<4QQd", *parameters_id, DEGREE, 1.0), DEGREE)

    @classmethod
    def of_ciphertext(cls, version: Version, parameters_id: Sequence[int], seeded: bool) -> "Frame":
        # Not in NTT form, two polynomials, one prime, no scale and no correction factor.
        fields = struct.pack("<4Q?QQQdQ", *parameters_id, False, 2, DEGREE, 1, 1.0, 1)
        return cls(version, fields, DEGREE if seeded else 2 * DEGREE, seeded)

    @cached_property
    def compact_bytes(self) -> int:
        return self.coefficients * CIPHER_BITS // 8 + self._seed_bytes

    def wrap(self, coefficients: np.ndarray, seed: bytes = b"") -> bytes:
        """What SEAL loads."""
        numbers = coefficients.astype("<u8", copy=False).tobytes()
        header = self._header(self._body_bytes)
        return b"".join([header, self._opening, numbers, self._before_seed, seed])

    def unwrap(self, saved: bytes) -> tuple[np.ndarray, bytes]:
        """The coefficients and the seed of what this process's SEAL saved."""
        body = saved[_HEADER.size :]
        if _HEADER.unpack_from(saved)[4] == _ZSTD:
            body = pa.decompress(body, self._body_bytes, codec="zstd", asbytes=True)
        opening, seed_at = self._opening, len(body) - self._seed_bytes
        if not (
            len(body) == self._body_bytes
            and body.startswith(opening)
            and body.endswith(self._before_seed, 0, seed_at)
        ):
            raise SecureDbfedError(
                "This release of TenSEAL stores its objects in an unknown way. "
                "Install tenseal 0.3.18."
            )
        return np.frombuffer(body, "<u8", self.coefficients, len(opening)), body[seed_at:]

    def compact(self, saved: bytes) -> bytes:
        """Coefficients have 60 bits, so every sixteenth rides in the top bits of the others."""
        coefficients, seed = self.unwrap(saved)
        rows = coefficients.reshape(_GROUP, -1)
        packed: np.ndarray = rows[:-1] | (rows[-1] >> _SHIFTS) << CIPHER_BITS
        return packed.astype("<u8", copy=False).tobytes() + seed

    def expand(self, compact: bytes) -> bytes:
        seed_at = len(compact) - self._seed_bytes
        packed = np.frombuffer(compact, "<u8", seed_at // 8).reshape(_GROUP - 1, -1)
        rows = np.empty((_GROUP, self.coefficients // _GROUP), np.uint64)
        np.bitwise_and(packed, (1 << CIPHER_BITS) - 1, out=rows[:-1])
        np.bitwise_or.reduce(packed >> CIPHER_BITS << _SHIFTS, out=rows[-1])
        return self.wrap(rows, compact[seed_at:])

    @cached_property
    def _seed_bytes(self) -> int:
        return _SEED_BYTES if self.seeded else 0

    @cached_property
    def _opening(self) -> bytes:
        count = struct.pack("<Q", self.coefficients)
        return self.fields + self._header(len(count) + 8 * self.coefficients) + count

    @cached_property
    def _before_seed(self) -> bytes:
        return self._header(len(_BLAKE2XB) + _SEED_BYTES) + _BLAKE2XB if self.seeded else b""

    @cached_property
    def _body_bytes(self) -> int:
        framing = len(self._opening) + len(self._before_seed)
        return framing + 8 * self.coefficients + self._seed_bytes

    def _header(self, body_bytes: int) -> bytes:
        size = _HEADER.size
        return _HEADER.pack(_MAGIC, size, *self.version, _UNCOMPRESSED, 0, size + body_bytes)
