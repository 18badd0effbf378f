"""What the wrappers assume of SEAL."""

import numpy as np
import pytest
from tenseal import sealapi

from secure_dbfed.aggregation import bfv
from secure_dbfed.aggregation.parameters import CIPHER_BITS, DEGREE, MOST_CLIENTS, WORD_BITS
from secure_dbfed.aggregation.scratch import scratch_file
from secure_dbfed.errors import SecureDbfedError


@pytest.fixture
def scratch():
    with scratch_file() as file:
        yield file


def test_seal_vouches_for_the_stated_security_level(monkeypatch):
    qualifiers = bfv.Context().seal.key_context_data().qualifiers()
    assert qualifiers.sec_level == getattr(sealapi.SEC_LEVEL_TYPE, f"TC{bfv.SECURITY_BITS}")
    monkeypatch.setattr(bfv, "SECURITY_BITS", 256)
    with pytest.raises(SecureDbfedError, match="SEAL refuses"):
        bfv.Context()


def test_the_most_clients_leave_noise_to_spare(scratch):
    secret, context, evaluator = bfv.new_secret(), bfv.Context(), bfv.Evaluator()
    cipher, total = bfv.Cipher(secret), None
    words = np.random.default_rng(0).integers(0, 1 << WORD_BITS, (MOST_CLIENTS, DEGREE), np.uint64)
    for row in words:
        total = evaluator.add(total, cipher.encrypt(row, scratch), scratch)
    opened = cipher.decrypt(evaluator.save(total, scratch), scratch)
    np.testing.assert_array_equal(opened, words.sum(0) % (1 << WORD_BITS))
    key = sealapi.SecretKey()
    scratch.write(context.key.expand(secret))
    key.load(context.seal, scratch.path)
    assert sealapi.Decryptor(context.seal, key).invariant_noise_budget(total) >= 2


def test_the_compact_form_loses_nothing():
    frame, random = bfv.Context().upload, np.random.default_rng(0)
    saved = frame.wrap(random.integers(0, 1 << CIPHER_BITS, DEGREE, np.uint64), random.bytes(64))
    assert len(frame.compact(saved)) == frame.compact_bytes
    assert frame.expand(frame.compact(saved)) == saved


def test_an_object_of_an_unexpected_form_is_refused():
    context = bfv.Context()
    with pytest.raises(SecureDbfedError, match="unknown way"):
        context.key.unwrap(context.plaintext.wrap(np.zeros(DEGREE, np.uint64)))


def test_every_ciphertext_has_a_seed_of_its_own(scratch):
    """Two ciphertexts with one seed would show the difference of their plaintexts."""
    secret, zeros = bfv.new_secret(), np.zeros(DEGREE, np.uint64)
    ciphers = [bfv.Cipher(secret) for _ in range(2)]
    uploads = [cipher.encrypt(zeros, scratch) for cipher in ciphers for _ in range(10)]
    seed_at = DEGREE * CIPHER_BITS // 8
    assert len({upload[seed_at : seed_at + 64].tobytes() for upload in uploads}) == 20
