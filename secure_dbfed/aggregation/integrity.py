"""The error for a message that cannot be trusted, and the check of its bytes against accidents."""

import zlib

import numpy as np

from secure_dbfed.errors import SecureDbfedError

_CRC_BYTES = 4


class IntegrityError(SecureDbfedError):
    """An encrypted message that cannot be trusted. The run must end."""

    def __str__(self) -> str:
        # Whether a ciphertext opens tells its sender about the key, which ends with this attempt.
        return f"Encrypted aggregation stopped: {self.args[0]}. Find out why before you go on."


def with_crc(content: bytes) -> np.ndarray:
    return np.frombuffer(content + _crc(content), np.uint8)


def without_crc(blob: np.ndarray, what: str, length: int | None = None) -> bytes:
    if not isinstance(blob, np.ndarray) or blob.dtype != np.uint8 or blob.ndim != 1:
        raise IntegrityError(f"{what} is not an array of bytes")
    if length is not None and blob.size != length + _CRC_BYTES:
        raise IntegrityError(
            f"{what} has {blob.size:,} bytes instead of {length + _CRC_BYTES:,}, "
            "so it was cut, padded or sent to the wrong party"
        )
    content = blob[:-_CRC_BYTES].tobytes()
    if blob[-_CRC_BYTES:].tobytes() != _crc(content):
        raise IntegrityError(f"{what} was damaged on its way")
    return content


def _crc(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CRC_BYTES, "little")
