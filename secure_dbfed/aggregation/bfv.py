"""Every call into Microsoft SEAL, which does all of the cryptography.

Sums need no multiplication, so words go straight into a plaintext's coefficients. That spares
the batch encoder's transform and its Python lists.
"""

from typing import Any

import numpy as np

from secure_dbfed.aggregation.integrity import IntegrityError, with_crc, without_crc
from secure_dbfed.aggregation.parameters import CIPHER_BITS, DEGREE, SECURITY_BITS, WORD_BITS
from secure_dbfed.aggregation.scratch import Scratch, scratch_file
from secure_dbfed.aggregation.seal_format import Frame
from secure_dbfed.errors import SecureDbfedError

try:
    from tenseal import sealapi
except ModuleNotFoundError as error:  # it has no wheels for some platforms
    raise SecureDbfedError(
        "Encryption needs TenSEAL, which is not installed. Run: pip install tenseal"
    ) from error

Ciphertext = Any

# What SEAL's C++ exceptions become.
_REFUSALS = (RuntimeError, ValueError, IndexError, OverflowError)


class Context:
    """The public parameters, and the forms that objects take under them."""

    def __init__(self) -> None:
        parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.BFV)
        parameters.set_poly_modulus_degree(DEGREE)
        parameters.set_coeff_modulus(sealapi.CoeffModulus.Create(DEGREE, [CIPHER_BITS]))
        parameters.set_plain_modulus(sealapi.Modulus(1 << WORD_BITS))
        level = getattr(sealapi.SEC_LEVEL_TYPE, f"TC{SECURITY_BITS}")
        self.seal = sealapi.SEALContext(parameters, False, level)
        if not self.seal.parameters_set():  # SEAL does not raise by itself
            raise SecureDbfedError(
                f"SEAL refuses the parameters: {self.seal.parameters_error_message()}."
            )
        header = sealapi.Serialization.SEALHeader()
        version = header.version_major, header.version_minor
        self.plaintext = Frame.of_plaintext(version)
        self.key = Frame.of_plaintext(version, self.seal.key_parms_id())
        # A fresh ciphertext's second polynomial is only a seed. A sum's is written out.
        self.upload = Frame.of_ciphertext(version, self.seal.first_parms_id(), seeded=True)
        self.total = Frame.of_ciphertext(version, self.seal.first_parms_id(), seeded=False)

    def load(self, frame: Frame, blob: np.ndarray, scratch: Scratch) -> Ciphertext:
        scratch.write(frame.expand(without_crc(blob, "a ciphertext", frame.compact_bytes)))
        ciphertext = sealapi.Ciphertext()
        try:
            ciphertext.load(self.seal, scratch.path)
        except _REFUSALS as error:
            raise IntegrityError(f"a ciphertext is not valid ({error})") from error
        return ciphertext


class Evaluator:
    """Adds ciphertexts, with no key."""

    def __init__(self) -> None:
        self._context = Context()
        self._evaluator = sealapi.Evaluator(self._context.seal)

    def add(self, total: Ciphertext | None, upload: np.ndarray, scratch: Scratch) -> Ciphertext:
        ciphertext = self._context.load(self._context.upload, upload, scratch)
        if total is None:
            return ciphertext
        self._evaluator.add_inplace(total, ciphertext)
        return total

    def save(self, total: Ciphertext, scratch: Scratch) -> np.ndarray:
        return with_crc(_save(total, self._context.total, scratch))


class Cipher:
    """Encrypts and decrypts DEGREE words at a time. SEAL draws fresh randomness for each."""

    def __init__(self, secret: bytes) -> None:
        self._context = context = Context()
        if len(secret) != context.key.compact_bytes:
            raise ValueError("not a secret key")
        key = sealapi.SecretKey()
        with scratch_file() as scratch:
            scratch.write(context.key.expand(secret))
            try:
                key.load(context.seal, scratch.path)
            except _REFUSALS as error:
                raise ValueError("not a secret key") from error
        self._encryptor = sealapi.Encryptor(context.seal, key)
        self._decryptor = sealapi.Decryptor(context.seal, key)

    def encrypt(self, words: np.ndarray, scratch: Scratch) -> np.ndarray:
        scratch.write(self._context.plaintext.wrap(words))
        plaintext = sealapi.Plaintext()
        plaintext.load(self._context.seal, scratch.path)
        seeded = self._encryptor.encrypt_symmetric(plaintext)
        return with_crc(_save(seeded, self._context.upload, scratch))

    def decrypt(self, total: np.ndarray, scratch: Scratch) -> np.ndarray:
        ciphertext = self._context.load(self._context.total, total, scratch)
        plaintext = sealapi.Plaintext()
        self._decryptor.decrypt(ciphertext, plaintext)
        plaintext.resize(DEGREE)  # SEAL drops leading zeros
        plaintext.save(scratch.path)
        return self._context.plaintext.unwrap(scratch.read())[0]


def new_secret() -> bytes:
    context = Context()
    with scratch_file() as scratch:
        return _save(sealapi.KeyGenerator(context.seal).secret_key(), context.key, scratch)


def _save(seal_object: Any, frame: Frame, scratch: Scratch) -> bytes:
    seal_object.save(scratch.path)
    return frame.compact(scratch.read())
