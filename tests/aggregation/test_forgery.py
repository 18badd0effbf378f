"""A coordinator without the key can add anything to any word of a sum. No site accepts that."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest

from secure_dbfed.aggregation.bfv import Context
from secure_dbfed.aggregation.encrypted import EncryptedAdder
from secure_dbfed.aggregation.integrity import IntegrityError, with_crc, without_crc
from secure_dbfed.aggregation.parameters import CHECK_WORDS, DEGREE, WORD_BITS
from secure_dbfed.aggregation.preamble import PUBLIC_WORDS
from secure_dbfed.aggregation.tags import TagKey
from tests.aggregation.cohort import TOPIC, sealer
from tests.aggregation.test_masks import decrypted

SITES, TOP_BIT = 5, 1 << WORD_BITS - 1
CONTEXT = Context()
MODULUS = CONTEXT.seal.first_context_data().parms().coeff_modulus()[0].value()


def shifted(total, changes):
    """With `changes[word]` added to the plaintext, by BFV's own homomorphism."""
    frame = CONTEXT.total
    content = frame.expand(without_crc(total["chunk.0"], "a sum"))
    coefficients = frame.unwrap(content)[0].copy()
    for word, change in changes.items():
        scaled = (int(change) % 2**WORD_BITS * MODULUS + TOP_BIT) >> WORD_BITS
        coefficients[word] = (int(coefficients[word]) + scaled) % MODULUS
    return {**total, "chunk.0": with_crc(frame.compact(frame.wrap(coefficients)))}


def uploads(topic=TOPIC, attempt="one"):
    site, random = sealer(SITES, attempt=attempt), np.random.default_rng(0)
    values = ({"update": random.uniform(-0.1, 0.1, 8000).astype("f")} for _ in range(SITES))
    return [site.seal(v, topic=topic, client=n, share=1 / SITES) for n, v in enumerate(values)]


def forgeries(count):
    """Each keeps the public words right, so that only the tag can tell."""
    random, add, own = np.random.default_rng(1), EncryptedAdder().add, uploads()
    total, public = add(own), decrypted(*own)[0, :PUBLIC_WORDS]

    def disguised(parts):
        return shifted(add(parts), dict(enumerate(public - decrypted(*parts)[0, :PUBLIC_WORDS])))

    earlier = [uploads(f"update@{n}") for n in range(2, 12)] + [uploads(attempt="two")]
    replayed = [disguised([*old[:n], *own[n:]]) for old in earlier for n in range(1, SITES + 1)]
    partial = [disguised(some) for n in range(1, SITES) for some in combinations(own, n)]
    partial += [disguised([*own[:n], own[n - 1], *own[n + 1 :]]) for n in range(SITES)]

    def words(first, most):
        return random.choice(np.arange(first, DEGREE), random.integers(1, most + 1), False)

    for n in range(count // 4):
        checks = {word: random.integers(2**WORD_BITS) for word in range(PUBLIC_WORDS, CHECK_WORDS)}
        altered = {word: random.integers(1, 2 ** random.integers(1, 49)) for word in words(7, 4)}
        yield "altered", shifted(total, altered | (checks if n % 2 else {}))
        yield "top bit", shifted(total, dict.fromkeys(words(CHECK_WORDS, 4), TOP_BIT))
        # After each has been tried as it is, it is tried with guesses at the check words.
        yield "replayed", shifted(replayed[n % len(replayed)], checks if n >= len(replayed) else {})
        yield "partial", shifted(partial[n % len(partial)], checks if n >= len(partial) else {})


def accepted(count):
    site, passed = sealer(SITES), Counter()
    for kind, forgery in forgeries(count):
        try:
            site.open(forgery, topic=TOPIC)
            passed[kind] += 1
        except IntegrityError as error:
            passed["stopped by the tag"] += "not what the sites sent" in str(error)
    return +passed


@pytest.mark.parametrize("count", [400, pytest.param(10_000, marks=pytest.mark.slow)])
def test_no_forgery_is_accepted(count):
    assert accepted(count) == {"stopped by the tag": count}


def test_without_the_tag_the_forgeries_pass(monkeypatch):
    monkeypatch.setattr(TagKey, "accepts", lambda *arguments: True)
    passed = accepted(80)
    assert passed["top bit"] == 20 and passed["altered"] == 10 and passed["replayed"] > 0


def test_the_tag_is_the_inner_product_on_the_integers():
    key, random = TagKey(bytes(32)), np.random.default_rng(0)
    vector = [key._of(np.eye(1, 50, place, dtype=np.int64)[0], []) for place in range(50)]
    assert 70 < max(vector).bit_length() <= 78
    words = random.choice([-TOP_BIT, TOP_BIT - 1, -1, 12345], 50)
    expected = sum(k * w for k, w in zip(vector, words.tolist(), strict=True)) % (2**80 - 65)
    assert key._of(words, []) == expected
    for extreme in (-TOP_BIT, TOP_BIT - 1):  # a whole chunk of these does not overflow
        ones = key._of(np.ones(DEGREE, np.int64), [])
        assert key._of(np.full(DEGREE, extreme), []) == ones * extreme % (2**80 - 65)
