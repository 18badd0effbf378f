"""Checks against accidents. They use no secret, so they do not stop a coordinator that cheats."""

import hashlib
import zlib

import numpy as np

from secure_dbfed.aggregation.parameters import DEGREE, WORD_BITS
from secure_dbfed.errors import SecureDbfedError

CHECK_WORDS = 6
DATA_WORDS = DEGREE - CHECK_WORDS

# How far the shares of a sum may be from 1.
SHARE_TOLERANCE = 1e-5

_MASK = (1 << WORD_BITS) - 1
_WHOLE_SHARE = 1 << 40
_CRC_BYTES = 4
# Odd, so that no change to a single word can leave the checksum as it was.
_MULTIPLIERS = np.frombuffer(hashlib.shake_128(b"checksum").digest(8 * (DEGREE - 1)), "<u8") | 1


class IntegrityError(SecureDbfedError):
    """An encrypted message that cannot be trusted. The run must end."""

    def __str__(self) -> str:
        # Whether a ciphertext opens tells its sender something about the key.
        return (
            f"Encrypted aggregation stopped: {self.args[0]}. "
            "Make a new key with `secure-dbfed keygen` before you go on."
        )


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


class Stamp:
    """The words that end each plaintext of one sum. They add up with the data."""

    def __init__(self, context: bytes, clients: int) -> None:
        self._context = hashlib.sha256(context).digest()
        self._clients = clients
        self._roster = sum(map(_client_tag, range(clients))) & _MASK

    def apply(self, data: np.ndarray, chunk: int, client: int, share: float) -> np.ndarray:
        """A whole plaintext, from at most DATA_WORDS signed words."""
        words = np.zeros(DEGREE, np.uint64)
        words[: data.size] = data.view(np.uint64)
        words[DATA_WORDS:-1] = (
            1,
            _client_tag(client),
            self._chunk_tag(chunk),
            share > 0,
            round(share * _WHOLE_SHARE),
        )
        words[-1] = _checksum(words)
        words &= _MASK
        return words

    def verify(self, words: np.ndarray, chunk: int, *, fewest: int, weighted: bool) -> np.ndarray:
        """The signed data words of a decrypted sum."""
        senders, roster, tag, contributors, shares, checksum = words[DATA_WORDS:].tolist()
        if checksum != _checksum(words):
            raise IntegrityError(
                "the sum does not decrypt, so a site holds another key or a ciphertext was altered"
            )
        self._require_everyone(senders, roster)
        if tag != senders * self._chunk_tag(chunk) & _MASK:
            raise IntegrityError(
                "part of the sum was replayed from another round or session, is out of order, "
                "or was made with another layout or other bounds"
            )
        if contributors < fewest:
            raise IntegrityError(
                f"only {contributors} of the sites contributed to the sum, and with fewer than "
                f"{fewest} it would reveal too much about each"
            )
        if weighted and abs(shares / _WHOLE_SHARE - 1) > SHARE_TOLERANCE:
            raise IntegrityError(f"the sites' shares add up to {shares / _WHOLE_SHARE:.6g}, not 1")
        spare = 64 - WORD_BITS
        return np.asarray((words[:DATA_WORDS] << spare).view(np.int64) >> spare)

    def _require_everyone(self, senders: int, roster: int) -> None:
        if senders != self._clients:
            cause = "is missing" if senders < self._clients else "was counted twice"
            raise IntegrityError(
                f"the sum holds {senders} uploads instead of {self._clients}, so a client {cause}"
            )
        if roster != self._roster:
            raise IntegrityError("one client was counted twice and another is missing")

    def _chunk_tag(self, chunk: int) -> int:
        return _tag(self._context, chunk)


def _client_tag(client: int) -> int:
    return _tag(b"client", client)


def _tag(prefix: bytes, number: int) -> int:
    return int.from_bytes(hashlib.sha256(b"%b%d" % (prefix, number)).digest(), "little") & _MASK


def _checksum(words: np.ndarray) -> int:
    """Linear modulo the plain modulus, so the checksum of a sum is the sum of the checksums."""
    return int(words[:-1] @ _MULTIPLIERS) & _MASK
