"""The symmetric building blocks, all from the `cryptography` package."""

import secrets

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

SECRET_BYTES = 32

_NONCE_BYTES = 12
_HASH, _FROM_ZERO = SHA256(), modes.CTR(bytes(16))


def extract(material: bytes, salt: bytes, purpose: bytes) -> bytes:
    """A uniform secret from material that need not be uniform, such as an X25519 result."""
    return HKDF(_HASH, SECRET_BYTES, salt, b"secure-dbfed " + purpose).derive(material)


def derive(secret: bytes, purpose: bytes) -> bytes:
    return HKDFExpand(_HASH, SECRET_BYTES, purpose).derive(secret)


class Stream:
    """AES-256 in counter mode. Each purpose has a key of its own, so the counter starts at 0."""

    def __init__(self, secret: bytes, purpose: bytes) -> None:
        self._cipher = Cipher(algorithms.AES256(derive(secret, purpose)), _FROM_ZERO).encryptor()

    def bytes(self, count: int) -> bytes:
        return self._cipher.update(bytes(count))

    def words(self, count: int) -> np.ndarray:
        return np.frombuffer(self.bytes(8 * count), "<u8")


def lock(secret: bytes, purpose: bytes, content: bytes) -> np.ndarray:
    """AES-GCM, for what one site sends to others through the coordinator."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    locked = AESGCM(derive(secret, purpose)).encrypt(nonce, content, None)
    return np.frombuffer(nonce + locked, np.uint8)


def unlock(secret: bytes, purpose: bytes, locked: np.ndarray) -> bytes | None:
    """None if it was altered, or locked with another secret."""
    raw = locked.tobytes()
    try:
        return AESGCM(derive(secret, purpose)).decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], None)
    except (InvalidTag, ValueError):
        return None
